// Turns pieces of an export into Markdown.

// Fields that tell a program what a thing is, and tell a reader nothing.
const BOOKKEEPING = /^(type|content_type|status|id|.*_id)$/;

/** @param {(string | null | undefined | false)[]} texts */
export const paragraphs = (...texts) => texts.filter(Boolean).join("\n\n");

/** @param {string[]} items */
export const bullets = (items) => items.map((item) => `- ${item}`).join("\n");

/** @type {(value: unknown) => any[]} */
export const listOf = (value) => (Array.isArray(value) ? value : [value].filter(Boolean));

/** @type {(url: unknown) => boolean} */
export const isWebAddress = (url) => typeof url === "string" && /^https?:\/\//.test(url);

/**
 * Every string in a value of unknown shape.
 * @param {unknown} value
 * @returns {string[]}
 */
export function stringsIn(value) {
  if (typeof value === "string") return value.trim() ? [value] : [];
  if (!value || typeof value !== "object") return [];
  return Object.entries(value).flatMap(([field, inner]) => (BOOKKEEPING.test(field) ? [] : stringsIn(inner)));
}

/** @param {unknown} value */
export const textIn = (value) => stringsIn(value).join("\n\n");

/**
 * Undefined if the text is not JSON.
 * @param {string} text
 */
export function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/**
 * @param {string} code
 * @param {string} [language]
 */
export function codeBlock(code, language = "") {
  if (!code) return "";
  let fence = "```";
  while (code.includes(fence)) fence += "`";
  return `${fence}${language}\n${code.trimEnd()}\n${fence}`;
}

/**
 * @param {string} label
 * @param {string} url
 */
export function link(label, url) {
  const safeLabel = label.replace(/[[\]\\|]/g, "\\$&").replace(/\s+/g, " ");
  const safeUrl = url.replaceAll("(", "%28").replaceAll(")", "%29").replaceAll(" ", "%20");
  return `[${safeLabel}](${safeUrl})`;
}
