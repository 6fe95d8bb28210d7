// A file's content, shown by its type. Markup and scripts are shown as text.

import { contentUrl, send } from "./api.js";
import { make, remark } from "./dom.js";
import { shown, size } from "./format.js";

const TEXT_BYTES = 256 * 1024;
const LINES = 5000;
const PDF_BYTES = 64 * 1024 * 1024;

/**
 * @param {Uint8Array} bytes
 * @returns {string | undefined}
 */
function asText(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()];
  return encoding || !bytes.includes(0) ? new TextDecoder(encoding).decode(bytes) : undefined;
}

/**
 * @param {string} source
 * @param {import("./api.js").Entry} entry
 * @param {number} marked The number of a line to point out.
 * @param {AbortSignal} signal
 * @returns {Promise<import("./dom.js").Child[]>}
 */
export async function preview(source, entry, marked, signal) {
  if (entry.target) return [remark("A symbolic link to ", make("code", {}, shown(entry.target)))];
  if (entry.kind !== "File") return [remark(`It is a ${entry.kind.toLowerCase()}, and has no content.`)];
  if (entry.size === 0) return [remark("It is empty.")];
  const src = contentUrl(source);
  const start = await send(src, { signal, headers: { Range: `bytes=0-${TEXT_BYTES - 1}` } });
  const [type, text] = [start.headers.get("Content-Type") ?? "", asText(new Uint8Array(await start.arrayBuffer()))];
  if (type.startsWith("image/")) return [make("img", { class: "media", src, alt: "The picture in this file" })];
  if (type === "application/pdf" && entry.size <= PDF_BYTES) {
    const url = URL.createObjectURL(new Blob([await (await send(src, { signal })).blob()], { type }));
    signal.addEventListener("abort", () => URL.revokeObjectURL(url));
    return [make("iframe", { class: "media", src: url, title: "The document in this file" })];
  }
  // Some names of source files are also those of media.
  if (text === undefined) {
    const tag = type.startsWith("video/") ? "video" : type.startsWith("audio/") && "audio";
    return [
      tag
        ? make(tag, { class: "media", src, controls: true })
        : remark(`${size(entry.size)} that are not text. Download it to open it.`),
    ];
  }
  const lines = text.replace(/\r?\n$/, "").split(/\r?\n/);
  const row = (/** @type {string} */ line, /** @type {number} */ index) =>
    make("tr", { class: index + 1 === marked && "marked" }, make("th", {}, `${index + 1}`), make("td", {}, line));
  return [
    make("table", { class: "code" }, make("tbody", {}, ...lines.slice(0, LINES).map(row))),
    (entry.size > TEXT_BYTES || lines.length > LINES) && remark("This is only its start. Download it to see the rest."),
  ];
}
