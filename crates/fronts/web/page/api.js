// Asking the server.

/** @typedef {{volume: string, user: string, writable: boolean, sees_past: boolean, born: number, now: number}} About */
/** @typedef {{name: string, kind: string, size: number, modified: number, target: string | null, is_past: boolean, has_more?: boolean}} Entry */
/** @typedef {{version: number, time: number, kind: string, size: number, user: string, path: string | null}} Version */

export class Refusal extends Error {
  /**
   * @param {{cause: string, hint: string}} error
   * @param {number} status
   */
  constructor({ cause, hint }, status) {
    super(`${cause.charAt(0).toUpperCase()}${cause.slice(1)}.`);
    this.hint = `${hint.charAt(0).toUpperCase()}${hint.slice(1)}.`;
    this.status = status;
  }
}

export const LOST = { cause: "the server stopped answering", hint: "check that it still runs, and reload" };

const TOKENS_KEPT = 16;

/**
 * The tokens of all tabs, the one last used at the end, each with the path of its cookie.
 * @returns {Map<string, string>}
 */
function tokens() {
  return new Map(JSON.parse(localStorage.getItem("tokens") ?? "[]"));
}

/**
 * @param {string} value With none, it is removed.
 * @param {string} path
 * @returns {void}
 */
function setCookie(value, path) {
  const flags = `${location.protocol === "https:" ? "; Secure" : ""}${value ? "" : "; Max-Age=0"}`;
  // biome-ignore lint/suspicious/noDocumentCookie: the Cookie Store needs TLS
  document.cookie = `annal=${value}; Path=${path}; SameSite=Strict${flags}`;
}

/**
 * @param {string} typed
 * @returns {void}
 */
export function keepToken(typed) {
  const [own, known] = [typed.replace(/[^\w-]/g, ""), tokens()];
  if (!own) return;
  const path = known.get(own) ?? `${location.pathname}raw/${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
  known.delete(own);
  const all = [...known.set(own, path)];
  for (const [, old] of all.splice(0, all.length - TOKENS_KEPT)) setCookie("", old);
  localStorage.setItem("tokens", JSON.stringify(all));
  sessionStorage.setItem("token", own);
  setCookie(own, path);
}

/** @returns {void} */
export function forgetTokens() {
  for (const path of tokens().values()) setCookie("", path);
  localStorage.removeItem("tokens");
  sessionStorage.removeItem("token");
}

/**
 * A new tab takes the one that was last used, and then keeps to it.
 * @returns {string}
 */
export function token() {
  const known = tokens();
  const own = sessionStorage.getItem("token") ?? [...known.keys()].at(-1) ?? "";
  return known.has(own) ? own : "";
}

/**
 * @param {string} path
 * @returns {string}
 */
export function contentUrl(path) {
  return `${tokens().get(token()) ?? "raw/0"}${path}`;
}

/**
 * The path that opens another at a moment.
 * @param {string} path
 * @param {string} moment
 * @returns {string}
 */
export function seenAt(path, moment) {
  return moment ? `/.@@${encodeURIComponent(moment)}${path}` : path;
}

/**
 * @param {string} url
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
export async function send(url, options) {
  const headers = { ...options.headers, Authorization: `Bearer ${token()}` };
  const response = await fetch(url, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Refusal(LOST, 0);
  });
  if (!response.ok) throw new Refusal((await response.json().catch(() => ({ error: LOST }))).error, response.status);
  return response;
}

/**
 * Offers the lines of an answer as they come, some at a time. The parameters must be encoded.
 * @template Line
 * @param {string} question
 * @param {Record<string, string | number>} parameters
 * @param {AbortSignal | null} signal
 * @param {(lines: Line[]) => void} accept
 * @returns {Promise<void>}
 */
export async function follow(question, parameters, signal, accept) {
  const query = Object.entries(parameters).map(([name, value]) => `${name}=${value}`);
  const response = await send(`api/${question}?${query.join("&")}`, {
    signal,
    method: question === "restore" ? "POST" : "GET",
  });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const part = await reader?.read().catch(() => undefined);
    signal?.throwIfAborted();
    if (!part?.value) throw new Refusal(LOST, 0);
    const texts = (rest + part.value).split("\n");
    rest = texts.pop() ?? "";
    const lines = texts.map((text) => JSON.parse(text));
    const last = lines.find((line) => line.end || line.error);
    accept(lines.filter((line) => line !== last));
    if (last?.error) throw new Refusal(last.error, 400);
    if (last) return;
  }
}

/**
 * @template Line
 * @param {string} question
 * @param {Record<string, string | number>} parameters
 * @param {AbortSignal | null} signal
 * @returns {Promise<Line[]>}
 */
export async function ask(question, parameters, signal) {
  /** @type {Line[][]} */
  const parts = [];
  await follow(question, parameters, signal, (/** @type {Line[]} */ lines) => parts.push(lines));
  return parts.flat();
}

/**
 * What is at a path, and with `list` then what is in it. Nothing if it is not there.
 * @param {"stat" | "list"} question
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<Entry[]>}
 */
export function look(question, path, signal) {
  return ask(question, { path }, signal).catch((error) => {
    if (error instanceof Refusal && error.status === 404) return [];
    throw error;
  });
}

/**
 * @param {number} millis
 * @returns {Promise<void>}
 */
export function sleep(millis) {
  return new Promise((resolve) => setTimeout(resolve, millis));
}

/**
 * Calls `changed` after each burst of changes below a folder. A hidden page lets go of its connection, since a browser
 * has only six for all of them.
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} changed
 * @returns {Promise<void>}
 */
export async function watch(path, signal, changed) {
  let isDue = false;
  const refresh = async () => {
    for (; !signal.aborted; await sleep(400)) {
      if (!isDue) continue;
      isDue = false;
      await changed();
    }
  };
  refresh();
  for (let isBehind = false; !signal.aborted; await sleep(1000)) {
    if (document.hidden) continue;
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    const hear = (/** @type {{changed: boolean}[]} */ lines) => {
      isDue ||= lines.some((line) => line.changed || isBehind);
      isBehind &&= lines.length === 0;
    };
    const error = await follow("watch", { path }, AbortSignal.any([signal, hidden.signal]), hear).catch(
      (error) => error,
    );
    hidden.abort();
    isBehind = true;
    if (error instanceof Refusal && error.status > 0) await sleep(30_000);
  }
}
