// The volume: its health, alarm, conflicts, stores, space, snapshots and trash.

import { ask, every } from "./api.js";
import { fill, make, remark, table } from "./dom.js";
import { count, instant, shown, size } from "./format.js";
import { act, choose, report, showTrouble } from "./notices.js";
import { link } from "./route.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {{location: string, role: string, answering: boolean, behind: boolean, lag_bytes: number, errors: number, last_scrub: number | null, last_error: string | null}} Store */
/** @typedef {{path: string, user: string | null, time: number, reason: string}} Conflict */
/** @typedef {{time: number, program: string | null, snapshot: string | null}} Alarm */
/** @typedef {{health: string, problem: string | null, stored_bytes: number, pending_bytes: number, free_bytes: number, write_quorum: number, stores: Store[], conflicts: Conflict[], alarm: Alarm | null}} Status */
/** @typedef {{snapshots: {name: string, time: number, from: string}[], policy: string, quota_bytes: number | null}} Kept */
/** @typedef {{path: string, branch: string, version: number, time: number, is_cut?: boolean}} Ruined */
/** @typedef {{id: string, name: string, kind: string, expires: number, bytes: number | null}} Trashed */
/** @typedef {{total: Record<string, number>, holders: {kind: string, name: string, bytes: number}[]}} Space */

const REFRESH_MILLIS = 2000;

/**
 * @param {string} word
 * @returns {HTMLElement}
 */
function light(word) {
  return make("span", { class: word === "ok" ? "light" : "light bad" }, word);
}

/**
 * @param {string} text
 * @param {string} href
 * @returns {HTMLElement}
 */
function named(text, href) {
  return make("a", { href, "data-key": href }, make("bdi", {}, text));
}

/**
 * @param {Store} store
 * @returns {Child[]}
 */
function storeRow(store) {
  const role = store.role !== "member" && make("span", { class: "tag" }, store.role);
  return [
    make("span", {}, make("bdi", {}, store.location), role),
    light(!store.answering ? "not answering" : store.behind ? `${size(store.lag_bytes)} behind` : "ok"),
    make("span", { title: store.last_error ?? false }, `${store.errors}`),
    store.last_scrub ? instant(store.last_scrub) : "not yet",
  ];
}

/**
 * @param {Status} status
 * @returns {HTMLElement | false}
 */
function shortage({ stores, write_quorum }) {
  const members = stores.filter((store) => ["member", "leaving"].includes(store.role));
  const missing = members.filter((store) => !store.answering);
  const answering = members.length - missing.length;
  return (
    stores.length > 0 &&
    answering < write_quorum &&
    make(
      "section",
      { class: "card padded alert shortage", role: "alert" },
      make("h2", {}, "Too few stores to write"),
      make("p", {}, `Writing takes ${count(write_quorum, "store")}, and ${answering} can be reached. Reconnect:`),
      make("ul", {}, ...missing.map((store) => make("li", {}, make("code", {}, store.location)))),
    )
  );
}

/**
 * @param {Status} status
 * @param {Kept | undefined} kept
 * @returns {HTMLElement}
 */
function tiles(status, kept) {
  const tile = (/** @type {string} */ title, /** @type {Node | string} */ value, /** @type {string} */ note) =>
    make("div", { class: "card tile" }, make("span", {}, title), make("strong", {}, value), make("span", {}, note));
  const quota = kept?.quota_bytes ? `of a quota of ${size(kept.quota_bytes)}` : "with all its history";
  return make(
    "div",
    { class: "tiles" },
    tile(
      "Health",
      light(shortage(status) ? "cannot write" : status.alarm ? "alarm" : status.health),
      status.problem ?? "",
    ),
    tile("Stored", size(status.stored_bytes), quota),
    tile("Free", size(status.free_bytes), "in the stores"),
    tile("Waiting", size(status.pending_bytes), "written, and not yet stored"),
  );
}

/**
 * @param {import("./api.js").About} about
 * @param {Alarm} alarm
 * @param {Ruined[]} files
 * @returns {HTMLElement}
 */
function alarmCard(about, { time, program, snapshot }, files) {
  const clear = async () => {
    const note = make("p", {}, "History is then thinned again. Restore what you need first.");
    if (!(await choose(["Clear the alarm?"], [note], ["Clear"]))) return;
    await ask("do/clear-alarm", {}, null);
    report(make("p", {}, "The alarm is cleared."));
  };
  const item = (/** @type {Ruined} */ { path, version, is_cut }) =>
    make("li", {}, is_cut ? "and others" : named(shown(path.slice(1)), link(path, { v: version })));
  return make(
    "section",
    { class: "card padded alert alarm", role: "alert" },
    make("h2", {}, "Alarm: many files were made unreadable"),
    make(
      "p",
      {},
      `It began at ${instant(time)}`,
      program && ", by ",
      make("bdi", {}, program),
      ". History is not thinned meanwhile.",
    ),
    files.length > 0 && make("p", { class: "faint" }, "Each of these opens at its last good version."),
    make("ul", { class: "files" }, ...files.map(item)),
    make(
      "div",
      { class: "tools" },
      snapshot &&
        about.reach !== "folder" &&
        make("a", { class: "button", href: link("", { at: snapshot }) }, "Show the files from before"),
      about.reach === "user" &&
        about.writable &&
        make("button", { click: () => act(clear), "data-key": "clear" }, "Clear the alarm"),
    ),
  );
}

