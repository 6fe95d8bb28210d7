// The tokens that this browser has been given.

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
