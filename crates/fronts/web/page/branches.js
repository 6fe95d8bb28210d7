// Branches and jobs: what one has changed, and merging or discarding it.

import { ask, every, Refusal } from "./api.js";
import { merge, planOf, stepsOf } from "./changes.js";
import { patchCards } from "./compare.js";
import { banner, fill, make, remark, table } from "./dom.js";
import { count, instant } from "./format.js";
import { act, choose, report, showTrouble, trouble } from "./notices.js";
import { link } from "./route.js";

/** @typedef {{name: string, from: string | null, time: number, expires: number | null, is_in_use: boolean, unmerged: number | null}} Branch */

const REFRESH_MILLIS = 5000;

/**
 * @param {string} name
 * @returns {Promise<boolean>} Whether it was done.
 */
async function discard(name) {
  const title = ["Discard ", make("bdi", {}, name), "?"];
  const note = make("p", {}, "It goes to the trash, which is on the Volume page.");
  if (!(await choose(title, [note], ["Discard"]))) return false;
  await ask("do/discard", { branch: encodeURIComponent(name) }, null);
  report(make("p", {}, "Discarded ", make("bdi", {}, name), "."));
  return true;
}

/**
 * Only the branch's own work is shown, and none that was done elsewhere since it was made.
 * @param {import("./route.js").Visit} visit
 * @param {string} name
 * @returns {Promise<import("./dom.js").Child[]>}
 */
async function review({ about, signal }, name) {
  const branch = encodeURIComponent(name);
  const plan = about.writable && (await planOf("do/merge", { branch }, signal).catch(trouble));
  /** @type {(import("./compare.js").Patch & {commit?: string, subject?: string})[]} */
  const lines = await ask("review", { branch }, signal);
  const conflicts = plan instanceof HTMLElement ? plan : plan && stepsOf(plan, "conflict", "in conflict");
  const [commits, patches] = [lines.filter((line) => line.commit), lines.filter((line) => !line.commit)];
  const button = (/** @type {string} */ label, /** @type {(name: string) => Promise<boolean>} */ work) => {
    const showAgain = (/** @type {unknown} */ error) => {
      if (error instanceof Refusal && error.status === 409) dispatchEvent(new Event("hashchange"));
      throw error;
    };
    const click = () => act(async () => (await work(name).catch(showAgain)) && location.assign(link("branches")));
    return about.writable && make("button", { class: label === "Merge" && "primary", click }, label);
  };
  const files = make("a", { class: "button", href: link("", { at: name }) }, "Browse its files");
  const commitRows = commits.map(({ subject, commit }) => [
    make("bdi", {}, subject),
    make("code", {}, commit?.slice(0, 8)),
  ]);
  return [
    make("h1", {}, make("bdi", {}, name)),
    banner(
      "What this branch has changed.",
      files,
      button("Discard", discard),
      plan && "plan" in plan && button("Merge", () => merge(name, plan.plan)),
    ),
    conflicts && make("section", { class: "card padded" }, conflicts),
    commits.length > 0 && table("Commits", ["Subject", "Commit"], commitRows, ""),
    ...patchCards(patches, ["Before", name], (path) => link(path, { at: name })),
    lines.length === 0 && make("section", { class: "card" }, remark("It has nothing to merge.")),
  ];
}

/**
 * @param {import("./route.js").Visit} visit
 * @returns {Promise<import("./dom.js").Child[]>}
 */
export async function branchesView(visit) {
  const { about, route, signal } = visit;
  const [chosen, isUser, body] = [route.options.get("name"), about.reach === "user", make("div")];
  if (about.reach === "folder") return [remark("Branches take a token for the whole volume and its past.")];
  if (chosen && isUser) return review(visit, chosen);

  const row = (/** @type {Branch} */ { name, from, time, expires, is_in_use, unmerged }) => {
    const href = isUser && from ? link("branches", { name }) : link("", { at: name });
    const tags = [expires !== null && "job", is_in_use && "in use"];
    return [
      make(
        "span",
        {},
        make("a", { href, "data-key": name }, make("bdi", {}, name)),
        ...tags.map((tag) => tag && make("span", { class: "tag" }, tag)),
      ),
      unmerged !== null && count(unmerged, "change"),
      from,
      instant(time),
      expires !== null && instant(expires),
    ];
  };
  let drawn = "";
  const load = async () => {
    /** @type {Branch[]} */
    const branches = await ask("branches", { count: isUser && 1 }, signal);
    const key = JSON.stringify(branches);
    if (key !== drawn) fill(body, [table("", ["Name", "To merge", "From", "Made", "Expires"], branches.map(row), "")]);
    drawn = key;
  };
  const refresh = () =>
    load().catch((error) => {
      drawn = "";
      showTrouble(body, error);
    });
  await refresh();
  addEventListener("changed", refresh, { signal });
  every(REFRESH_MILLIS, signal, refresh);
  const note = !isUser && remark("Reviewing and merging take your own page, from ", make("code", {}, "annal web"), ".");
  return [make("h1", {}, "Branches and jobs"), body, note];
}
