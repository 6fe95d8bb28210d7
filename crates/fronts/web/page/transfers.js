// Downloads and uploads.

import { ask, connection, davUrl, failed, isCutOff, Refusal, send } from "./api.js";
import { fill, icon, make } from "./dom.js";
import { count, localText, size } from "./format.js";
import { keepFocus, mention, trouble } from "./notices.js";
import { contentUrl, token } from "./tokens.js";

/** @typedef {{id: number, url: string, file: File, progress: HTMLProgressElement, request?: XMLHttpRequest, error?: Refusal}} Upload */

const ROWS = 100;
const UNREADABLE = { cause: "it is a folder, or cannot be read", hint: "send files only" };

/**
 * @param {string} name
 * @param {number | string | undefined} when The time of an old version, or the name of a moment.
 * @returns {string}
 */
function dated(name, when) {
  if (!when) return name;
  const date = typeof when === "number" ? localText(when).replace("T", " ").replaceAll(":", ".") : when;
  return name.replace(/^(.+?)((?:\.tar)?\.[^.]+)?$/s, (_, stem, extension = "") => `${stem} (${date})${extension}`);
}

/**
 * @param {{source: string, name: string, isFolder: boolean, when?: number | string}} what
 * @returns {HTMLElement}
 */
export function downloadLink({ source, name, isFolder, when }) {
  const [href, download] = [contentUrl(source), isFolder ? `${dated(`${name}.tar`, when)}` : dated(name, when)];
  // A browser does not tell the page when a download is refused, so the page asks first.
  const start = async () => {
    if (isFolder) await ask("stat", { path: source }, null);
    else await (await send(href, {})).body?.cancel();
    make("a", { href, download }).click();
  };
  const click = (/** @type {Event} */ event) => {
    event.preventDefault();
    start().catch((error) => mention(make("p", {}, make("bdi", {}, name), " was not downloaded."), trouble(error)));
  };
  return make(
    "a",
    { class: "button download", href, download, click, "aria-label": `Download ${download}`, "data-key": href },
    icon("download"),
    make("span", {}, "Download"),
  );
}

/** @type {Set<Upload>} Those that wait, the one being sent, and those that have failed. */
const uploads = new Set();
let [lastId, sent, isSending] = [0, 0, false];

/**
 * `fetch` cannot tell how far it has come.
 * @param {Upload} upload
 * @returns {Promise<void>}
 */
async function put(upload) {
  const { url, file, progress } = upload;
  if (connection.refusal) throw connection.refusal;
  const request = new XMLHttpRequest();
  upload.request = request;
  request.open("PUT", url);
  request.responseType = "json";
  request.setRequestHeader("Authorization", `Bearer ${token()}`);
  request.setRequestHeader("X-OC-Mtime", `${Math.floor(file.lastModified / 1000)}`);
  request.upload.addEventListener("progress", (event) => progress.setAttribute("value", `${event.loaded}`));
  // Once it has all been sent, cancelling could not keep it from arriving.
  request.upload.addEventListener("load", () => progress.parentElement?.querySelector("button")?.remove());
  request.send(file);
  await new Promise((resolve) => request.addEventListener("loadend", resolve));
  if ([201, 204].includes(request.status)) return;
  if (request.status === 0) {
    const start = file.slice(0, 1).arrayBuffer();
    await start.catch(() => Promise.reject(new Refusal(UNREADABLE, 400)));
  }
  throw failed(request.status, request.response);
}

/** @returns {Promise<void>} */
async function sendAll() {
  draw();
  if (isSending) return;
  isSending = true;
  // One that is added or tried again comes at the end of the set.
  for (const upload of uploads) {
    if (upload.error) continue;
    try {
      await put(upload);
      uploads.delete(upload);
      sent++;
    } catch (error) {
      if (!(error instanceof Refusal) || !uploads.has(upload)) continue;
      for (const other of isCutOff(error) ? uploads : [upload]) other.error ??= error;
    } finally {
      draw();
    }
  }
  isSending = false;
  dispatchEvent(new Event("changed"));
}

/**
 * @param {Upload[]} some
 * @returns {void}
 */
function drop(some) {
  for (const upload of some) {
    uploads.delete(upload);
    upload.request?.abort();
  }
  draw();
}

/**
 * @param {Upload[]} some
 * @returns {void}
 */
function retry(some) {
  for (const upload of some) {
    uploads.delete(upload);
    upload.error = undefined;
    upload.progress.value = 0;
    uploads.add(upload);
  }
  sendAll();
}

/** @returns {void} */
function draw() {
  const [failures, waiting] = [true, false].map((is) => [...uploads].filter(({ error }) => Boolean(error) === is));
  if (!failures || !waiting) return;
  const button = (/** @type {string} */ label, /** @type {number} */ id, /** @type {() => void} */ click) =>
    make("button", { click, "data-key": `${label} ${id}` }, label);
  const row = (/** @type {Upload} */ upload) =>
    make(
      "li",
      { class: "row" },
      make(
        "span",
        {},
        make("bdi", {}, upload.file.name),
        make("span", { class: "faint" }, ` ${size(upload.file.size)}`),
      ),
      upload.error ? button("Retry", upload.id, () => retry([upload])) : upload.progress,
      upload.error ? trouble(upload.error) : button("Cancel", upload.id, () => drop([upload])),
    );
  const close = () => {
    sent = 0;
    drop(failures);
  };
  const counts = [
    `Uploaded ${count(sent, "file")}`,
    waiting.length > 0 && `${waiting.length} to go`,
    failures.length > 0 && `${failures.length} failed`,
  ];
  const tools = make(
    "div",
    { class: "tools" },
    failures.length > 1 && button("Retry all", 0, () => retry(failures)),
    waiting.length > 1 && button("Cancel all", 0, () => drop(waiting)),
    waiting.length === 0 && make("button", { class: "plain", "aria-label": "Close the uploads", click: close }, "✕"),
  );
  const panel = make(
    "section",
    { class: "card" },
    make("div", { class: "row bar" }, make("h2", {}, counts.filter(Boolean).join(", ")), tools),
    make("ul", { class: "results", "data-scroll": "uploads" }, ...[...failures, ...waiting].slice(0, ROWS).map(row)),
  );
  fill(document.getElementById("uploads") ?? make("div"), [sent + uploads.size > 0 && panel]);
  keepFocus();
}

/**
 * @param {import("./api.js").About} about
 * @param {string} folder
 * @param {File[]} files
 * @returns {void}
 */
export function upload(about, folder, files) {
  for (const file of files) {
    const progress = make("progress", { max: file.size || 1, value: 0, "aria-label": file.name });
    uploads.add({ id: ++lastId, url: davUrl(about, `${folder}/${encodeURIComponent(file.name)}`), file, progress });
  }
  sendAll();
}

addEventListener("beforeunload", (event) => {
  if (isSending) event.preventDefault();
});
