// Markdown, from the parts that the server has parsed. Its HTML stays text, and it loads nothing from elsewhere.

import { seenAt } from "./api.js";
import { make } from "./dom.js";
import { link } from "./route.js";
import { contentUrl } from "./tokens.js";

/** @typedef {string | {tag: string, url?: string, start?: number} | null} Part Text, an element's start, or its end. */

const PLAIN_TAGS = /^(h[1-6]|p|blockquote|pre|code|ul|ol|li|table|tr|td|em|strong|s|br|hr)$/;
/** Stands for the volume while a link is resolved. */
const VOLUME = "https://volume.invalid";

/**
 * @param {Exclude<Part, string | null>} part
 * @param {string} path
 * @param {string} at
 * @returns {Element}
 */
function element({ tag, url, start }, path, at) {
  if (PLAIN_TAGS.test(tag)) return make(/** @type {"p"} */ (tag), { start });
  if (!url || url.startsWith("#") || !URL.canParse(url, VOLUME + path)) return make("span");
  const target = new URL(url, VOLUME + path);
  if (target.origin === VOLUME) {
    const src = contentUrl(seenAt(target.pathname, at));
    return tag === "img" ? make("img", { src, alt: "" }) : make("a", { href: link(target.pathname, { at }) });
  }
  const isSafe = ["https:", "http:", "mailto:"].includes(target.protocol);
  return isSafe ? make("a", { href: target.href, target: "_blank", rel: "noopener noreferrer" }) : make("span");
}

/**
 * @param {Part[]} parts
 * @param {string} path Of the file.
 * @param {string} at The moment in which its links and pictures are.
 * @returns {HTMLElement}
 */
export function rendered(parts, path, at) {
  const article = make("article", { class: "prose" });
  /** @type {Element[]} */
  const open = [];
  for (const part of parts) {
    const parent = open.at(-1) ?? article;
    if (part === null) open.pop();
    else if (typeof part !== "string") open.push(parent.appendChild(element(part, path, at)));
    else if (parent instanceof HTMLImageElement) parent.alt += part;
    else parent.append(part);
  }
  return article;
}
