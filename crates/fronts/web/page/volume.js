// The volume: its health, space, stores, branches and snapshots.

import { trouble } from "./actions.js";
import { ask, sleep } from "./api.js";
import { fill, make, remark } from "./dom.js";
import { count, instant, size } from "./format.js";
import { link } from "./route.js";

/** @typedef {{location: string, role: string, answering: boolean, behind: boolean, lag_bytes: number, errors: number, last_scrub: number | null, last_error: string | null}} Store */
/** @typedef {{health: string, problem: string | null, stored_bytes: number, pending_bytes: number, free_bytes: number, need: number, stores: Store[]}} Status */
/** @typedef {{name: string, time: number, from: string | null}} Named */
/** @typedef {{branches: Named[], snapshots: Named[], policy: string, quota_bytes: number | null}} Kept */

const REFRESH_MILLIS = 2000;

/**
 * @param {string} word
 * @param {boolean} isWell
 * @returns {HTMLElement}
 */
function light(word, isWell) {
  return make("span", { class: isWell ? "light" : "light bad" }, word);
}

/**
 * @param {string} title
 * @param {string[]} columns
 * @param {import("./dom.js").Child[][]} rows
 * @param {string} ifNone
 * @returns {HTMLElement}
 */
function table(title, columns, rows, ifNone) {
  const kind = (/** @type {number} */ at) => (at === 0 ? "name" : at > 1 && "when");
  const head = make("tr", {}, ...columns.map((column, at) => make("th", { scope: "col", class: kind(at) }, column)));
  const body = rows.map((cells) => make("tr", {}, ...cells.map((cell, at) => make("td", { class: kind(at) }, cell))));
  const content =
    rows.length > 0 ? make("table", {}, make("thead", {}, head), make("tbody", {}, ...body)) : remark(ifNone);
  return make("section", { class: "card" }, make("h2", {}, title), content);
}

/**
 * @param {Store} store
 * @returns {import("./dom.js").Child[]}
 */
function storeRow(store) {
  const state = !store.answering ? "not answering" : store.behind ? `${size(store.lag_bytes)} behind` : "ok";
  const role = store.role !== "member" && make("span", { class: "tag" }, store.role);
  return [
    make("span", {}, make("bdi", {}, store.location), role),
    light(state, state === "ok"),
    make("span", { title: store.last_error ?? false }, `${store.errors}`),
    store.last_scrub ? instant(store.last_scrub) : "not yet",
  ];
}

/**
 * @param {Status} status
 * @param {Kept | undefined} kept
 * @returns {import("./dom.js").Child[]}
 */
function describe(status, kept) {
  const tile = (/** @type {string} */ title, /** @type {Node | string} */ value, /** @type {string} */ note) =>
    make("div", { class: "card tile" }, make("span", {}, title), make("strong", {}, value), make("span", {}, note));
  const members = status.stores.filter((store) => store.role === "member").length;
  const named = (/** @type {Named} */ { name, time, from }) => [
    make("a", { href: link("", { at: name }), "data-key": name }, make("bdi", {}, name)),
    from,
    instant(time),
  ];
  const tiles = [
    tile(
      "Health",
      light(status.health, status.health === "ok"),
      status.problem ?? (members > 0 ? `needs ${status.need} of ${count(members, "store")}` : ""),
    ),
    tile(
      "Stored",
      size(status.stored_bytes),
      kept?.quota_bytes ? `of a quota of ${size(kept.quota_bytes)}` : "with all its history",
    ),
    tile("Free", size(status.free_bytes), "in the stores"),
    tile("Waiting", size(status.pending_bytes), "written, and not yet stored"),
  ];
  return [
    make("div", { class: "tiles" }, ...tiles),
    table(
      "Stores",
      ["Location", "State", "Errors", "Last scrub"],
      status.stores.map(storeRow),
      "Only an admin is shown the stores.",
    ),
    kept && table("Branches", ["Name", "From", "Made"], kept.branches.map(named), ""),
    kept && table("Snapshots", ["Name", "Of", "Made"], kept.snapshots.map(named), "There are none."),
    kept
      ? remark("History is kept by the policy ", make("code", {}, kept.policy))
      : remark("Branches and snapshots take a token for the whole volume."),
  ];
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<Node[]>}
 */
export async function volumeView({ about, signal }) {
  const body = make("div", { class: "stack" });
  let [seesAll, drawn] = [true, ""];
  const load = async () => {
    /** @type {[Status[], Kept[]]} */
    const [[status], [kept]] = await Promise.all([
      ask("status", {}, signal),
      seesAll ? ask("kept", {}, signal).catch(() => []) : [],
    ]);
    // Each refusal would be in the audit.
    seesAll = Boolean(kept);
    const key = JSON.stringify([status, kept]);
    if (status && key !== drawn) fill(body, describe(status, kept));
    drawn = key;
  };
  const refresh = () =>
    load().catch((error) => {
      drawn = "";
      fill(body, [trouble(error)]);
    });
  const keepFresh = async () => {
    for (await sleep(REFRESH_MILLIS); !signal.aborted; await sleep(REFRESH_MILLIS)) {
      if (!document.hidden) await refresh();
    }
  };
  await refresh();
  keepFresh();
  return [make("h1", {}, about.volume), body];
}
