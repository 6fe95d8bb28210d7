// Telling how something went, and asking before it is done.

import { isCutOff, Refusal } from "./api.js";
import { fill, make } from "./dom.js";
import { count } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * @param {unknown} error
 * @returns {HTMLElement}
 */
export function trouble(error) {
  const cause = make("strong", {}, error instanceof Error ? error.message : String(error));
  return make("p", { class: "trouble", role: "alert" }, cause, " ", error instanceof Refusal && error.hint);
}

/**
 * For a refresh that has failed. If the server is gone, what is on show stays, under the banner that says so.
 * @param {HTMLElement} element
 * @param {unknown} error
 * @returns {void}
 */
export function showTrouble(element, error) {
  if (!isCutOff(error) || element.childElementCount === 0) fill(element, [trouble(error)]);
}

/**
 * Says what an answer does not cover.
 * @param {{left_out?: string | null}[]} lines
 * @returns {HTMLElement | false}
 */
export function leftOut(lines) {
  const [first, ...others] = lines.filter((line) => line.left_out);
  const more = others.length > 0 ? `, and ${count(others.length, "other")}` : "";
  return (
    first !== undefined &&
    make("p", { class: "trouble" }, make("strong", {}, "Some was left out. "), `${first.left_out}${more}.`)
  );
}

/** @returns {void} */
export function keepFocus() {
  if (document.activeElement === document.body) document.getElementById("view")?.focus({ preventScroll: true });
}

/**
 * A notice stays until it is closed or another takes its place.
 * @param {string} replaced Selects those.
 * @param {string} kind
 * @param {Child[]} children
 * @returns {void}
 */
function post(replaced, kind, children) {
  const notice = make("div", { class: `notice ${kind}` }, ...children);
  const close = () => {
    notice.remove();
    keepFocus();
  };
  const button = make("button", { class: "plain", "aria-label": "Close", click: close }, "✕");
  notice.append(button);
  const old = [...document.querySelectorAll(replaced)];
  const hadFocus = old.some((other) => other.contains(document.activeElement));
  for (const other of old) other.remove();
  document.getElementById("notices")?.append(notice);
  if (hadFocus) button.focus();
}

/**
 * Tells of a change, in place of all notices.
 * @param {Child[]} children
 * @returns {void}
 */
export function report(...children) {
  post(".notice", "done", children);
}

/**
 * Tells why nothing has changed. The last change's Undo stays.
 * @param {Child[]} children
 * @returns {void}
 */
export function mention(...children) {
  post(".notice.aside", "aside", children);
}

let isActing = false;

/**
 * Makes a change, unless one is under way.
 * @param {() => Promise<unknown>} work
 * @returns {Promise<void>}
 */
export async function act(work) {
  if (isActing) return;
  isActing = true;
  document.body.classList.add("acting");
  await work().catch((error) => mention(trouble(error)));
  isActing = false;
  document.body.classList.remove("acting");
  dispatchEvent(new Event("changed"));
}

/**
 * Shows a dialog. Enter in a field makes the first choice.
 * @param {Child[]} title
 * @param {Child[]} body
 * @param {string[]} choices
 * @returns {Promise<string | undefined>} The one that was made.
 */
export function choose(title, body, choices) {
  const buttons = choices.map((value) => make("button", { class: choices.length === 1 && "primary", value }, value));
  const cancel = make(
    "button",
    { type: "button", click: () => dialog.close("") },
    choices.length > 0 ? "Cancel" : "Close",
  );
  /** @type {HTMLDialogElement} */
  const dialog = make(
    "dialog",
    { class: "card", "aria-labelledby": "question" },
    make(
      "form",
      { method: "dialog" },
      make("h2", { id: "question" }, ...title),
      make("div", { class: "stack" }, ...body),
      make("div", { class: "tools" }, ...buttons, cancel),
    ),
  );
  const closed = new AbortController();
  addEventListener("hashchange", () => dialog.close(""), { signal: closed.signal });
  document.body.append(dialog);
  dialog.showModal();
  // A key that is still held down must not agree to anything.
  (dialog.querySelector("input") ?? cancel).focus();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      closed.abort();
      dialog.remove();
      keepFocus();
      resolve(dialog.returnValue || undefined);
    });
  });
}
