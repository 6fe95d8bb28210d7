// Differences, side by side.

import { ask, seenAt } from "./api.js";
import { banner, make, remark } from "./dom.js";
import { momentName, shown } from "./format.js";
import { leftOut } from "./notices.js";
import { formOf, picture } from "./preview.js";
import { link, trail } from "./route.js";

/** @typedef {{status: string, path: string, from: string | null, remarks: string[], hunks: string | null, is_of_document: boolean, is_cut?: boolean, left_out?: string}} Patch */
/** @typedef {{number: number, text: string}} Line */

/**
 * The two cells of one side. What differs from the other side's line is marked.
 * @param {"del" | "ins" | ""} change
 * @param {Line | undefined} line
 * @param {Line | undefined} other
 * @returns {HTMLElement[]}
 */
function side(change, line, other) {
  if (!line) return [make("th", { class: "void" }), make("td", { class: "void" })];
  const number = make("th", { class: change }, `${line.number}`);
  if (!change || !other) return [number, make("td", { class: change }, line.text)];
  const hasOtherEnd = line.text.endsWith("\r") !== other.text.endsWith("\r");
  const words = (/** @type {string} */ text) =>
    (hasOtherEnd ? text.replace(/\r$/, "␍") : text).match(/[\p{L}\p{M}\p{N}]+|./gsu) ?? [];
  const [own, theirs] = [words(line.text), words(other.text)];
  let [start, end] = [0, 0];
  while (start < own.length && own[start] === theirs[start]) start++;
  while (end < Math.min(own.length, theirs.length) - start && own.at(-1 - end) === theirs.at(-1 - end)) end++;
  const [before, middle, after] = [
    own.slice(0, start),
    own.slice(start, own.length - end),
    own.slice(own.length - end),
  ];
  return [number, make("td", { class: change }, before.join(""), make(change, {}, middle.join("")), after.join(""))];
}

/**
 * @param {string} hunks Of a unified diff.
 * @returns {HTMLElement[]}
 */
function rowsOf(hunks) {
  /** @type {[HTMLElement[], Line[], Line[]]} */
  const [rows, removed, added] = [[], [], []];
  let [oldNumber, newNumber] = [0, 0];
  const pair = () => {
    for (let at = 0; at < Math.max(removed.length, added.length); at++) {
      rows.push(make("tr", {}, ...side("del", removed[at], added[at]), ...side("ins", added[at], removed[at])));
    }
    removed.length = added.length = 0;
  };
  for (const line of hunks.split("\n")) {
    const [text, header] = [line.slice(1), /^@@ -(\d+)\S* \+(\d+)/.exec(line)];
    if (line.startsWith("-")) removed.push({ number: oldNumber++, text });
    else if (line.startsWith("+")) added.push({ number: newNumber++, text });
    else if (!line.startsWith("\\")) pair();
    if (line.startsWith(" ")) {
      const cells = [oldNumber++, newNumber++].flatMap((number) => side("", { number, text }, undefined));
      rows.push(make("tr", {}, ...cells));
    } else if (header) {
      [oldNumber, newNumber] = [Number(header[1]), Number(header[2])];
      if (rows.length > 0) rows.push(make("tr", {}, make("td", { class: "gap", colspan: 4 }, "⋯")));
    }
  }
  pair();
  return rows;
}

/**
 * @param {Patch} patch
 * @param {[string, string]} titles
 * @returns {import("./dom.js").Child[]}
 */
function describe(patch, titles) {
  if (patch.left_out) return [leftOut([patch])];
  if (patch.is_cut)
    return [remark("The rest is too long to show here. ", make("code", {}, "annal diff"), " shows all of it.")];
  const columns = make("colgroup", {}, ...["line", "", "line", ""].map((kind) => make("col", { class: kind })));
  const head = make(
    "thead",
    {},
    make("tr", {}, ...titles.map((title) => make("th", { colspan: 2, scope: "colgroup" }, title))),
  );
  const body = make("tbody");
  for (const row of rowsOf(patch.hunks ?? "")) body.append(row);
  return [
    ...patch.remarks.map((text) => remark(text)),
    patch.hunks === null && !patch.is_of_document && remark("It is not text, or is too large to compare."),
    patch.hunks && patch.is_of_document && remark("This compares its text, without layout or pictures."),
    patch.hunks && make("table", { class: "code sides" }, columns, head, body),
  ];
}

/**
 * @param {[string, string]} sources
 * @param {[string, string]} titles
 * @param {AbortSignal} signal
 * @returns {Promise<import("./dom.js").Child[]>}
 */
export async function compareFiles([old, later], titles, signal) {
  /** @type {Patch[]} */
  const patches = await ask("diff", { old, new: later }, signal);
  return patches.length > 0 ? patches.flatMap((patch) => describe(patch, titles)) : [remark("The two are the same.")];
}

/**
 * @param {string[]} titles
 * @param {import("./dom.js").Child[][]} sides
 * @returns {HTMLElement}
 */
export function sideBySide(titles, sides) {
  const figure = (/** @type {import("./dom.js").Child[]} */ children, /** @type {number} */ index) =>
    make("figure", {}, make("figcaption", {}, titles[index]), ...children);
  return make("div", { class: "pair" }, ...sides.map(figure));
}

/**
 * A card for each entry that differs.
 * @param {Patch[]} patches
 * @param {[string, string]} titles
 * @param {(path: string) => string} linkTo
 * @param {((patch: Patch) => [string, string]) | undefined} sourcesOf With it, pictures are shown.
 * @returns {import("./dom.js").Child[]}
 */
export function patchCards(patches, titles, linkTo, sourcesOf = undefined) {
  const card = (/** @type {Patch} */ patch) => {
    if (patch.is_cut) return make("section", { class: "card" }, ...describe(patch, titles));
    const name = make("a", { href: linkTo(patch.path) }, make("bdi", {}, shown(patch.path.slice(1)) || "."));
    const status = patch.from ? `renamed from ${shown(patch.from.slice(1))}` : patch.status;
    const pictures = patch.hunks === null && formOf(patch.path) === "picture" ? sourcesOf?.(patch) : undefined;
    const absent = ["added", "deleted"].indexOf(patch.status);
    const sides = pictures?.map((source, index) => [index !== absent && picture(source)]);
    return make(
      "section",
      { class: "card patch" },
      make("h2", {}, name, make("span", { class: "tag" }, status)),
      ...(sides ? [sideBySide(titles, sides)] : describe(patch, titles)),
    );
  };
  return [leftOut(patches), ...patches.filter((patch) => !patch.left_out).map(card)];
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<import("./dom.js").Child[]>}
 */
export async function compareView(visit) {
  const { path, options } = visit.route;
  const at = options.get("at") ?? "";
  /** @type {Patch[]} */
  const patches = await ask("diff", { old: seenAt(path, at) }, visit.signal);
  const back = make("a", { class: "button", href: link(path, { at }) }, "Back to the folder");
  return [
    trail(visit, { at }),
    banner(`What has changed since ${momentName(at)}.`, back),
    ...patchCards(
      patches,
      [momentName(at), "Now"],
      (own) => link(path + own),
      (patch) => [seenAt(path + (patch.from ?? patch.path), at), path + patch.path],
    ),
    patches.length === 0 && remark("Nothing has."),
  ];
}
