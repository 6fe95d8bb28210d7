// Searching names and contents, through history and despite typos.

import { follow } from "./api.js";
import { fill, make, menu, remark } from "./dom.js";
import { count, instant, shown } from "./format.js";
import { leftOut, trouble } from "./notices.js";
import { link } from "./route.js";

/** @typedef {{path: string, is_gone: boolean, is_cut?: boolean, left_out?: string}} Name */
/** @typedef {{path: string, is_gone: boolean, version: number | null, time: number | null, older: number, lines: {number: number, parts: string[]}[], is_cut?: boolean, left_out?: string}} Text */

const CUT = "There are more. Type more of it, or allow fewer typos.";

/**
 * @param {{path: string, is_gone: boolean}} found
 * @param {string} href
 * @returns {import("./dom.js").Child[]}
 */
function named({ path, is_gone }, href) {
  return [
    make("a", { href }, make("bdi", {}, shown(path.slice(1)))),
    is_gone && make("span", { class: "tag gone" }, "deleted"),
  ];
}

/**
 * Each file is shown by its newest version that matches. Those with the most come first, and so an editor's temporary
 * files last.
 * @param {Text[]} texts
 * @returns {HTMLElement[]}
 */
function byFile(texts) {
  const ranked = texts.toSorted((a, b) => b.older - a.older);
  return ranked.map((newest) => {
    const href = (/** @type {number | undefined} */ line) => link(newest.path, { v: newest.version, line });
    const rows = newest.lines.map(({ number, parts }) => {
      const marked = parts.map((part, index) => (index % 2 === 1 ? make("mark", {}, part) : part));
      return make("tr", {}, make("th", {}, make("a", { href: href(number) }, `${number}`)), make("td", {}, ...marked));
    });
    const older = newest.older > 0 ? `, and ${count(newest.older, "older one")}` : "";
    const when =
      newest.time !== null &&
      make("span", { class: "faint" }, `version ${newest.version} of ${instant(newest.time)}${older}`);
    const title = make(
      "div",
      { class: "row" },
      make("span", {}, ...named(newest, href(newest.lines[0]?.number))),
      when,
    );
    return make("li", {}, title, make("table", { class: "code" }, make("tbody", {}, ...rows)));
  });
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Node[]}
 */
export function searchView({ about, route, signal }) {
  const words = route.options.get("q") ?? "";
  const typos = route.options.get("typos") ?? `${words.length < 5 ? 0 : words.length < 8 ? 1 : 2}`;
  /** @type {[string, string][]} */
  const choices = [0, 1, 2, 3].map((number) => [
    `${number}`,
    number > 0 ? `Up to ${count(number, "typo")}` : "No typos",
  ]);
  const choice = menu("Typos", choices, typos, (number) =>
    location.assign(link("search", { q: words, typos: number })),
  );
  const parameters = { words: encodeURIComponent(words), typos: Number(typos), history: Number(about.sees_past) };

  /**
   * @template {{is_cut?: boolean, left_out?: string}} Line
   * @param {string} title
   * @param {string} question
   * @param {(lines: Line[]) => HTMLElement[]} draw
   * @returns {HTMLElement}
   */
  const section = (title, question, draw) => {
    const [list, end] = [make("ul", { class: "results" }), make("div", {}, remark("Searching…"))];
    /** @type {Line[]} */
    const all = [];
    const add = (/** @type {Line[]} */ lines) => {
      all.push(...lines);
      fill(list, draw(all.filter((line) => !line.is_cut && !line.left_out)));
    };
    follow(question, parameters, signal, add).then(
      () =>
        fill(end, [
          leftOut(all),
          all.length === 0 ? remark("Nothing matches.") : all.some((line) => line.is_cut) && remark(CUT),
        ]),
      (error) => fill(end, [trouble(error)]),
    );
    return make("section", { class: "card" }, make("h2", {}, title), list, end);
  };

  if (!words) return [make("h1", {}, "Search"), remark("Type a name, or some words from a file.")];
  return [
    make("div", { class: "row" }, make("h1", {}, "Results for “", make("bdi", {}, words), "”"), choice),
    section("Names", "find", (/** @type {Name[]} */ names) =>
      names.map((name) => make("li", {}, ...named(name, link(name.path)))),
    ),
    section(about.sees_past ? "Contents, in every version" : "Contents", "grep", byFile),
  ];
}
