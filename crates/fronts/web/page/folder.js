// A folder, now or at a moment.

import { downloadLink, restoreButton, trouble, upload } from "./actions.js";
import { look, seenAt, watch } from "./api.js";
import { fill, icon, make, remark } from "./dom.js";
import { count, instant, lastName, momentName, shown, size } from "./format.js";
import { link, remember, trail } from "./route.js";
import { timeline } from "./timeline.js";

/** @typedef {import("./api.js").Entry & {text: string, isGone: boolean}} Row */

const ROWS_AT_ONCE = 500;
const ORDER = new Intl.Collator(undefined, { numeric: true });

/**
 * @param {import("./route.js").Visit} visit
 * @param {boolean} isGone
 * @returns {Promise<Node[]>}
 */
export async function folderView(visit, isGone) {
  const { about, route, signal } = visit;
  const { path, options } = route;
  const state = { at: options.get("at") ?? "", span: options.get("span") ?? "" };
  let [showsDeleted, loading] = [options.has("deleted") || isGone, new AbortController()];
  let most = Number(history.state?.rows ?? ROWS_AT_ONCE);
  const [head, banner, listing] = [make("div", { class: "row" }), make("div"), make("section", { class: "card" })];
  const kept = () => ({ ...state, deleted: showsDeleted && "1" });

  const row = (/** @type {Row} */ entry) => {
    const [own, isFolder] = [`${path}/${entry.name}`, entry.kind === "Folder"];
    const source = entry.isGone ? `${seenAt(own, "all")}@@latest` : seenAt(own, state.at);
    const href = link(own, isFolder ? kept() : { at: state.at });
    const name = make("a", { href, "data-key": own }, icon(entry.kind), make("bdi", {}, entry.text));
    const target = entry.target && make("bdi", { class: "faint" }, ` → ${shown(entry.target)}`);
    const restore = (entry.isGone || state.at) && restoreButton(about, source, own);
    const download = (isFolder || entry.kind === "File") && downloadLink(source, entry.text, isFolder);
    return make(
      "tr",
      { class: entry.isGone && "gone" },
      make("td", { class: "name" }, name, target, entry.isGone && make("span", { class: "tag" }, "deleted")),
      make("td", { class: "number" }, entry.kind === "File" && size(entry.size)),
      make("td", { class: "when" }, instant(entry.modified)),
      make("td", { class: "actions" }, restore, download),
    );
  };

  const draw = (/** @type {Row[]} */ rows, /** @type {string} */ ifEmpty, /** @type {boolean} */ isCut) => {
    const titles = Object.entries({ name: "Name", number: "Size", when: "Modified", actions: "" });
    const header = make("tr", {}, ...titles.map(([kind, title]) => make("th", { class: kind, scope: "col" }, title)));
    const showMore = () => {
      most *= 4;
      remember({ rows: most });
      draw(rows, ifEmpty, isCut);
    };
    const left = rows.length - most;
    fill(listing, [
      rows.length > 0
        ? make("table", {}, make("thead", {}, header), make("tbody", {}, ...rows.slice(0, most).map(row)))
        : remark(ifEmpty),
      left > 0 &&
        remark(make("button", { click: showMore, "data-key": "more" }, `Show more of ${count(left, "other name")}`)),
      isCut && remark("This folder has too many names to list them all. Search finds the rest."),
    ]);
  };

  const drawHead = (/** @type {boolean} */ exists) => {
    const picker = make("input", { type: "file", multiple: true, hidden: true });
    picker.addEventListener("change", () => upload(about, path, [...(picker.files ?? [])]));
    const toggle = () => {
      showsDeleted = !showsDeleted;
      move();
    };
    const box = make("input", { type: "checkbox", checked: showsDeleted, change: toggle, "data-key": "deleted" });
    const uploads = make("button", { click: () => picker.click(), "data-key": "upload" }, icon("upload"), "Upload");
    const tools = [
      about.sees_past && !state.at && make("label", { class: "button" }, box, "Show deleted"),
      exists && downloadLink(seenAt(path, state.at), shown(lastName(path)) || about.volume, true),
      exists && about.writable && !state.at && make("span", {}, uploads, picker),
    ];
    fill(head, [trail(visit, kept()), make("div", { class: "tools" }, ...tools)]);
    const back = () => {
      state.at = "";
      line.place();
      move();
    };
    const choices = state.at
      ? [
          exists && make("a", { class: "button", href: link(path, { at: state.at, compare: 1 }) }, "Compare with now"),
          exists && restoreButton(about, seenAt(path, state.at), path, "Restore this folder"),
          make("button", { click: back, "data-key": "now" }, "Back to now"),
        ]
      : [restoreButton(about, `${seenAt(path, "all")}@@latest`, path, "Restore this folder")];
    const text = state.at ? `As it was at ${momentName(state.at)}.` : "This folder has been deleted.";
    const bar = make(
      "div",
      { class: "banner row" },
      make("span", {}, text),
      make("div", { class: "tools" }, ...choices),
    );
    fill(banner, [(state.at || !exists) && bar]);
  };

  const load = async () => {
    loading.abort();
    loading = new AbortController();
    const stop = AbortSignal.any([signal, loading.signal]);
    try {
      const [[own, ...entries], [all, ...ever]] = await Promise.all([
        look("list", seenAt(path, state.at), stop),
        showsDeleted && !state.at ? look("list", seenAt(path, "all"), stop) : [],
      ]);
      const names = new Set(entries.map((entry) => entry.name));
      const gone = own?.has_more ? [] : ever.filter((entry) => !names.has(entry.name));
      const rows = [...entries, ...gone].map((entry) => ({
        ...entry,
        text: shown(entry.name),
        isGone: !names.has(entry.name),
      }));
      rows.sort((a, b) => Number(b.kind === "Folder") - Number(a.kind === "Folder") || ORDER.compare(a.text, b.text));
      drawHead(Boolean(own));
      const ifEmpty = own ? "This folder is empty." : "There is no such moment, or this folder was not there then.";
      draw(rows, ifEmpty, Boolean(own?.has_more || all?.has_more));
    } catch (error) {
      if (stop.aborted) return;
      drawHead(false);
      fill(banner, []);
      fill(listing, [trouble(error)]);
    }
  };
  const move = () => {
    history.replaceState(null, "", link(path, kept()));
    load();
  };

  const line = timeline(visit, state, move);
  // While a moment is shown, new bars would move the scale under the pointer.
  const refresh = async () => {
    await Promise.all([load(), about.sees_past && !state.at && line.redraw()]);
  };
  addEventListener("changed", refresh, { signal });
  addEventListener("dragover", (event) => event.preventDefault(), { signal });
  const drop = (/** @type {DragEvent} */ event) => {
    event.preventDefault();
    const files = [...(event.dataTransfer?.files ?? [])];
    if (about.writable && !state.at && files.length > 0) upload(about, path, files);
  };
  addEventListener("drop", drop, { signal });
  if (!isGone) watch(path, signal, refresh);
  if (about.sees_past) line.redraw();
  await load();
  return about.sees_past ? [head, line.element, banner, listing] : [head, listing];
}
