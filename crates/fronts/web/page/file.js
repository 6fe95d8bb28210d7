// A file: its versions, one of them, or the difference between two.

import { downloadLink, restoreButton, trouble } from "./actions.js";
import { ask, look, Refusal, seenAt, watch } from "./api.js";
import { compareFiles } from "./compare.js";
import { fill, make, menu, remark } from "./dom.js";
import { instant, lastName, momentName, shown, size } from "./format.js";
import { preview } from "./preview.js";
import { link, trail } from "./route.js";

/** @typedef {import("./api.js").Version} Version */

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<Node[]>}
 */
export async function fileView(visit) {
  const { about, route, signal } = visit;
  const { path, options } = route;
  const at = options.get("at") ?? "";
  const [head, list, content] = [make("div", { class: "row" }), make("ol"), make("section", { class: "card content" })];
  let drawn = "";

  const load = async () => {
    /** @type {[import("./api.js").Entry[], Version[] | Refusal]} */
    const [[present], listed] = await Promise.all([
      look("stat", path, signal),
      about.sees_past ? ask("versions", { path }, signal).catch((error) => error) : [],
    ]);
    const versions = Array.isArray(listed) ? listed.filter((version) => version.path) : [];
    const numbered = (/** @type {string} */ name) => versions.find(({ version }) => `${version}` === options.get(name));
    const [asked, against] = [numbered("v"), numbered("against")];
    const chosen = asked ?? (at ? undefined : versions[0]);
    const isPresent = Boolean(present) && !at && chosen === versions[0] && !against;
    const source = isPresent ? path : (chosen?.path ?? seenAt(path, at));
    const [entry] = options.has("v") && !asked ? [] : await look("stat", source, signal);
    // A save elsewhere in the folder must not restart a film.
    const key = JSON.stringify([source, entry, present, versions[0]]);
    if (key === drawn) return;
    drawn = key;

    const item = (/** @type {Version} */ version) => {
      const href = link(path, { v: version.version, against: version !== against && against?.version });
      const isNow = present && version === versions[0];
      const lines = [
        make("strong", {}, `Version ${version.version}`, isNow && make("span", { class: "tag" }, "current")),
        make("span", {}, instant(version.time)),
        make("span", {}, `${size(version.size)} · `, make("bdi", {}, version.user)),
      ];
      return make(
        "li",
        {},
        make("a", { href, "data-key": `v${version.version}`, "aria-current": version === chosen && "true" }, ...lines),
      );
    };
    fill(list, listed instanceof Refusal ? [make("li", {}, remark(listed.message))] : versions.map(item));

    const isCurrent = Boolean(present) && !at && chosen === versions[0];
    const restore = entry && !isCurrent && restoreButton(about, source, path, "Restore this version");
    const download = entry?.kind === "File" && downloadLink(source, shown(lastName(path)), false);
    const name = make(
      "div",
      { class: "tools" },
      trail(visit, { at }),
      !present && make("span", { class: "tag gone" }, "deleted"),
    );
    fill(head, [name, make("div", { class: "tools" }, restore, download)]);

    const title = chosen ? `Version ${chosen.version}` : at ? `As it was at ${momentName(at)}` : "Now";
    /** @type {[string, string][]} */
    const others = versions
      .filter((other) => other !== chosen)
      .map(({ version }) => [`${version}`, `Compare with version ${version}`]);
    const choose = (/** @type {string} */ number) =>
      location.assign(link(path, { at: !chosen && at, v: chosen?.version, against: number }));
    const compare =
      others.length > 0 &&
      menu(
        "Compare",
        [["", against ? "Stop comparing" : "Compare with…"], ...others],
        `${against?.version ?? ""}`,
        choose,
      );
    const bar = make("div", { class: "row bar" }, make("h2", {}, title), compare);
    if (!entry) return fill(content, [remark("That version is not kept.")]);
    if (!against?.path)
      return fill(content, [bar, ...(await preview(source, entry, Number(options.get("line")), signal))]);
    const [other, isOlder] = [`Version ${against.version}`, against.version < (chosen?.version ?? 0)];
    const body = isOlder
      ? compareFiles([against.path, source], [other, title], signal)
      : compareFiles([source, against.path], [title, other], signal);
    fill(content, [bar, ...(await body)]);
  };

  const refresh = () => load().catch((error) => fill(content, [trouble(error)]));
  addEventListener("changed", refresh, { signal });
  watch(path.slice(0, path.lastIndexOf("/")), signal, refresh);
  fill(head, [trail(visit, { at })]);
  await refresh();
  const aside = make("nav", { class: "card versions", "aria-label": "Versions" }, list);
  return [head, about.sees_past ? make("div", { class: "split" }, aside, content) : content];
}
