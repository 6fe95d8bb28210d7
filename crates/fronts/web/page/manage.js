// Making, renaming, moving, deleting and sharing.

import { ask, davUrl, isCutOff, look, Refusal, send } from "./api.js";
import { fill, icon, make, menu } from "./dom.js";
import { count, inOrder, instant, lastName, shown } from "./format.js";
import { act, choose, report, trouble } from "./notices.js";
import { link } from "./route.js";

/** @typedef {import("./api.js").About} About */
/** @typedef {import("./dom.js").Child} Child */

const MAX_NAME_BYTES = 255;
const NAMES_LISTED = 200;
const DAY = 86_400_000;
const TAKEN = { cause: "that name is taken", hint: "choose another, or move what has it" };

/**
 * @param {string[]} paths
 * @returns {Child}
 */
function named(paths) {
  return paths.length === 1 ? make("bdi", {}, shown(lastName(paths[0] ?? ""))) : count(paths.length, "item");
}

/**
 * @param {Child[]} title
 * @param {string} verb
 * @param {string} old
 * @returns {Promise<string | undefined>} Encoded. Nothing if it was not changed.
 */
async function askName(title, verb, old) {
  const field = make("input", { value: old, required: true, "aria-label": "Name", autocomplete: "off" });
  field.addEventListener("input", () => {
    const name = field.value.trim();
    const faults = [
      name.includes("/") && "A name cannot have a slash.",
      ["", ".", ".."].includes(name) && "That cannot be a name.",
      new TextEncoder().encode(name).length > MAX_NAME_BYTES && `A name has at most ${MAX_NAME_BYTES} bytes.`,
    ];
    field.setCustomValidity(faults.find(Boolean) || "");
  });
  const chosen = choose(title, [field], [verb]);
  field.setSelectionRange(0, old.lastIndexOf(".") > 0 ? old.lastIndexOf(".") : old.length);
  return (await chosen) && field.value !== old ? encodeURIComponent(field.value.trim()) : undefined;
}

/**
 * Goes on past a failure, and then tells of each.
 * @param {About} about
 * @param {string[]} paths
 * @param {string} done
 * @param {(path: string) => RequestInit} request
 * @returns {Promise<void>}
 */
async function forEach(about, paths, done, request) {
  /** @type {[string[], Child[]]} */
  const [changed, failures] = [[], []];
  for (const path of paths) {
    try {
      await send(davUrl(about, path), request(path));
      changed.push(path);
    } catch (error) {
      const isTaken = error instanceof Refusal && [405, 412].includes(error.status);
      const why = isTaken ? new Refusal(TAKEN, error.status) : error;
      if (paths.length === 1) throw why;
      failures.push(make("div", {}, named([path]), trouble(why)));
      if (isCutOff(error)) break;
    }
  }
  const rest = failures.length > 0 ? ` of ${paths.length}.` : ".";
  const summary = make("p", {}, `${done} `, failures.length > 0 ? `${changed.length}` : named(changed), rest);
  report(make("div", {}, summary, ...failures.slice(0, NAMES_LISTED)));
}

/**
 * @param {About} about
 * @param {string} destination
 * @returns {RequestInit}
 */
function moveTo(about, destination) {
  return { method: "MOVE", headers: { Destination: davUrl(about, destination), Overwrite: "F" } };
}

/**
 * @param {About} about
 * @param {string} folder
 * @returns {Promise<void>}
 */
export function makeFolder(about, folder) {
  return act(async () => {
    const name = await askName(["New folder"], "Create", "");
    if (name) await forEach(about, [`${folder}/${name}`], "Created", () => ({ method: "MKCOL" }));
  });
}

/**
 * @param {About} about
 * @param {string} folder
 * @param {string[]} paths There is one.
 * @returns {Promise<void>}
 */
export function rename(about, folder, paths) {
  return act(async () => {
    const name = await askName(["Rename ", named(paths)], "Rename", shown(lastName(paths[0] ?? "")));
    if (name) await forEach(about, paths, "Renamed", () => moveTo(about, `${folder}/${name}`));
  });
}

/**
 * @param {About} about
 * @param {string} folder
 * @param {string[]} paths
 * @returns {Promise<void>}
 */
