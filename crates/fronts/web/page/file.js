// A file: its versions, one of them, or the difference between two.

import { ask, isCutOff, look, Refusal, seenAt, watch } from "./api.js";
import { restoreButton } from "./changes.js";
import { compareFiles, sideBySide } from "./compare.js";
import { fill, make, menu, remark } from "./dom.js";
import { instant, lastName, momentName, shown, size } from "./format.js";
import { showTrouble, trouble } from "./notices.js";
import { formOf, preview } from "./preview.js";
import { link, trail } from "./route.js";
import { downloadLink } from "./transfers.js";

/** @typedef {import("./api.js").Version} Version */
/** @typedef {import("./route.js").Visit} Visit */
/** @typedef {import("./preview.js").Shown & {title: string}} Side */

/**
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<Version[] | Refusal>} Newest first.
 */
function versionsOf(path, signal) {
  return ask("versions", { path }, signal).then(
    (versions) => versions.filter((version) => version.path),
    (error) => (error instanceof Refusal && !isCutOff(error) ? error : Promise.reject(error)),
  );
}

/**
 * @param {Version | undefined} version
 * @returns {string} The moment at its end.
 */
function momentOf(version) {
  return version ? new Date(version.time + 1).toISOString() : "";
}

/**
 * @param {Visit} visit
 * @param {Side} own
 * @param {Version | undefined} chosen
 * @param {Version} against
 * @param {boolean} wantsText
 * @returns {Promise<import("./dom.js").Child[]>}
 */
async function comparison({ branch, signal }, own, chosen, against, wantsText) {
  const source = against.path ?? "";
  const [entry] = await look("stat", source, signal);
  if (!entry) return [remark("That version is not kept.")];
  const other = { path: own.path, source, at: momentOf(against), entry, title: `Version ${against.version}` };
  const until = chosen ? [chosen] : await versionsOf(own.source, signal);
  const isOlder = branch || (Array.isArray(until) && against.version <= (until[0]?.version ?? 0));
  const [old, later] = isOlder ? [other, own] : [own, other];
  if (wantsText) return compareFiles([old.source, later.source], [old.title, later.title], signal);
  const window = { marked: 0, from: 1, linkFrom: () => location.hash };
  const sides = await Promise.all([old, later].map((side) => preview(side, false, window, signal)));
  return [sideBySide([old.title, later.title], sides)];
}

/**
 * @param {Visit} visit
 * @returns {Promise<Node[]>}
 */
export async function fileView(visit) {
  const { about, route, signal, branch } = visit;
  const { path, options } = route;
  const at = options.get("at") ?? "";
  const changed = (/** @type {import("./route.js").Options} */ some) =>
    link(path, { ...Object.fromEntries(options), line: false, from: false, ...some });
  const [head, list, content] = [make("div", { class: "row" }), make("ol"), make("section", { class: "card content" })];
  let [drawn, showsVersions] = ["", about.sees_past];

  const load = async () => {
    const [[present], listed] = await Promise.all([
      look("stat", path, signal),
      showsVersions ? versionsOf(path, signal) : undefined,
    ]);
    const versions = Array.isArray(listed) ? listed : [];
    const numbered = (/** @type {string} */ name) => versions.find(({ version }) => `${version}` === options.get(name));
    const [asked, against] = [numbered("v"), numbered("against")];
    const chosen = asked ?? (at ? undefined : versions[0]);
    const isCurrent = Boolean(present) && !at && chosen === versions[0];
    const source = isCurrent && !against ? path : (chosen?.path ?? seenAt(path, at));
    const [entry] = options.has("v") && !asked ? [] : await look("stat", source, signal);
    // A save elsewhere in the folder must not restart a film.
    const key = JSON.stringify([source, entry, present, versions[0]]);
    if (key === drawn) return;
    drawn = key;

    const item = (/** @type {Version} */ version) => {
      const href = changed({ at: false, v: version.version, against: version !== against && against?.version });
      const isNow = present && version === versions[0];
      const lines = [
        make("strong", {}, `Version ${version.version}`, isNow && make("span", { class: "tag" }, "current")),
        make("span", {}, instant(version.time)),
        make("span", {}, `${size(version.size)} · `, make("bdi", {}, version.user)),
        version.program && make("span", {}, make("bdi", {}, version.program)),
      ];
      return make(
        "li",
        {},
        make("a", { href, "data-key": `v${version.version}`, "aria-current": version === chosen && "true" }, ...lines),
      );
    };
    if (listed) fill(list, listed instanceof Refusal ? [make("li", {}, remark(listed.message))] : versions.map(item));
    // Each refusal is in the audit.
    showsVersions &&= !(listed instanceof Refusal && present);

    const isOld = entry && !isCurrent && !branch;
    const restore = isOld && restoreButton(about, { path, source, isFolder: false }, "Restore this version");
    const when = isOld ? (chosen?.time ?? entry.modified) : branch;
    const download =
      entry?.kind === "File" && downloadLink({ source, name: shown(lastName(path)), isFolder: false, when });
    const gone = !present && !branch && make("span", { class: "tag gone" }, "deleted");
    fill(head, [
      make("div", { class: "tools" }, trail(visit, { at }), gone),
      make("div", { class: "tools" }, restore, download),
    ]);
    if (!entry) return fill(content, [remark("That version is not kept.")]);

    const moment = branch ? `On the branch ${momentName(at)}` : at ? `As it was at ${momentName(at)}` : "Now";
    const title = chosen ? `Version ${chosen.version}` : moment;
    /** @type {[string, string][]} */
    const others = versions
      .filter((other) => other !== chosen)
      .map(({ version }) => [`${version}`, `Compare with version ${version}`]);
    const compare =
      others.length > 0 &&
      menu(
        "Compare",
        [["", against ? "Stop comparing" : "Compare with…"], ...others],
        `${against?.version ?? ""}`,
        (number) => location.assign(changed({ v: chosen?.version, against: number, form: false })),
      );
    const form = formOf(path);
    const suitsText = options.has("line") || options.has("from") || (against !== undefined && form !== "picture");
    const wantsText = !form || (options.has("form") ? options.get("form") === "text" : suitsText);
    const toggle =
      form &&
      (form !== "picture" || /\.svg$/i.test(path)) &&
      make(
        "a",
        { class: "button", href: changed({ form: wantsText ? "own" : "text" }), "data-key": "form" },
        wantsText ? (against ? "Side by side" : "Rendered") : "Text",
      );
    const bar = make(
      "div",
      { class: "row bar" },
      make("h2", {}, title),
      make("div", { class: "tools" }, toggle, compare),
    );
    const file = { path, source, at: isCurrent ? "" : momentOf(chosen) || at, entry, title };
    const window = {
      marked: Number(options.get("line")),
      from: Math.max(1, Math.floor(Number(options.get("from"))) || 1),
      linkFrom: (/** @type {number} */ from) => changed({ from }),
    };
    const body = against
      ? comparison(visit, file, chosen, against, wantsText)
      : preview(file, wantsText, window, signal);
    fill(content, [
      bar,
      ...(await body.catch((error) => (isCutOff(error) ? Promise.reject(error) : [trouble(error)]))),
    ]);
  };

  const refresh = () =>
    load().catch((error) => {
      drawn = "";
      showTrouble(content, error);
    });
  fill(head, [trail(visit, { at })]);
  await refresh();
  watch(path.slice(0, path.lastIndexOf("/")), signal, refresh);
  const aside = make("nav", { class: "card versions", "aria-label": "Versions", "data-scroll": path }, list);
  return [head, about.sees_past ? make("div", { class: "split" }, aside, content) : content];
}
