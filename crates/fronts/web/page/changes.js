// Restoring, undoing and merging. The server first says what it would do, and then does just that or nothing.

import { ask, lastMoment, Refusal, seenAt } from "./api.js";
import { icon, make } from "./dom.js";
import { count, lastName, shown } from "./format.js";
import { act, choose, leftOut, mention, report } from "./notices.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {"deleted" | "modified" | "renamed" | "added" | "conflict"} Status */
/** @typedef {{status?: Status, path?: string, from?: string | null, reason?: string, lines?: string, left_out?: string}} Step */
/** @typedef {Record<Status, number> & {plan: string, root: string, action: string | null, steps: Step[]}} Plan */
/** @typedef {{question: string, parameters: import("./api.js").Parameters, title: Child[], verb: string, asksAlways: boolean, sides?: [string, string], reviewed?: string}} Proposal */

const STALE = { cause: "nothing was done, because it has changed since your review", hint: "look at it again" };
/** @type {[Status, string][]} */
const HEADINGS = [
  ["deleted", "will be deleted"],
  ["modified", "will be changed"],
  ["renamed", "will be renamed"],
  ["added", "will be added"],
];

/**
 * @param {string} question
 * @param {import("./api.js").Parameters} parameters
 * @param {AbortSignal | null} signal
 * @returns {Promise<Plan>}
 */
export async function planOf(question, parameters, signal) {
  const steps = await ask(question, parameters, signal);
  return { ...steps.pop(), steps };
}

/**
 * @param {Plan} plan
 * @returns {number}
 */
function total(plan) {
  return plan.added + plan.modified + plan.deleted + plan.renamed;
}

/**
 * @param {Plan} plan
 * @param {Status} status
 * @param {string} heading
 * @returns {HTMLElement | false}
 */
export function stepsOf(plan, status, heading) {
  const steps = plan.steps.filter((step) => step.status === status);
  const name = (/** @type {string} */ path) => make("bdi", {}, shown((plan.root + path).replace(/^\/+/, "")) || "/");
  const item = (/** @type {Step} */ { path = "", from, reason, lines }) =>
    make(
      "li",
      {},
      ...(from ? [name(from), " → "] : []),
      name(path),
      reason && make("span", { class: "faint" }, ` ${reason}`),
      lines && make("pre", {}, lines),
    );
  const unlisted = plan[status] - steps.length;
  return (
    steps.length > 0 &&
    make(
      "section",
      { class: `steps ${status}` },
      make("h3", {}, `${Math.max(plan[status], steps.length).toLocaleString()} ${heading}`),
      make("ul", {}, ...steps.map(item), unlisted > 0 && make("li", {}, `and ${count(unlisted, "other")}`)),
    )
  );
}

/**
 * `sides` are the choices in a conflict: to keep what is there, and to take the other. `reviewed` is the plan from when
 * the user was shown the content.
 * @param {Proposal} proposal
 * @returns {Promise<Plan | undefined>} What was done. Nothing if the user thought better of it.
 */
async function propose({ question, parameters, title, verb, asksAlways, sides = ["", ""], reviewed }) {
  let plan = await planOf(question, parameters, null);
  const requireReviewed = (/** @type {Plan} */ own) => {
    if (reviewed !== undefined && own.plan !== reviewed) throw new Refusal(STALE, 409);
  };
  requireReviewed(plan);
  /** @type {string | undefined} */
  let prefer;
  if (plan.conflict > 0) {
    const side = await choose(title, [stepsOf(plan, "conflict", "in conflict")], sides);
    if (!side) return undefined;
    prefer = side === sides[0] ? "ours" : "theirs";
    plan = await planOf(question, { ...parameters, prefer }, null);
    if (reviewed !== undefined) requireReviewed(await planOf(question, parameters, null));
  }
  if (total(plan) > 0 && (asksAlways || prefer)) {
    const lists = HEADINGS.map(([status, heading]) => stepsOf(plan, status, heading));
    const kept = plan.deleted + plan.modified > 0 && make("p", { class: "faint" }, "You can undo this afterwards.");
    if (!(await choose(title, [...lists, leftOut(plan.steps), kept], [verb]))) return undefined;
  }
  return planOf(question, { ...parameters, prefer, plan: plan.plan }, null);
}

/**
 * @param {Plan} done
 * @param {Child[]} words
 * @param {Child[]} ifNothing
 * @returns {void}
 */
function tell(done, words, ifNothing) {
  const { root, action } = done;
  if (total(done) === 0) {
    mention(make("p", {}, ...ifNothing), leftOut(done.steps));
    return;
  }
  const button = action !== null && make("button", { click: () => undo(root, action, "this", false) }, "Undo");
  const changes = total(done) > 1 ? `: ${count(total(done), "change")}.` : ".";
  report(make("p", {}, ...words, changes), leftOut(done.steps), button);
  if (button) button.focus();
}

/**
 * @param {string} path Only what it did there is undone.
 * @param {string} action
 * @param {string} name
 * @param {boolean} asksAlways
 * @returns {Promise<void>}
 */
export function undo(path, action, name, asksAlways) {
  return act(async () => {
    const done = await propose({
      question: "do/undo",
      parameters: { path, action: encodeURIComponent(action) },
      title: ["Undo ", make("bdi", {}, name), "?"],
      verb: "Undo",
      asksAlways,
      sides: ["Keep the later changes", "Undo them too"],
    });
    if (done) tell({ ...done, action: asksAlways ? done.action : null }, ["Undone"], ["There is nothing to undo."]);
  });
}

/**
 * @param {string} branch
 * @param {string} reviewed
 * @returns {Promise<boolean>} Whether it was done.
 */
export async function merge(branch, reviewed) {
  const name = () => make("bdi", {}, branch);
  const done = await propose({
    question: "do/merge",
    parameters: { branch: encodeURIComponent(branch) },
    title: ["Merge ", name(), "?"],
    verb: "Merge",
    reviewed,
    asksAlways: true,
    sides: ["Keep what is here", "Take the branch’s"],
  });
  if (done) tell(done, ["Merged ", name()], ["Merging ", name(), " changed nothing."]);
  return Boolean(done);
}

/**
 * @param {import("./api.js").About} about
 * @param {{path: string, source: string | undefined, isFolder: boolean}} what With no source, it is as it last was.
 * @param {string} label
 * @returns {HTMLElement | false}
 */
export function restoreButton(about, { path, source, isFolder }, label = "Restore") {
  const name = () => make("bdi", {}, shown(lastName(path)) || about.volume);
  const restore = async () => {
    const moment = !source && isFolder && (await lastMoment(path, null));
    const last = moment ? seenAt(path, moment) : `${seenAt(path, "all")}@@latest`;
    const parameters = { source: source ?? last, destination: path };
    // A file takes one click, unless a folder has come in its place.
    const asksAlways = isFolder || (await planOf("do/restore", parameters, null)).deleted > 0;
    const title = ["Restore ", name(), "?"];
    const done = await propose({ question: "do/restore", parameters, title, verb: "Restore", asksAlways });
    if (done) tell(done, ["Restored ", name()], [name(), " is like that already."]);
  };
  const attributes = {
    class: "primary",
    "data-key": `restore ${path}`,
    "aria-label": `${label}: ${shown(path) || "/"}`,
    click: () => act(restore),
  };
  return about.writable && make("button", attributes, icon("restore"), make("span", {}, label));
}
