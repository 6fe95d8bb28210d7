// Downloading, uploading and restoring, and the notices that tell how they went.

import { ask, contentUrl, LOST, Refusal, token } from "./api.js";
import { fill, icon, make } from "./dom.js";
import { count, lastName, shown, size } from "./format.js";

/** @typedef {{changes: number, path: string, change: number | null, conflicts: number, left_out: string | null}} Outcome */

/**
 * @param {unknown} error
 * @returns {HTMLElement}
 */
export function trouble(error) {
  const cause = make("strong", {}, error instanceof Error ? error.message : String(error));
  return make("p", { class: "trouble", role: "alert" }, cause, " ", error instanceof Refusal && error.hint);
}

/**
 * Says what an answer does not cover.
 * @param {{left_out?: string | null}[]} lines
 * @returns {HTMLElement | false}
 */
export function leftOut(lines) {
  const [first, ...others] = lines.filter((line) => line.left_out);
  const more = others.length > 0 ? `, and ${count(others.length, "other")}` : "";
  return (
    first !== undefined &&
    make("p", { class: "trouble" }, make("strong", {}, "Some was left out. "), `${first.left_out}${more}.`)
  );
}

/**
 * It takes the place of the last, and stays until it is closed.
 * @param {import("./dom.js").Child[]} children
 * @returns {void}
 */
function notify(...children) {
  const notice = make("div", { class: "notice" }, ...children);
  notice.append(make("button", { class: "plain", "aria-label": "Close", click: () => notice.remove() }, "✕"));
  fill(document.getElementById("notices") ?? document.body, [notice]);
}

/**
 * @param {() => Promise<void>} work
 * @returns {Promise<void>}
 */
async function change(work) {
  await work().catch((error) => notify(trouble(error)));
  dispatchEvent(new Event("changed"));
}

/**
 * @param {import("./api.js").About} about
 * @param {string} source
 * @param {string} path
 * @returns {Promise<void>}
 */
async function restore(about, source, path) {
  const name = make("bdi", {}, shown(lastName(path)) || about.volume);
  /** @type {Outcome[]} */
  const [outcome] = await ask("restore", { source, destination: path }, null);
  if (!outcome?.changes) return notify(make("p", {}, name, " is like that already."), outcome && leftOut([outcome]));
  /** @param {Record<string, string>} how */
  const undo = async (how) => {
    /** @type {Outcome[]} */
    const [undone] = await ask("undo", { path: outcome.path, change: String(outcome.change), ...how }, null);
    if (!undone?.conflicts) return notify(make("p", {}, "Undone."), undone && leftOut([undone]));
    notify(
      make("p", {}, name, " has changed since. Undoing takes that back too, and leaves it in the history."),
      make("button", { click: () => change(() => undo({ anyway: "1" })) }, "Undo anyway"),
    );
  };
  const button = outcome.change !== null && make("button", { click: () => change(() => undo({})) }, "Undo");
  notify(
    make("p", {}, "Restored ", name, outcome.changes > 1 ? `: ${count(outcome.changes, "change")}.` : "."),
    leftOut([outcome]),
    button,
  );
  if (button) button.focus();
}

/**
 * @param {import("./api.js").About} about
 * @param {string} source
 * @param {string} path
 * @param {string} label
 * @returns {HTMLElement | false}
 */
export function restoreButton(about, source, path, label = "Restore") {
  const click = () => change(() => restore(about, source, path));
  const attributes = {
    class: "restore",
    "data-key": `restore ${source}`,
    "aria-label": `${label}: ${shown(path) || "/"}`,
    click,
  };
  return about.writable && make("button", attributes, icon("restore"), make("span", {}, label));
}

/**
 * @param {string} source
 * @param {string} name
 * @param {boolean} isFolder
 * @returns {HTMLElement}
 */
export function downloadLink(source, name, isFolder) {
  const download = isFolder ? `${name}.tar` : name;
  const attributes = {
    class: "button download",
    href: contentUrl(source),
    download,
    "aria-label": `Download ${download}`,
  };
  return make("a", { ...attributes, "data-key": `download ${source}` }, icon("download"), make("span", {}, "Download"));
}

/**
 * `fetch` cannot tell how far it has come.
 * @param {string} url
 * @param {File} file
 * @param {HTMLProgressElement} progress
 * @returns {Promise<void>}
 */
function put(url, file, progress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", url);
    request.responseType = "json";
    request.setRequestHeader("Authorization", `Bearer ${token()}`);
    request.setRequestHeader("X-OC-Mtime", `${Math.floor(file.lastModified / 1000)}`);
    request.upload.addEventListener("progress", (event) => progress.setAttribute("value", `${event.loaded}`));
    request.addEventListener("loadend", () => {
      const cut = { cause: `it is a folder, or ${LOST.cause}`, hint: "send files only" };
      if ([201, 204].includes(request.status)) resolve();
      else reject(new Refusal(request.response?.error ?? cut, request.status));
    });
    request.send(file);
  });
}

/**
 * @param {import("./api.js").About} about
 * @param {string} folder
 * @param {File[]} files
 * @returns {Promise<void>}
 */
export function upload(about, folder, files) {
  return change(async () => {
    /** @type {HTMLElement[]} */
    const failures = [];
    for (const file of files) {
      const progress = make("progress", { max: file.size, value: 0 });
      notify(make("p", {}, "Uploading ", make("bdi", {}, file.name), ` (${size(file.size)})`), progress);
      await put(`dav/${about.volume}${folder}/${encodeURIComponent(file.name)}`, file, progress).catch((error) =>
        failures.push(
          make("p", { class: "trouble" }, make("bdi", {}, file.name), ": ", make("strong", {}, error.message)),
        ),
      );
    }
    const rest = failures.length > 0 ? `, and left out ${failures.length}` : "";
    const summary = make("p", {}, `Uploaded ${count(files.length - failures.length, "file")}${rest}.`);
    notify(make("div", {}, summary, ...failures));
  });
}
