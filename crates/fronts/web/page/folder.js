// A folder, now or at a moment.

import { isCutOff, lastMoment, look, seenAt, watch } from "./api.js";
import { restoreButton } from "./changes.js";
import { banner, fill, icon, make, remark } from "./dom.js";
import { count, inOrder, instant, lastName, millisOf, momentName, shown, size } from "./format.js";
import { makeFolder, move, remove, rename, share } from "./manage.js";
import { trouble } from "./notices.js";
import { link, remember, trail } from "./route.js";
import { timeline } from "./timeline.js";
import { downloadLink, upload } from "./transfers.js";

/** @typedef {import("./api.js").Entry & {path: string, text: string, isGone: boolean}} Row */
/** @typedef {{rows: Row[], moment: string, exists: boolean, isDeleted: boolean, isCut: boolean}} Listing */

const ROWS_AT_ONCE = 500;

/**
 * A deleted folder is listed as it last was, which is also what restoring it brings back.
 * @param {import("./route.js").Visit} visit
 * @param {string} at
 * @param {boolean} showsDeleted
 * @param {AbortSignal} signal
 * @returns {Promise<Listing>}
 */
async function list({ about, route: { path } }, at, showsDeleted, signal) {
  let found = await look("list", seenAt(path, at), signal);
  const isDeleted = found.length === 0 && !at;
  const moment = isDeleted && about.sees_past ? await lastMoment(path, signal) : at;
  if (isDeleted && moment) found = await look("list", seenAt(path, moment), signal);
  const wantsAll = about.sees_past && (isDeleted || (showsDeleted && !at));
  const [[own, ...entries], [all, ...ever]] = [found, wantsAll ? await look("list", seenAt(path, "all"), signal) : []];
  const names = new Set(entries.map((entry) => entry.name));
  const gone = own?.has_more ? [] : ever.filter((entry) => !names.has(entry.name));
  const rows = [...entries, ...gone].map((entry) => ({
    ...entry,
    path: `${path}/${entry.name}`,
    text: shown(entry.name),
    isGone: !names.has(entry.name),
  }));
  rows.sort((a, b) => Number(b.kind === "Folder") - Number(a.kind === "Folder") || inOrder(a.text, b.text));
  return { rows, moment, exists: Boolean(own), isDeleted, isCut: Boolean(own?.has_more || all?.has_more) };
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<import("./dom.js").Child[]>}
 */
