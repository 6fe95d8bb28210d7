// A file's content, shown by its type. Markup and scripts are shown as text.

import { ask, send } from "./api.js";
import { make, remark } from "./dom.js";
import { lastName, shown, size } from "./format.js";
import { rendered } from "./markdown.js";
import { contentUrl } from "./tokens.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {{path: string, source: string, at: string, entry: import("./api.js").Entry}} Shown A file at some time. */
/** @typedef {{marked: number, from: number, linkFrom: (line: number) => string}} Window Which lines are wanted. */
/** @typedef {{lines: string[] | null, has_more: boolean, is_of_document: boolean}} Lines */

const PDF_BYTES = 64 * 1024 * 1024;
const LINES_BACK = 1000;
const LINES_ABOVE_A_MATCH = 30;
const ONLY_ITS_START = "This is only its start. Download it to see the rest.";
const FORMS = {
  picture: /\.(a?png|jpe?g|gif|webp|avif|bmp|ico|svg)$/i,
  markdown: /\.(md|markdown)$/i,
  table: /\.[ct]sv$/i,
  pdf: /\.pdf$/i,
};

/**
 * How a file of this name is shown, if not as text.
 * @param {string} path
 * @returns {string | undefined}
 */
export function formOf(path) {
  return Object.entries(FORMS).find(([, pattern]) => pattern.test(path))?.[0];
}

/**
 * @param {string} source
 * @returns {HTMLElement}
 */
export function picture(source) {
  const error = () => image.replaceWith(remark("The picture cannot be shown. Download it to open it."));
  /** @type {HTMLElement} */
  const image = make("img", { class: "media", src: contentUrl(source), alt: "The picture in this file", error });
  return image;
}

/**
 * @param {Shown} file
 * @param {AbortSignal} signal
 * @returns {Promise<Child[] | undefined>} Nothing if it has no form but text.
 */
async function inItsForm({ path, source, at, entry }, signal) {
  const form = formOf(path);
  if (form === "picture") return [picture(source)];
  if (form === "pdf" && entry.size <= PDF_BYTES) {
    const content = await (await send(contentUrl(source), { signal })).blob();
    const url = URL.createObjectURL(new Blob([content], { type: "application/pdf" }));
    signal.addEventListener("abort", () => URL.revokeObjectURL(url));
    return [make("iframe", { class: "media", src: url, title: "The document in this file" })];
  }
  if (form !== "markdown" && form !== "table") return undefined;
  /** @type {{parts?: import("./markdown.js").Part[], rows?: string[][], has_more: boolean}[]} */
  const [{ parts, rows = [], has_more } = { has_more: false }] = await ask(form, { path: source }, signal);
  const row = (/** @type {string[]} */ cells, /** @type {number} */ number) =>
    make("tr", {}, ...cells.map((cell) => make(number === 0 ? "th" : "td", {}, cell)));
  return [
    parts
      ? rendered(parts, path, at)
      : make("div", { class: "sheet", tabindex: 0 }, make("table", {}, ...rows.map(row))),
    has_more && remark(ONLY_ITS_START),
  ];
}

/**
 * @param {Shown} file
 * @param {AbortSignal} signal
 * @returns {Promise<Child>}
 */
async function notText({ source, entry }, signal) {
  const src = contentUrl(source);
  const type = (await send(src, { signal, method: "HEAD" })).headers.get("Content-Type") ?? "";
  const tag = type.startsWith("video/") ? "video" : type.startsWith("audio/") && "audio";
  if (tag) return make(tag, { class: "media", src, controls: true });
  return remark(`${size(entry.size)} that are not text. Download it to open it.`);
}

/**
 * @param {Shown} file
 * @param {Window} window
 * @param {AbortSignal} signal
 * @returns {Promise<Child[]>}
 */
async function asText(file, window, signal) {
  const { marked, from, linkFrom } = window;
  /** @type {Lines[]} */
  const [text] = await ask("lines", { path: file.source, name: lastName(file.path), from }, signal);
  if (!text?.lines) return [await notText(file, signal)];
  const next = from + text.lines.length;
  if (marked >= next && text.has_more && from === 1)
    return asText(file, { ...window, from: Math.max(2, marked - LINES_ABOVE_A_MATCH) }, signal);
  const row = (/** @type {string} */ line, /** @type {number} */ index) =>
    make("tr", { class: from + index === marked && "marked" }, make("th", {}, `${from + index}`), make("td", {}, line));
  const turn = (/** @type {string} */ label, /** @type {number} */ line) =>
    remark(make("a", { class: "button", href: linkFrom(line), "data-key": label }, label));
  return [
    text.is_of_document && remark(next > 1 ? "This is its text, without layout or pictures." : "It has no text."),
    from > 1 && turn("Earlier lines", Math.max(1, from - LINES_BACK)),
    make("table", { class: "code" }, make("tbody", {}, ...text.lines.map(row))),
    text.has_more && turn("Later lines", next),
  ];
}

/**
 * @param {Shown} file
 * @param {boolean} wantsText
 * @param {Window} window
 * @param {AbortSignal} signal
 * @returns {Promise<Child[]>}
 */
export async function preview(file, wantsText, window, signal) {
  const { target, kind, size } = file.entry;
  if (target) return [remark("A symbolic link to ", make("code", {}, shown(target)))];
  if (kind !== "File") return [remark(`It is a ${kind.toLowerCase()}, and has no content.`)];
  if (size === 0) return [remark("It is empty.")];
  return (!wantsText && (await inItsForm(file, signal))) || asText(file, window, signal);
}
