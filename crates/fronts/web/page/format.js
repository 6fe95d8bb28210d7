// Names, sizes and times as people read them. A path stays percent-encoded until it is shown, since it is bytes.

/**
 * Signs that hide or reorder their neighbours are spelt out.
 * @param {string} encoded
 * @returns {string}
 */
export function shown(encoded) {
  const byte = (/** @type {string} */ part) =>
    part.length > 1 ? Number.parseInt(part.slice(1), 16) : part.charCodeAt(0);
  const text = new TextDecoder().decode(Uint8Array.from(encoded.match(/%[0-9a-f]{2}|./gi) ?? [], byte));
  return text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (sign) => `\\u{${sign.charCodeAt(0).toString(16)}}`);
}

/**
 * @param {string} path
 * @returns {string}
 */
export function lastName(path) {
  return path.slice(path.lastIndexOf("/") + 1);
}

/**
 * @param {number} bytes
 * @returns {string}
 */
export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power > 0 && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/**
 * @param {number} number
 * @param {string} noun
 * @returns {string}
 */
export function count(number, noun) {
  return `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
}

const INSTANT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/**
 * @param {number} millis
 * @returns {string}
 */
export function instant(millis) {
  return Number.isNaN(new Date(millis).getTime()) ? "" : INSTANT.format(millis);
}

/**
 * A moment is an instant in ISO 8601, or else the name of a snapshot or a branch.
 * @param {string} moment
 * @returns {number | undefined}
 */
export function millisOf(moment) {
  return /^\d{4}-\d\d-\d\dT/.test(moment) ? Date.parse(moment) || undefined : undefined;
}

/**
 * @param {string} moment
 * @returns {string}
 */
export function momentName(moment) {
  const millis = millisOf(moment);
  return millis ? instant(millis) : `“${moment}”`;
}

/**
 * @param {number} millis
 * @returns {string} As a `datetime-local` field wants it.
 */
export function localText(millis) {
  return new Date(millis - new Date(millis).getTimezoneOffset() * 60_000).toJSON()?.slice(0, 19) ?? "";
}

/** Sorts names as a file manager does. */
export const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
