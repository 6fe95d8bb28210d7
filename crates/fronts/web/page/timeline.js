// The timeline: bars for how much changed, and a slider over them that picks a moment.

import { ask, every, follow } from "./api.js";
import { icon, make, menu } from "./dom.js";
import { count, instant, localText, millisOf, momentName } from "./format.js";
import { mention, trouble } from "./notices.js";

/**
 * As in the address. `span` is in seconds, and `end` in milliseconds. Without them, it runs from the start to now.
 * @typedef {{at: string, span: string, end: string}} State
 */

const BARS = 60;
const ZOOM = 4;
const LEAST_SPAN_SECONDS = 2;
const REFRESH_MILLIS = 30_000;
/** @type {[string, string][]} */
const SPANS = [
  ["", "All time"],
  ["2592000", "30 days"],
  ["604800", "7 days"],
  ["86400", "24 hours"],
  ["3600", "1 hour"],
];

/**
 * @param {import("./route.js").Visit} visit
 * @param {State} state It is changed before `moved` is called.
 * @param {(isNewPlace: boolean) => void} moved A whole drag is one place for Back.
 * @returns {{element: HTMLElement, start: () => void, refresh: () => Promise<void>, move: (at: string) => void}}
 */
export function timeline({ about, route, signal }, state, moved) {
  let [from, to, now, drawing] = [about.born, about.now, about.now, new AbortController()];
  let [isDragging, isStarted] = [false, false];
  const bars = Array.from({ length: BARS }, () => make("i"));
  const slider = make("input", { type: "range", max: BARS, value: BARS, "aria-label": "Moment", "data-key": "moment" });
  const exact = make("input", { type: "datetime-local", step: 1, "aria-label": "Exact moment" });
  const [first, last, title] = [make("span"), make("span"), make("strong")];
  const zoomed = make("option", { value: "zoomed", hidden: true }, "Zoomed");

  const place = () => {
    const millis = millisOf(state.at);
    const step = millis ? Math.max(0, Math.min(BARS, Math.round(((millis - from) / (to - from)) * BARS))) : BARS;
    slider.value = `${step}`;
    title.textContent = state.at ? momentName(state.at) : "Now";
    slider.setAttribute("aria-valuetext", title.textContent);
    if (document.activeElement !== exact) exact.value = millis ? localText(millis) : "";
    for (const [number, bar] of bars.entries()) bar.classList.toggle("later", number >= step);
    spans.value = SPANS.some(([span]) => span === state.span) ? state.span : zoomed.value;
  };

  const redraw = async () => {
    drawing.abort();
    drawing = new AbortController();
    const stop = AbortSignal.any([signal, drawing.signal]);
    /** @type {import("./api.js").About[]} */
    const [fresh = about] = await ask("about", {}, stop);
    now = fresh.now + 1;
    to = Math.min(now, Math.round(Number(state.end)) || now);
    from = Math.min(to - BARS, Math.max(about.born + 1, to - Math.round(1000 * Number(state.span) || to)));
    [first.textContent, last.textContent] = [instant(from), to < now ? instant(to) : "now"];
    place();
    const amounts = bars.map(() => 0);
    const raise = (/** @type {{bar: number, changes: number}[]} */ lines) => {
      for (const { bar, changes } of lines) amounts[bar] = changes;
      const top = Math.log1p(Math.max(4, ...amounts));
      for (const [number, bar] of bars.entries()) {
        if (number >= (lines.at(-1)?.bar ?? BARS))
          bar.style.height = `${(100 * Math.log1p(amounts[number] ?? 0)) / top}%`;
      }
    };
    await follow("bars", { path: route.path, from, to, bars: BARS }, stop, raise);
    const total = amounts.reduce((sum, amount) => sum + amount);
    slider.title = `${count(total, "change")} in this span`;
  };
  // New bars would move the scale under a drag. Without any it still works, so a failure is passed over.
  const refresh = async () => (isStarted && !isDragging ? redraw().catch(() => {}) : undefined);

  /** Puts the moment in the middle of a span, as far as the volume's life allows. */
  const frame = (/** @type {number} */ seconds) => {
    const middle = millisOf(state.at) ?? now;
    const end = Math.round(Math.max(middle + 500 * seconds, about.born + 1000 * seconds));
    const isAll = seconds === 0 || (1000 * seconds > now - about.born && !SPANS.some(([own]) => own === `${seconds}`));
    state.span = isAll ? "" : `${seconds}`;
    state.end = isAll || end >= now ? "" : `${end}`;
  };
  const zoom = (/** @type {number} */ seconds) => {
    frame(seconds);
    moved(true);
    refresh();
  };
  const scale = (/** @type {number} */ factor) =>
    zoom(Math.max(LEAST_SPAN_SECONDS, Math.round(((to - from) / 1000) * factor)));
  const move = (/** @type {string} */ at) => {
    state.at = at;
    const millis = millisOf(at);
    const isOutside = millis ? millis < from || millis > to : state.end !== "";
    if (isOutside) frame(Number(state.span));
    place();
    moved(true);
    if (isOutside) refresh();
  };

  let steps = Promise.resolve();
  const step = (/** @type {boolean} */ isLater) => {
    const take = async () => {
      if (isLater && !state.at) return;
      const parameters = { path: route.path, at: encodeURIComponent(state.at), later: isLater && 1, born: about.born };
      /** @type {{at: string}[]} */
      const [found] = await ask("step", parameters, signal);
      if (found || isLater) move(found?.at ?? "");
      else mention(make("p", {}, "No earlier change is kept here."));
    };
    steps = steps.then(take).catch((error) => (signal.aborted ? undefined : mention(trouble(error))));
  };

  slider.addEventListener("input", () => {
    const isNow = slider.valueAsNumber === BARS && to === now;
    state.at = isNow ? "" : new Date(from + ((to - from) * slider.valueAsNumber) / BARS).toISOString();
    place();
    moved(!isDragging);
    isDragging = true;
  });
  for (const kind of ["change", "pointerup", "blur"]) {
    slider.addEventListener(kind, () => {
      isDragging = false;
    });
  }
  exact.addEventListener("change", () => move(new Date(Date.parse(exact.value) + 999).toJSON() ?? ""));
  const spans = menu("Span of the timeline", SPANS, state.span, (span) => zoom(Number(span)));
  spans.append(zoomed);
  const button = (/** @type {string} */ label, /** @type {string} */ shape, /** @type {() => void} */ click) =>
    make("button", { class: "repeats", "aria-label": label, title: label, "data-key": label, click }, icon(shape));
  const element = make(
    "section",
    { class: "card timeline", "aria-label": "Timeline" },
    make(
      "div",
      { class: "row" },
      make(
        "div",
        { class: "tools" },
        button("Previous change", "previous", () => step(false)),
        button("Next change", "next", () => step(true)),
        title,
      ),
      make(
        "div",
        { class: "tools" },
        exact,
        spans,
        button("Zoom out", "less", () => scale(ZOOM)),
        button("Zoom in", "add", () => scale(1 / ZOOM)),
      ),
    ),
    make("div", { class: "track" }, make("div", { class: "bars" }, ...bars), slider),
    make("div", { class: "row ends" }, first, last),
  );
  const start = () => {
    isStarted = true;
    refresh();
    every(REFRESH_MILLIS, signal, refresh);
  };
  place();
  return { element, start, refresh, move };
}
