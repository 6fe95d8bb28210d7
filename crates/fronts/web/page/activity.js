// The actions below a folder, each with its changes and an Undo.

import { ask, watch } from "./api.js";
import { undo } from "./changes.js";
import { patchCards } from "./compare.js";
import { fill, icon, make, remark } from "./dom.js";
import { instant, shown } from "./format.js";
import { trouble } from "./notices.js";
import { link, trail } from "./route.js";

/** @typedef {{action: string | null, program: string | null, user: string | null, time: number, at: string, added: number, modified: number, deleted: number, renamed: number, has_more: boolean, sole: string | null}} Action */

const ACTIONS_AT_ONCE = 50;
const MAX_ACTIONS = 2000;

/**
 * @param {Action} action
 * @returns {string}
 */
function tally(action) {
  const kinds = /** @type {const} */ (["added", "modified", "deleted", "renamed"]).filter((kind) => action[kind] > 0);
  if (action.sole && kinds.length === 1) return `${kinds[0]} ${shown(action.sole.replace(/^\//, ""))}`;
  const counts = kinds.map((kind) => `${action[kind].toLocaleString()} ${kind}`).join(", ");
  return counts ? counts + (action.has_more ? ", and more" : "") : "no change";
}

/**
 * @param {import("./route.js").Visit} visit
 * @param {Action} action
 * @returns {HTMLElement}
 */
function item({ about, route: { path }, signal }, action) {
  const [id, program, changes] = [action.action, action.program || "unknown program", make("div", { class: "stack" })];
  const load = async () => {
    const then = make("a", { href: link(path, { at: action.at }) }, "The folder as it was afterwards");
    fill(changes, [remark("Reading…")]);
    /** @type {import("./compare.js").Patch[]} */
    const patches = id ? await ask("action", { path, action: encodeURIComponent(id) }, signal) : [];
    fill(changes, [...patchCards(patches, ["Before", "After"], (own) => link(path + own)), make("p", {}, then)]);
  };
  const summary = make(
    "summary",
    { "data-key": `action ${id ?? action.at}` },
    make("strong", {}, make("bdi", {}, program)),
    " ",
    make("bdi", {}, tally(action)),
    make("span", { class: "faint" }, instant(action.time), action.user && " · ", make("bdi", {}, action.user)),
  );
  const details = make("details", {}, summary, changes);
  details.addEventListener("toggle", () => details.open && load().catch((error) => fill(changes, [trouble(error)])));
  const button =
    about.writable &&
    id !== null &&
    make(
      "button",
      { click: () => undo(path, id, program, true), "aria-label": `Undo ${program}`, "data-key": `undo ${id}` },
      icon("restore"),
      "Undo",
    );
  return make("li", { class: "action" }, details, button);
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<import("./dom.js").Child[]>}
 */
export async function activityView(visit) {
  const { route, signal } = visit;
  const [list, end] = [make("ul", { class: "results" }), make("div")];
  let most = ACTIONS_AT_ONCE;
  /** @type {Map<string, HTMLElement>} An action that is open stays so when a new one comes. */
  let items = new Map();
  const load = async () => {
    /** @type {Action[]} */
    const actions = await ask("actions", { path: route.path, most }, signal);
    const keyed = actions.map((action) => /** @type {const} */ ([JSON.stringify(action), action]));
    items = new Map(keyed.map(([key, action]) => [key, items.get(key) ?? item(visit, action)]));
    const click = () => {
      most = Math.min(4 * most, MAX_ACTIONS);
      refresh();
    };
    const more = most < MAX_ACTIONS && make("button", { click, "data-key": "more" }, "Show earlier actions");
    fill(list, [...items.values()]);
    fill(end, [
      actions.length === 0 && remark("No action is kept here. The timeline goes further back."),
      actions.length === most && remark(more || "The timeline goes further back."),
    ]);
  };
  const refresh = () => load().catch((error) => fill(end, [trouble(error)]));
  await refresh();
  watch(route.path, signal, refresh);
  const files = make("a", { class: "button", href: link(route.path) }, "Show its files");
  return [
    make("div", { class: "row" }, trail(visit, { activity: 1 }), files),
    make("section", { class: "card" }, list, end),
  ];
}