/**
 * @param {import("./api.js").About} about
 * @param {Trashed[]} trash
 * @returns {HTMLElement}
 */
function trashCard(about, trash) {
  const row = (/** @type {Trashed} */ { id, name, kind, expires, bytes }) => {
    const restore = async () => {
      await ask("do/untrash", { id: encodeURIComponent(id) }, null);
      report(make("p", {}, "Restored ", make("bdi", {}, name), "."));
    };
    const attributes = { click: () => act(restore), "aria-label": `Restore ${name}`, "data-key": `untrash ${id}` };
    return [
      make("span", {}, make("bdi", {}, name), make("span", { class: "tag" }, kind)),
      about.writable && make("button", attributes, "Restore"),
      bytes !== null && size(bytes),
      instant(expires),
    ];
  };
  return table("Trash", ["Name", "", "Holds", "Kept until"], trash.map(row), "It is empty.");
}

/**
 * @param {Space} space
 * @returns {HTMLElement}
 */
function spaceCard({ total, holders }) {
  const parts = ["present", "history", "snapshots", "branches", "trash"].filter((part) => total[part]);
  const row = (/** @type {Space["holders"][0]} */ { kind, name, bytes }) => {
    const label = kind === "history" ? named(shown(name.replace(/^\//, "")) || "/", link(name)) : make("bdi", {}, name);
    return [make("span", {}, label, make("span", { class: "tag" }, kind)), size(bytes)];
  };
  const card = table("What holds space", ["Beyond the present", "Size"], holders.map(row), "Only the present does.");
  card.querySelector("h2")?.after(remark(parts.map((part) => `${part} ${size(total[part] ?? 0)}`).join(" · ")));
  return card;
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<Node[]>}
 */
export async function volumeView({ about, signal }) {
  const [health, space, trash] = [make("div", { class: "stack" }), make("div"), make("div")];
  let [drawn, alarmed] = ["", ""];
  /** @type {Ruined[]} */
  let ruined = [];

  const load = async () => {
    /** @type {[Status[], Kept[]]} */
    const [[status], [kept]] = await Promise.all([
      ask("status", {}, signal),
      about.reach === "folder" ? [] : ask("kept", {}, signal),
    ]);
    const [key, alarm] = [JSON.stringify([status, kept]), JSON.stringify(status?.alarm)];
    if (!status || key === drawn) return;
    if (alarm !== alarmed && status.alarm && about.reach === "user")
      ruined = await ask("alarm", {}, signal).catch(() => []);
    [drawn, alarmed] = [key, alarm];
    const conflicts = status.conflicts.map(({ path, reason, user, time }) => [
      make("span", {}, named(shown(path.slice(1)), link(path)), make("p", { class: "faint" }, reason)),
      make("bdi", {}, user),
      instant(time),
    ]);
    const snapshots = kept?.snapshots.map(({ name, from, time }) => [
      named(name, link("", { at: name })),
      from,
      instant(time),
    ]);
    const stores = status.stores.map(storeRow);
    fill(health, [
      status.alarm && alarmCard(about, status.alarm, ruined),
      shortage(status),
      tiles(status, kept),
      conflicts.length > 0 && table("Conflicts from offline work", ["File", "User", "When"], conflicts, ""),
      table("Stores", ["Location", "State", "Errors", "Last scrub"], stores, "Only an admin is shown the stores."),
      snapshots && table("Snapshots", ["Name", "Of", "Made"], snapshots, "There are none."),
      kept
        ? remark("History is kept by the policy ", make("code", {}, kept.policy))
        : remark("Snapshots take a token for the whole volume and its past."),
    ]);
  };
  const refresh = () =>
    load().catch((error) => {
      drawn = "";
      showTrouble(health, error);
    });

  // These walk the whole volume, so they are not asked for again until the page has changed something.
  const measure = () => {
    const failed = (/** @type {string} */ title) => (/** @type {unknown} */ error) =>
      make("section", { class: "card" }, make("h2", {}, title), remark(error instanceof Error && error.message));
    ask("trash", {}, signal)
      .then((lines) => trashCard(about, lines), failed("Trash"))
      .then((card) => fill(trash, [card]));
    ask("space", {}, signal)
      .then(([line]) => spaceCard(line), failed("What holds space"))
      .then((card) => fill(space, [card]));
  };
  if (about.reach === "user") {
    fill(space, [table("What holds space", [], [], "Measuring…")]);
    addEventListener("changed", measure, { signal });
    measure();
  }
  await refresh();
  addEventListener("changed", refresh, { signal });
  every(REFRESH_MILLIS, signal, refresh);
  return [make("h1", {}, about.volume), health, space, trash];
}
