// Signing in, the top bar, and which view an address means.

import { trouble } from "./actions.js";
import { ask, forgetTokens, keepToken, look, Refusal, seenAt, token } from "./api.js";
import { compareView } from "./compare.js";
import { fill, make, remark } from "./dom.js";
import { fileView } from "./file.js";
import { folderView } from "./folder.js";
import { lastName, shown } from "./format.js";
import { current, link, plainly, remember, trail } from "./route.js";
import { searchView } from "./search.js";
import { volumeView } from "./volume.js";

/** @typedef {import("./route.js").Visit} Visit */

const [top, view] = [document.getElementById("top") ?? make("header"), document.getElementById("view") ?? make("main")];
let leaving = new AbortController();

/** @returns {HTMLElement} */
function brand() {
  return make("a", { class: "brand", href: "#/" }, make("img", { src: "page/icon.svg", alt: "" }), "annal");
}

/**
 * @param {Refusal} refusal
 * @returns {HTMLElement}
 */
function signIn(refusal) {
  const field = make("input", { type: "password", id: "token", required: true, autocomplete: "current-password" });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    keepToken(field.value);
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
  return make(
    "form",
    { class: "card sign-in", submit },
    make("h1", {}, "Sign in"),
    help,
    field,
    token() && trouble(refusal),
    make("button", { class: "restore" }, "Open"),
  );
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
  const tab = (/** @type {string} */ name, /** @type {string} */ place, /** @type {string} */ label) =>
    make("a", { href: link(place), "aria-current": route.view === name && "page" }, label);
  return [
    brand(),
    make("nav", { "aria-label": "Views" }, tab("files", "", "Files"), tab("volume", "volume", "Volume")),
    make("form", { role: "search", submit }, field),
    make("button", { class: "plain", click: signOut, title: `Signed in as ${about.user}` }, "Sign out"),
  ];
}

/**
 * A path may be there at the moment asked for, or now, or only at some other time.
 * @param {Visit} visit
 * @returns {Promise<import("./dom.js").Child[]>}
 */
async function pathView(visit) {
  const { path, options } = visit.route;
  for (const moment of new Set([options.get("at") ?? "", "", "all"])) {
    const [found] = await look("stat", seenAt(path, moment), visit.signal);
    if (found?.is_past && !moment && /(@|%40){2}/.test(path)) {
      location.replace(plainly(path));
      return [];
    }
    if (found?.kind === "Folder")
      return options.has("compare") ? compareView(visit) : folderView(visit, moment === "all");
    if (found) return fileView(visit);
  }
  return [trail(visit, {}), make("section", { class: "card" }, remark("Nothing of that name is here, or is kept."))];
}

/** @returns {Promise<void>} */
async function show() {
  leaving.abort();
  leaving = new AbortController();
  const [{ signal }, route] = [leaving, current()];
  keepToken(route.options.get("token") ?? token());
  if (route.options.has("token")) {
    route.options.delete("token");
    history.replaceState(
      null,
      "",
      link(route.view === "files" ? route.path : route.view, Object.fromEntries(route.options)),
    );
  }
  view.setAttribute("aria-busy", "true");
  try {
    /** @type {import("./api.js").About[]} */
    const [about] = await ask("about", {}, signal);
    if (!about) return;
    const visit = { about, route, signal };
    fill(top, topBar(visit));
    document.title = [shown(lastName(route.path)) || route.options.get("q"), about.volume, "annal"]
      .filter(Boolean)
      .join(" · ");
    const children = await (route.view === "search" ? searchView : route.view === "volume" ? volumeView : pathView)(
      visit,
    );
    signal.throwIfAborted();
    fill(view, children);
    if (document.activeElement === document.body) view.focus({ preventScroll: true });
    scrollTo(0, history.state?.top ?? 0);
    if (!history.state) view.querySelector(".marked")?.scrollIntoView({ block: "center" });
  } catch (error) {
    if (signal.aborted) return;
    const isUnknown = error instanceof Refusal && error.status === 401;
    if (isUnknown) fill(top, [brand()]);
    fill(view, [isUnknown ? signIn(error) : trouble(error)]);
    view.querySelector("input")?.focus();
  }
  view.removeAttribute("aria-busy");
}

addEventListener("hashchange", show);
addEventListener("click", () => remember({ top: scrollY }));
addEventListener("keydown", (event) => {
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    document.getElementById("words")?.focus();
  }
});
show();
