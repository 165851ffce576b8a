// Rebuilds the server's HTML from a short list of tags. The page may be pointed at any server,
// and this HTML sits beside the keys for the others, so it is not trusted.

import { copyButton, el } from "./dom.js";

const TAGS = /^(p|br|hr|h[1-6]|ul|ol|li|blockquote|pre|code|span|em|strong|s|a|table|thead|tbody|tr|th|td)$/;
const CLASSES = /^(t-[\w-]+|align-\w+)$/;
const BARE_LINK = /(https?:\/\/[^\s<>"]*[^\s<>"'.,;:!?)\]])/;

const asIs = { createHTML: (html) => html };
const inert = window.trustedTypes?.createPolicy("inert", asIs) ?? asIs;

// Gives the top-level blocks.
export function sanitize(html) {
  const template = el("template"); // Nothing in one loads or runs.
  template.innerHTML = inert.createHTML(html);
  return [...rebuild(template.content, el("div")).children];
}

function rebuild(source, target) {
  for (const child of source.childNodes) {
    if (child.nodeType === Node.TEXT_NODE) {
      if (source.closest?.("a, code")) target.append(child.data);
      else child.data.split(BARE_LINK).forEach((part, at) => target.append(at % 2 ? link(part, part) : part));
    } else if (TAGS.test(child.localName)) {
      target.append(copyOf(child));
    }
  }
  return target;
}

function link(href, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return el("span", {}, ...children);
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function copyOf(source) {
  const tag = source.localName;
  const node = rebuild(source, tag === "a" ? link(source.getAttribute("href") ?? "") : el(tag));
  if (CLASSES.test(source.className)) node.className = source.className;
  if (/^(p|h\d|ul|ol|blockquote)$/.test(tag)) node.dir = "auto";
  if (tag === "ol") node.start = source.start;
  if (tag === "table") return el("div", { className: "table" }, node);
  if (tag === "pre") return codeBlock(node, source.firstElementChild?.getAttribute("class") ?? "");
  return node;
}

function codeBlock(pre, language) {
  // The closing newline would push streamed text down a line, and run a pasted command.
  let last = pre;
  while (last.lastChild) last = last.lastChild;
  if (last.data?.endsWith("\n")) last.data = last.data.slice(0, -1);
  const label = el("span", {}, language.replace("language-", ""));
  const bar = el(
    "div",
    {},
    label,
    copyButton("Copy code", () => pre.textContent),
  );
  return el("div", { className: "code" }, bar, pre);
}
