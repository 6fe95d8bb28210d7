// The timeline: bars for how much changed, and a slider over them that picks a moment.

import { ask, follow } from "./api.js";
import { make, menu } from "./dom.js";
import { count, instant, millisOf, momentName } from "./format.js";

const BARS = 60;
const MINUTE = 60_000;
/** @type {[string, string][]} */
const SPANS = [
  ["", "All time"],
  ["43200", "30 days"],
  ["10080", "7 days"],
  ["1440", "24 hours"],
  ["60", "1 hour"],
];

/**
 * @param {number} millis
 * @returns {string} As a `datetime-local` field wants it.
 */
function localText(millis) {
  return new Date(millis - new Date(millis).getTimezoneOffset() * MINUTE).toISOString().slice(0, 19);
}

/**
 * @param {import("./route.js").Visit} visit
 * @param {{at: string, span: string}} state It is changed before `moved` is called.
 * @param {() => void} moved
 * @returns {{element: HTMLElement, redraw: () => Promise<void>, place: () => void}}
 */
export function timeline({ about, route, signal }, state, moved) {
  let [from, to, drawing] = [about.born, about.now, new AbortController()];
  const bars = Array.from({ length: BARS }, () => make("i"));
  const slider = make("input", { type: "range", min: 0, max: BARS, value: BARS, "aria-label": "Moment" });
  const exact = make("input", { type: "datetime-local", step: 1, "aria-label": "Exact moment" });
  const [start, title] = [make("span"), make("strong")];
  const timeAt = (/** @type {number} */ step) => Math.round(from + ((to - from) * step) / BARS);

  const place = () => {
    const millis = millisOf(state.at);
    const step = millis ? Math.max(0, Math.min(BARS, Math.round(((millis - from) / (to - from)) * BARS))) : BARS;
    slider.value = `${step}`;
    title.textContent = state.at ? momentName(state.at) : "Now";
    slider.setAttribute("aria-valuetext", title.textContent);
    if (document.activeElement !== exact) exact.value = millis ? localText(millis) : "";
    for (const [number, bar] of bars.entries()) bar.classList.toggle("later", number >= step);
  };
  const move = (/** @type {number | undefined} */ millis) => {
    state.at = millis ? new Date(millis).toISOString() : "";
    place();
    moved();
  };
  const redraw = async () => {
    drawing.abort();
    drawing = new AbortController();
    const stop = AbortSignal.any([signal, drawing.signal]);
    /** @type {import("./api.js").About[]} */
    const [fresh = about] = await ask("about", {}, stop);
    to = fresh.now + 1;
    from = Math.min(
      to - BARS,
      Math.max(about.born + 1, to - (Number(state.span) || Number.POSITIVE_INFINITY) * MINUTE),
    );
    start.textContent = instant(from);
    place();
    const amounts = bars.map(() => 0);
    await follow(
      "activity",
      { path: route.path, from, to, bars: BARS },
      stop,
      (/** @type {{bar: number, changes: number}[]} */ lines) => {
        for (const { bar, changes } of lines) amounts[bar] = changes;
        const top = Math.log1p(Math.max(4, ...amounts));
        for (const [number, bar] of bars.entries()) {
          if (number >= (lines.at(-1)?.bar ?? BARS))
            bar.style.height = `${(100 * Math.log1p(amounts[number] ?? 0)) / top}%`;
        }
      },
    );
    const total = amounts.reduce((sum, amount) => sum + amount);
    slider.title = `${count(total, "change")} since ${instant(from)}`;
  };
  // A timeline without bars still works, so a failure to draw them is passed over.
  const tryRedraw = () => redraw().catch(() => {});

  slider.addEventListener("input", () => move(slider.valueAsNumber < BARS ? timeAt(slider.valueAsNumber) : undefined));
  exact.addEventListener("change", () => move(Date.parse(exact.value) + 999 || undefined));
  const spans = menu("Span of the timeline", SPANS, state.span, (span) => {
    state.span = span;
    moved();
    tryRedraw();
  });
  const element = make(
    "section",
    { class: "card timeline", "aria-label": "Timeline" },
    make("div", { class: "row" }, title, make("div", { class: "tools" }, exact, spans)),
    make("div", { class: "track" }, make("div", { class: "bars" }, ...bars), slider),
    make("div", { class: "row ends" }, start, make("span", {}, "now")),
  );
  place();
  return { element, redraw: tryRedraw, place };
}