export function move(about, folder, paths) {
  const [picker, moved] = [make("div", { class: "picker" }), new Set(paths)];
  let place = folder;
  const enter = async (/** @type {string} */ path) => {
    const [, ...entries] = await look("list", path, null);
    place = path;
    const way = (/** @type {string} */ to, /** @type {string} */ label) => {
      const click = () => enter(to).catch((error) => picker.append(trouble(error)));
      return make("button", { type: "button", click }, icon("Folder"), make("bdi", {}, label));
    };
    const below = entries.filter(({ kind, name }) => kind === "Folder" && !moved.has(`${path}/${name}`));
    fill(picker, [
      make("p", {}, "To ", make("strong", {}, make("bdi", {}, about.volume + shown(path)))),
      path && way(path.slice(0, path.lastIndexOf("/")), ".."),
      ...below
        .sort((a, b) => inOrder(shown(a.name), shown(b.name)))
        .map(({ name }) => way(`${path}/${name}`, shown(name))),
    ]);
  };
  return act(async () => {
    await enter(folder);
    if (!(await choose(["Move ", named(paths)], [picker], ["Move here"])) || place === folder) return;
    await forEach(about, paths, "Moved", (path) => moveTo(about, `${place}/${lastName(path)}`));
  });
}

/**
 * @param {About} about
 * @param {string[]} paths
 * @returns {Promise<void>}
 */
export function remove(about, paths) {
  const items = paths.slice(0, NAMES_LISTED).map((path) => make("li", {}, named([path])));
  const wayBack = about.sees_past
    ? "“Show deleted” brings it back"
    : "Only someone who sees the past can bring it back";
  const body = [
    paths.length > 1 && make("section", { class: "steps" }, make("ul", {}, ...items)),
    make("p", { class: "faint" }, `A folder goes with all that is in it. ${wayBack}, for as long as history is kept.`),
  ];
  return act(async () => {
    if (await choose(["Delete ", named(paths), "?"], body, ["Delete"]))
      await forEach(about, paths, "Deleted", () => ({ method: "DELETE" }));
  });
}

/**
 * @param {About} about
 * @param {string} folder
 * @returns {Promise<void>}
 */
export function share(about, folder) {
  const title = () => ["Share ", make("bdi", {}, shown(lastName(folder)) || about.volume)];
  /** @type {[string, string][]} */
  const spans = [1, 7, 30, 365].map((days) => [`${days}`, `For ${count(days, "day")}`]);
  const [days, writes] = [menu("How long", spans, "7", () => {}), make("input", { type: "checkbox" })];
  // A user's own page listens on this machine alone, so the link must lead to the team's server.
  const isOwnPage = about.reach === "user";
  const site = make("input", { type: "url", required: true, pattern: "https?://.+", placeholder: "https://" });
  const body = [
    make("p", {}, "Whoever has the link sees this folder, without its past."),
    isOwnPage && make("label", { class: "stack" }, "The address of the server’s page", site),
    make(
      "div",
      { class: "tools" },
      days,
      about.writable && make("label", { class: "button" }, writes, "May change it"),
    ),
  ];
  return act(async () => {
    if (!(await choose(title(), body, ["Make a link"]))) return;
    /** @type {{id: number, token: string}[]} */
    const [made] = await ask("do/share", { path: folder, days: days.value, write: writes.checked && 1 }, null);
    const url = new URL(link("", { token: made?.token }), isOwnPage ? site.value : location.href);
    /** @type {HTMLInputElement} */
    const field = make("input", { value: url.href, readonly: true, "aria-label": "Link", focus: () => field.select() });
    const copy = make("button", { type: "button" }, "Copy");
    copy.addEventListener("click", () => navigator.clipboard.writeText(url.href).then(() => fill(copy, ["Copied"])));
    const end = `It ends on ${instant(Date.now() + Number(days.value) * DAY)}${isOwnPage ? "" : " or with your token"}`;
    const revoke = make("code", {}, `annal share revoke MOUNT ${made?.id}`);
    const note = make("p", { class: "faint" }, `It is shown only now. ${end}, or at `, revoke, ".");
    await choose(title(), [make("div", { class: "tools" }, field, isSecureContext && copy), note], []);
  });
}