export async function folderView(visit) {
  const { about, route, signal } = visit;
  const { path, options } = route;
  const state = { at: options.get("at") ?? "", span: options.get("span") ?? "", end: options.get("end") ?? "" };
  let [showsDeleted, loading] = [options.has("deleted"), new AbortController()];
  let most = Number(history.state?.rows ?? ROWS_AT_ONCE);
  /** @type {Listing} */
  let listing = { rows: [], moment: "", exists: false, isDeleted: false, isCut: false };
  /** @type {Set<string>} */
  const selected = new Set();
  const [head, notes, tables] = [make("div", { class: "row" }), make("div"), make("div", { class: "stack" })];
  const kept = () => ({ ...state, deleted: showsDeleted && "1" });
  const isBranch = () => visit.branch !== "" && state.at === visit.branch;
  const isChangeable = () => about.writable && listing.exists && !listing.moment;
  const when = () => millisOf(listing.moment) ?? (listing.moment || undefined);
  const button = (/** @type {string} */ label, /** @type {() => unknown} */ click, shape = "") =>
    make("button", { click, "data-key": label }, shape && icon(shape), label);

  const box = (/** @type {string} */ label, /** @type {string[]} */ paths) => {
    const checked = paths.every((own) => selected.has(own));
    const change = () => {
      for (const own of paths) selected[checked ? "delete" : "add"](own);
      draw();
    };
    return make("input", {
      type: "checkbox",
      checked,
      change,
      "aria-label": label,
      "data-key": `select ${paths[0]} ${label}`,
    });
  };

  const row = (/** @type {Row} */ entry) => {
    const [isFolder, moment] = [entry.kind === "Folder", entry.isGone ? "" : listing.moment];
    const source = entry.isGone ? undefined : seenAt(entry.path, moment);
    const href = link(entry.path, isFolder ? { ...kept(), at: moment } : { at: moment });
    const name = make("a", { href, "data-key": entry.path }, icon(entry.kind), make("bdi", {}, entry.text));
    const target = entry.target && make("bdi", { class: "faint" }, ` → ${shown(entry.target)}`);
    const isOld = entry.isGone || (moment && !isBranch());
    const restore = isOld && restoreButton(about, { path: entry.path, source, isFolder });
    const download =
      (isFolder ? source : entry.kind === "File") &&
      downloadLink({
        source: source ?? `${seenAt(entry.path, "all")}@@latest`,
        name: entry.text,
        isFolder,
        when: isOld && !isFolder ? entry.modified : when(),
      });
    return make(
      "tr",
      { class: entry.isGone && "gone" },
      isChangeable() && make("td", { class: "pick" }, !entry.isGone && box(`Select ${entry.text}`, [entry.path])),
      make("td", { class: "name" }, name, target, entry.isGone && make("span", { class: "tag" }, "deleted")),
      make("td", { class: "number" }, entry.kind === "File" && size(entry.size)),
      make("td", { class: "when" }, instant(entry.modified)),
      make("td", { class: "actions" }, restore, download),
    );
  };

  const table = (/** @type {Row[]} */ rows) => {
    const titles = Object.entries({ name: "Name", number: "Size", when: "Modified", actions: "" });
    const present = rows.slice(0, most).flatMap((entry) => (entry.isGone ? [] : [entry.path]));
    const header = make(
      "tr",
      {},
      isChangeable() && make("th", { class: "pick" }, present.length > 0 && box("Select all", present)),
      ...titles.map(([kind, title]) => make("th", { class: kind, scope: "col" }, title)),
    );
    const showMore = () => {
      most *= 4;
      remember({ rows: most });
      draw();
    };
    const left = rows.length - most;
    return [
      make("table", {}, make("thead", {}, header), make("tbody", {}, ...rows.slice(0, most).map(row))),
      left > 0 &&
        remark(make("button", { click: showMore, "data-key": "more" }, `Show more of ${count(left, "other name")}`)),
    ];
  };

  const drawTables = () => {
    const { rows, exists, isDeleted, isCut } = listing;
    const isApart = (/** @type {Row} */ entry) => isDeleted && exists && entry.isGone;
    const [own, apart] = [rows.filter((entry) => !isApart(entry)), rows.filter(isApart)];
    const absent = isDeleted ? "Nothing of it is kept." : "There is no such moment, or this folder was not there then.";
    const paths = [...selected];
    const selection = make(
      "div",
      { class: "selection card row" },
      make("strong", {}, `${paths.length.toLocaleString()} selected`),
      make(
        "div",
        { class: "tools" },
        paths.length === 1 && button("Rename", () => rename(about, path, paths)),
        button("Move", () => move(about, path, paths)),
        button("Delete", () => remove(about, paths)),
      ),
    );
    fill(tables, [
      make(
        "section",
        { class: "card listing" },
        ...(own.length > 0 ? table(own) : [remark(exists ? "This folder is empty." : absent)]),
        isCut && remark("This folder has too many names to list them all. Search finds the rest."),
      ),
      apart.length > 0 && make("section", { class: "card" }, make("h2", {}, "Not in it by then"), ...table(apart)),
      paths.length > 0 && selection,
    ]);
  };

  const picker = make("input", { type: "file", multiple: true, hidden: true });
  picker.addEventListener("change", () => {
    upload(about, path, [...(picker.files ?? [])]);
    picker.value = "";
  });

  const drawHead = () => {
    const { exists, isDeleted, moment } = listing;
    const toggle = () => {
      showsDeleted = !showsDeleted;
      go(false);
    };
    const deleted = make("input", { type: "checkbox", checked: showsDeleted, change: toggle, "data-key": "deleted" });
    const [source, name] = [seenAt(path, moment), shown(lastName(path)) || about.volume];
    const changing = [
      button("New folder", () => makeFolder(about, path), "add"),
      button("Upload", () => picker.click(), "upload"),
      picker,
    ];
    const tools = [
      about.sees_past && !state.at && !isDeleted && make("label", { class: "button" }, deleted, "Show deleted"),
      ...(isChangeable() ? changing : []),
      exists && !moment && about.may_share && button("Share", () => share(about, path), "share"),
      exists && downloadLink({ source, name, isFolder: true, when: when() }),
    ];
    fill(head, [trail(visit, kept()), make("div", { class: "tools" }, ...tools)]);

    const toNow = button("Back to now", () => line.move(""));
    const restore = exists && restoreButton(about, { path, source, isFolder: true }, "Restore this folder");
    const tool = (/** @type {string} */ label, /** @type {string} */ href) =>
      make("a", { class: "button", href }, label);
    if (isBranch()) {
      const review = about.reach === "user" && tool("Review its changes", link("branches", { name: moment }));
      fill(notes, [banner(`This is the branch ${momentName(moment)}.`, review, toNow)]);
    } else if (state.at) {
      const compare = exists && tool("Compare with now", link(path, { at: moment, compare: 1 }));
      fill(notes, [banner(`As it was at ${momentName(moment)}.`, compare, restore, toNow)]);
    } else {
      const held = exists ? ` This is what it held at ${momentName(moment)}.` : "";
      fill(notes, [isDeleted && banner(`This folder has been deleted.${held}`, restore)]);
    }
  };

  const draw = () => {
    drawHead();
    drawTables();
  };
  let [drawn, place] = ["", ""];
  const load = async () => {
    loading.abort();
    loading = new AbortController();
    const stop = AbortSignal.any([signal, loading.signal]);
    try {
      listing = await list(visit, state.at, showsDeleted, stop);
      const present = new Set(listing.rows.flatMap((entry) => (entry.isGone || listing.moment ? [] : [entry.path])));
      for (const own of selected) if (!present.has(own)) selected.delete(own);
      // Drawing it again would take a button from under a click.
      const key = JSON.stringify([listing, kept()]);
      if (key !== drawn) draw();
      [drawn, place] = [key, location.hash];
    } catch (error) {
      if (stop.aborted || (isCutOff(error) && place === location.hash)) return;
      [drawn, place] = ["", ""];
      fill(head, [trail(visit, kept())]);
      fill(notes, []);
      fill(tables, [make("section", { class: "card" }, trouble(error))]);
    }
  };
  const go = (/** @type {boolean} */ isNewPlace) => {
    history[isNewPlace ? "pushState" : "replaceState"](null, "", link(path, kept()));
    load();
  };

  const line = timeline(visit, state, go);
  const hasTimeline = about.sees_past && !isBranch();
  addEventListener("dragover", (event) => event.preventDefault(), { signal });
  const drop = (/** @type {DragEvent} */ event) => {
    event.preventDefault();
    const files = [...(event.dataTransfer?.files ?? [])];
    if (isChangeable() && files.length > 0) upload(about, path, files);
  };
  addEventListener("drop", drop, { signal });
  if (hasTimeline) line.start();
  await load();
  watch(listing.exists && !listing.moment ? path : "", signal, () => Promise.all([load(), line.refresh()]));
  return [head, hasTimeline && line.element, notes, tables];
}
