// Making elements. Strings become text nodes and are never parsed, so a name cannot become markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * An attribute whose value is a function is a listener.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, value);
    } else if (value !== false && value !== undefined) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  for (const child of children) {
    if (child) element.append(child);
  }
  return element;
}

/**
 * Replaces an element's children. The focus passes to the successor with the same `data-key`, or else to the element
 * itself, and the scroll position to the one with the same `data-scroll`.
 * @param {HTMLElement} element
 * @param {Child[]} children
 * @returns {void}
 */
export function fill(element, children) {
  const hadFocus = element.contains(document.activeElement);
  const key = document.activeElement?.getAttribute("data-key") ?? "";
  const scrolled = [...element.querySelectorAll("[data-scroll]")].map((old) => ({
    name: old.getAttribute("data-scroll") ?? "",
    left: old.scrollLeft,
    top: old.scrollTop,
  }));
  const fragment = document.createDocumentFragment();
  for (const child of children) {
    if (child) fragment.append(child);
  }
  element.replaceChildren(fragment);
  for (const { name, left, top } of scrolled) {
    element.querySelector(`[data-scroll="${CSS.escape(name)}"]`)?.scrollTo(left, top);
  }
  if (!hadFocus) return;
  const successor = element.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (!successor && element.tabIndex < 0) element.tabIndex = -1;
  (successor instanceof HTMLElement ? successor : element).focus({ preventScroll: true });
}

const SHAPES = {
  Folder: "M2 4.5a1 1 0 0 1 1-1h3.2l1.5 1.7H13a1 1 0 0 1 1 1v6a1 1 0 0 1-1 1H3a1 1 0 0 1-1-1z",
  File: "M4.5 2h4.7l3.3 3.3V13a1 1 0 0 1-1 1h-7a1 1 0 0 1-1-1V3a1 1 0 0 1 1-1zM9 2v3.5h3.5",
  Symlink: "M3 13v-2a4 4 0 0 1 4-4h6M10 4l3 3-3 3",
  download: "M8 2.5v8M4.5 7.5 8 11l3.5-3.5M3 13.5h10",
  upload: "M8 11V3M4.5 6 8 2.5 11.5 6M3 13.5h10",
  add: "M8 3v10M3 8h10",
  less: "M3 8h10",
  previous: "M10 3 5 8l5 5",
  next: "m6 3 5 5-5 5",
  share: "M6.5 9.5l3-3M7 4.5l1.2-1.2a3.2 3.2 0 0 1 4.5 4.5L11.5 9M9 11.5l-1.2 1.2a3.2 3.2 0 0 1-4.5-4.5L4.5 7",
  restore: "M2.5 3v3.5H6M2.8 6.3A5.4 5.4 0 1 1 3 10.2",
};

/**
 * @param {string} name
 * @returns {SVGElement}
 */
export function icon(name) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const path = document.createElementNS(svg.namespaceURI, "path");
  path.setAttribute("d", Object.entries(SHAPES).find(([own]) => own === name)?.[1] ?? SHAPES.File);
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.setAttribute("class", `icon ${name}`);
  svg.append(path);
  return svg;
}

/**
 * @param {Child[]} children
 * @returns {HTMLElement}
 */
export function remark(...children) {
  return make("p", { class: "remark" }, ...children);
}

/**
 * @param {string} label
 * @param {[string, string][]} choices Each a value and its label.
 * @param {string} chosen
 * @param {(value: string) => void} choose
 * @returns {HTMLSelectElement}
 */
export function menu(label, choices, chosen, choose) {
  const options = choices.map(([value, text]) => make("option", { value, selected: value === chosen }, text));
  const select = make("select", { "aria-label": label, "data-key": label }, ...options);
  select.addEventListener("change", () => choose(select.value));
  return select;
}

/**
 * @param {string} text
 * @param {Child[]} tools
 * @returns {HTMLElement}
 */
export function banner(text, ...tools) {
  return make("div", { class: "banner row" }, make("span", {}, text), make("div", { class: "tools" }, ...tools));
}

/**
 * A phone shows only the first two columns.
 * @param {string} title
 * @param {string[]} columns
 * @param {Child[][]} rows
 * @param {string} ifNone
 * @returns {HTMLElement}
 */
export function table(title, columns, rows, ifNone) {
  const kind = (/** @type {number} */ at) => (at === 0 ? "name" : at > 1 && "when");
  const head = make("tr", {}, ...columns.map((column, at) => make("th", { scope: "col", class: kind(at) }, column)));
  const body = rows.map((cells) => make("tr", {}, ...cells.map((cell, at) => make("td", { class: kind(at) }, cell))));
  const content =
    rows.length > 0 ? make("table", {}, make("thead", {}, head), make("tbody", {}, ...body)) : remark(ifNone);
  return make("section", { class: "card" }, title && make("h2", {}, title), content);
}
