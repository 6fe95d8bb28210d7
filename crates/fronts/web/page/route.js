// The address of each view: `#/PATH?…` for a file or folder, `#search?…`, `#branches?…` and `#volume`.

import { make } from "./dom.js";
import { shown } from "./format.js";

/** @typedef {{view: string, path: string, options: URLSearchParams}} Route */
/** @typedef {Record<string, string | number | false | null | undefined>} Options Those that are empty are left out. */
/**
 * `branch` is the moment in the address, if that is a branch and so not a part of the past.
 * @typedef {{about: import("./api.js").About, route: Route, branch: string, signal: AbortSignal}} Visit
 */

/** @returns {Route} */
export function current() {
  const [place = "", ...query] = location.hash.slice(1).split("?");
  const path = place.replace(/\/+$/, "").replace(/[&=#+]/g, encodeURIComponent);
  const isPath = path === "" || path.startsWith("/");
  return { view: isPath ? "files" : path, path: isPath ? path : "", options: new URLSearchParams(query.join("?")) };
}

/**
 * @param {string} place A path, or the name of a view.
 * @param {Options} options
 * @returns {string}
 */
export function link(place, options = {}) {
  const query = new URLSearchParams(
    Object.entries(options).flatMap(([name, value]) => (value ? [[name, `${value}`]] : [])),
  );
  return `#${place || "/"}${query.size > 0 ? `?${query}` : ""}`;
}

/**
 * @param {Visit} visit
 * @param {Options} options For the folders above.
 * @returns {HTMLElement}
 */
export function trail({ about, route }, options) {
  const names = route.path.split("/");
  const step = (/** @type {string} */ name, /** @type {number} */ depth) => {
    const text = make("bdi", {}, depth === 0 ? about.volume : shown(name));
    const href = link(names.slice(0, depth + 1).join("/"), options);
    return make("li", {}, depth === names.length - 1 ? make("h1", {}, text) : make("a", { href }, text));
  };
  return make("nav", { class: "trail", "aria-label": "Path" }, make("ol", {}, ...names.map(step)));
}

/**
 * The address for a path whose last `name@@moment` is spelt as in a mount.
 * @param {string} path
 * @returns {string}
 */
export function plainly(path) {
  const [, above = "", spelt = "", below = ""] = /^(.*)(?:@|%40){2}([^/]*)(.*)$/.exec(path) ?? [];
  const [place, moment] = [above.replace(/\/\.$/, "") + below, shown(spelt)];
  if (/^v\d+$/.test(moment)) return link(place, { v: !below && moment.slice(1) });
  // These mean nothing for a whole tree, and the view of a file has all its versions.
  const isRelative = /(^|,)(prev|next|latest|stat|all)(,|$)/.test(moment);
  return link(place, { at: !isRelative && moment, deleted: moment === "all" && 1 });
}

/**
 * For when the browser comes back to this address.
 * @param {{top?: number, rows?: number}} facts
 * @returns {void}
 */
export function remember(facts) {
  history.replaceState({ ...history.state, ...facts }, "");
}
