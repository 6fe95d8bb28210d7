// Asking the server, and noticing when it is gone or no longer takes the token.

import { token } from "./tokens.js";

/** @typedef {{volume: string, user: string, reach: "folder" | "volume" | "user", writable: boolean, may_share: boolean, sees_past: boolean, born: number, now: number}} About */
/** @typedef {{name: string, kind: string, size: number, modified: number, target: string | null, is_past: boolean, has_more?: boolean}} Entry */
/** @typedef {{version: number, time: number, kind: string, size: number, user: string, program: string | null, path: string | null}} Version */
/** @typedef {Record<string, string | number | false | undefined>} Parameters They must be encoded. */

export class Refusal extends Error {
  /**
   * @param {{cause: string, hint: string}} error
   * @param {number} status It is 0 if the server did not answer.
   */
  constructor({ cause, hint }, status) {
    super(`${cause.charAt(0).toUpperCase()}${cause.slice(1)}.`);
    this.hint = `${hint.charAt(0).toUpperCase()}${hint.slice(1)}.`;
    this.status = status;
  }
}

const LOST = { cause: "the server does not answer", hint: "try again when it is back" };
const PROBE_MILLIS = 2000;
/** The server gives a line of `watch` every two seconds. */
const SILENCE_MILLIS = 10_000;
const POLL_MILLIS = 5000;

/** The window hears `connection` when this changes. */
export const connection = {
  isLost: false,
  /** @type {Refusal | undefined} Of the token. Each use would be in the audit, so nothing more is sent. */
  refusal: undefined,
};

/**
 * @param {number} millis
 * @returns {Promise<void>}
 */
export function sleep(millis) {
  return new Promise((resolve) => setTimeout(resolve, millis));
}

/** @returns {Promise<boolean>} */
async function isAnswering() {
  // This takes no token. A proxy's own excuse does not count as an answer.
  const reply = fetch("health", { signal: AbortSignal.timeout(2 * PROBE_MILLIS) }).then((response) => response.text());
  return /^(ok|degraded|read-only)\n$/.test(await reply.catch(() => ""));
}

let isProbing = false;

/** @returns {Promise<void>} */
async function probe() {
  if (isProbing) return;
  isProbing = true;
  for (; ; await sleep(PROBE_MILLIS)) {
    const isLost = !(await isAnswering());
    if (isLost !== connection.isLost) {
      connection.isLost = isLost;
      dispatchEvent(new Event("connection"));
    }
    if (!isLost) break;
  }
  isProbing = false;
}

/**
 * The error for a request that has failed.
 * @param {number} status
 * @param {{error?: {cause: string, hint: string}} | null} body
 * @returns {Refusal}
 */
export function failed(status, body) {
  const refusal = body?.error ? new Refusal(body.error, status) : new Refusal(LOST, 0);
  if (refusal.status === 0) probe();
  if (refusal.status === 401 && !connection.refusal) {
    connection.refusal = refusal;
    dispatchEvent(new Event("connection"));
  }
  return refusal;
}

/**
 * Whether later requests would fail too.
 * @param {unknown} error
 * @returns {boolean}
 */
export function isCutOff(error) {
  return error instanceof Refusal && [0, 401].includes(error.status);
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
 * @param {About} about
 * @param {string} path
 * @returns {string}
 */
export function davUrl(about, path) {
  return `${location.pathname}dav/${encodeURIComponent(about.volume)}${path}`;
}

/**
 * @param {string} url
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
export async function send(url, options) {
  if (connection.refusal) throw connection.refusal;
  const headers = { ...options.headers, Authorization: `Bearer ${token()}` };
  const response = await fetch(url, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : failed(0, null);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  options.signal?.throwIfAborted();
  throw failed(response.status, body);
}

/**
 * Offers the lines of an answer as they come, some at a time.
 * @template Line
 * @param {string} question
 * @param {Parameters} parameters
 * @param {AbortSignal | null} signal
 * @param {(lines: Line[]) => void} accept
 * @returns {Promise<void>}
 */
export async function follow(question, parameters, signal, accept) {
  const given = Object.entries(parameters).filter(([, value]) => value !== false && value !== undefined);
  const response = await send(`api/${question}?${given.map((pair) => pair.join("=")).join("&")}`, {
    signal,
    method: question.startsWith("do/") ? "POST" : "GET",
  });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const part = await reader?.read().catch(() => undefined);
    signal?.throwIfAborted();
    if (!part?.value) throw failed(0, null);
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
 * @param {Parameters} parameters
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
 * @param {AbortSignal | null} signal
 * @returns {Promise<Entry[]>}
 */
export function look(question, path, signal) {
  return ask(question, { path }, signal).catch((error) => {
    if (error instanceof Refusal && error.status === 404) return [];
    throw error;
  });
}

/**
 * The moment that shows what a deleted folder last held. It is empty if none is kept.
 * @param {string} path
 * @param {AbortSignal | null} signal
 * @returns {Promise<string>}
 */
export async function lastMoment(path, signal) {
  /** @type {{at: string}[]} */
  const [last] = await ask("last", { path }, signal);
  return last?.at ?? "";
}

/** @returns {boolean} */
function isWorthAsking() {
  return !document.hidden && !connection.isLost && !connection.refusal;
}

/**
 * Calls `refresh` now and then, while the page is in view and the server is there.
 * @param {number} millis
 * @param {AbortSignal} signal
 * @param {() => Promise<unknown> | unknown} refresh
 * @returns {Promise<void>}
 */
export async function every(millis, signal, refresh) {
  for (await sleep(millis); !signal.aborted; await sleep(millis)) {
    if (isWorthAsking()) await refresh();
  }
}

/**
 * Calls `changed` after each burst of changes below a folder. A hidden page lets go of its connection, since a browser
 * has only six for all of them.
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {() => Promise<unknown>} changed
 * @returns {Promise<void>}
 */
export async function watch(path, signal, changed) {
  let isDue = false;
  addEventListener("changed", changed, { signal });
  every(400, signal, () => {
    if (!isDue) return undefined;
    isDue = false;
    return changed();
  });
  for (let isBehind = false; !signal.aborted; await sleep(1000)) {
    if (!isWorthAsking()) continue;
    const stop = new AbortController();
    let [silence, wasHeard] = [0, false];
    const giveUp = () => {
      stop.abort();
      probe();
    };
    const hear = (/** @type {{changed: boolean}[]} */ lines) => {
      clearTimeout(silence);
      silence = setTimeout(giveUp, SILENCE_MILLIS);
      isDue ||= lines.some((line) => line.changed || isBehind);
      isBehind &&= lines.length === 0;
      wasHeard ||= lines.length > 0;
    };
    hear([]);
    document.addEventListener("visibilitychange", () => stop.abort(), { signal: stop.signal });
    const error = await follow("watch", { path }, AbortSignal.any([signal, stop.signal]), hear).catch((error) => error);
    clearTimeout(silence);
    stop.abort();
    isBehind = true;
    // It would be refused again, and each refusal is in the audit.
    if (error instanceof Refusal && !isCutOff(error) && !wasHeard) return every(POLL_MILLIS, signal, changed);
  }
}
