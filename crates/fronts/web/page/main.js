// Signing in, the top bar, and which view an address means.

import { activityView } from "./activity.js";
import { ask, connection, look, Refusal, seenAt } from "./api.js";
import { branchesView } from "./branches.js";
import { compareView } from "./compare.js";
import { fill, make, remark } from "./dom.js";
import { fileView } from "./file.js";
import { folderView } from "./folder.js";
import { lastName, millisOf, shown } from "./format.js";
import { keepFocus, trouble } from "./notices.js";
import { current, link, plainly, remember, trail } from "./route.js";
import { searchView } from "./search.js";
import { forgetTokens, keepToken, token } from "./tokens.js";
import { volumeView } from "./volume.js";

/** @typedef {import("./route.js").Visit} Visit */

const [top, view] = [document.getElementById("top") ?? make("header"), document.getElementById("view") ?? make("main")];
let leaving = new AbortController();

/** @returns {HTMLElement} */
function brand() {
  return make("a", { class: "brand", href: "#/" }, make("img", { src: "page/icon.svg", alt: "" }), "annal");
}

/** @returns {void} */
function signIn() {
  const field = make("input", { type: "password", id: "token", required: true, autocomplete: "current-password" });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    keepToken(field.value);
    connection.refusal = undefined;
    show();
  };
  const help = make(
    "label",
    { for: "token" },
    "Paste a token from ",
    make("code", {}, "annal share"),
    ", or open the address that ",
    make("code", {}, "annal web"),
    " printed.",
  );
  const form = make(
    "form",
    { class: "card sign-in", submit },
    make("h1", {}, "Sign in"),
    help,
    field,
    token() && connection.refusal && trouble(connection.refusal),
    make("button", { class: "primary" }, "Open"),
  );
  leaving.abort();
  document.querySelector("dialog")?.close("");
  fill(top, [brand()]);
  fill(view, [form]);
  view.removeAttribute("aria-busy");
  field.focus();
}

/**
 * @param {Visit} visit
 * @returns {Node[]}
 */
function topBar({ about, route }) {
  const placeholder = about.sees_past ? "Search every version" : "Search";
  const field = make("input", {
    type: "search",
    id: "words",
    placeholder,
    "aria-label": placeholder,
    "aria-keyshortcuts": "/",
    value: route.options.get("q") ?? "",
    "data-key": "words",
  });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    location.assign(link("search", { q: field.value.trim() }));
  };
  const signOut = () => {
    forgetTokens();
    show();
  };
  const shownView = route.options.has("activity") ? "Activity" : route.view;
  const tab = (/** @type {string} */ label, /** @type {string} */ href) => {
    const isCurrent = shownView.toLowerCase() === label.toLowerCase();
    return make("a", { href, "aria-current": isCurrent && "page", "data-key": label }, label);
  };
  const tabs = [
    tab("Files", link("")),
    about.sees_past && tab("Activity", link(route.path, { activity: 1 })),
    about.reach !== "folder" && tab("Branches", link("branches")),
    tab("Volume", link("volume")),
  ];
  return [
    brand(),
    make("nav", { "aria-label": "Views" }, ...tabs),
    make("form", { role: "search", submit }, field),
    make("button", { class: "plain", click: signOut, title: `Signed in as ${about.user}` }, "Sign out"),
  ];
}

/**
 * Whether the last `@@` in a path is part of a name that something has or had, and so marks no moment.
 * @param {Visit} visit
 * @returns {Promise<boolean>}
 */
async function hasOwnMarker({ route, signal }) {
  const [, above = "", name = ""] = /^(.*)\/([^/]*(?:@|%40){2}[^/]*)/.exec(route.path) ?? [];
  const entries = await look("list", seenAt(above, "all"), signal);
  return entries.some((entry) => shown(entry.name) === shown(name));
}

/**
 * A path may be there at the moment asked for, or now, or only at some other time.
 * @param {Visit} visit
 * @returns {Promise<import("./dom.js").Child[]>}
 */
async function pathView(visit) {
  const { about, route, signal } = visit;
  const { path, options } = route;
  for (const moment of new Set([options.get("at") ?? "", "", about.sees_past ? "all" : ""])) {
    const [found] = await look("stat", seenAt(path, moment), signal);
    if (!found) continue;
    if (found.is_past && !moment && /(@|%40){2}/.test(path)) {
      if (await hasOwnMarker(visit)) continue;
      location.replace(plainly(path));
      return [];
    }
    if (options.has("activity")) return activityView(visit);
    if (found.kind !== "Folder") return fileView(visit);
    return options.has("compare") && !visit.branch ? compareView(visit) : folderView(visit);
  }
  return [trail(visit, {}), make("section", { class: "card" }, remark("Nothing of that name is here, or is kept."))];
}

/**
 * @param {import("./api.js").About} about
 * @param {string} moment
 * @param {AbortSignal} signal
 * @returns {Promise<boolean>}
 */
async function isBranch(about, moment, signal) {
  if (!moment || millisOf(moment) || about.reach === "folder") return false;
  /** @type {{name: string}[]} */
  const branches = await ask("branches", {}, signal);
  return branches.some(({ name }) => name === moment);
}

/** @type {Map<string, (visit: Visit) => import("./dom.js").Child[] | Promise<import("./dom.js").Child[]>>} */
const VIEWS = new Map(Object.entries({ search: searchView, branches: branchesView, volume: volumeView }));
/** Whether the view is to be drawn anew when the server is back. */
let hasFailed = false;

/** @returns {Promise<void>} */
async function show() {
  leaving.abort();
  leaving = new AbortController();
  const [{ signal }, route] = [leaving, current()];
  keepToken(route.options.get("token") ?? token());
  if (route.options.has("token")) {
    connection.refusal = undefined;
    route.options.delete("token");
    history.replaceState(
      null,
      "",
      link(route.view === "files" ? route.path : route.view, Object.fromEntries(route.options)),
    );
  }
  if (!token() || connection.refusal) return signIn();
  view.setAttribute("aria-busy", "true");
  try {
    /** @type {import("./api.js").About[]} */
    const [about] = await ask("about", {}, signal);
    if (!about) return;
    const at = route.options.get("at") ?? "";
    const visit = { about, route, signal, branch: (await isBranch(about, at, signal)) ? at : "" };
    fill(top, topBar(visit));
    document.title = [shown(lastName(route.path)) || route.options.get("q"), about.volume, "annal"]
      .filter(Boolean)
      .join(" · ");
    const children = await (VIEWS.get(route.view) ?? pathView)(visit);
    signal.throwIfAborted();
    fill(view, children);
    keepFocus();
    view.querySelector(".versions [aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    scrollTo(0, history.state?.top ?? 0);
    if (!history.state) view.querySelector(".marked")?.scrollIntoView({ block: "center" });
    hasFailed = false;
  } catch (error) {
    if (signal.aborted) return;
    hasFailed = error instanceof Refusal && error.status === 0;
    fill(view, [trouble(error)]);
  }
  view.removeAttribute("aria-busy");
}

addEventListener("hashchange", show);
addEventListener("connection", () => {
  document.getElementById("lost")?.toggleAttribute("hidden", !connection.isLost);
  if (connection.refusal) signIn();
  else if (connection.isLost) return;
  else if (hasFailed || current().view === "search") show();
  else dispatchEvent(new Event("changed"));
});
addEventListener("click", () => remember({ top: scrollY }));
// The second half of a double click would act again, or agree to what the first has only just put under the pointer.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !(event.target instanceof Element)) return;
    if (!event.target.closest("button:not(.repeats), .download")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault();
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    document.getElementById("words")?.focus();
  }
});
show();
