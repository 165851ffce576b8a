// Rebuilds the server's HTML from a short list of tags. The page may be pointed at any server,
// and this HTML sits beside the keys for the others, so it is not trusted.

import { copyButton, el } from "./dom.js";

const TAGS = /^(p|br|hr|h[1-6]|ul|ol|li|blockquote|pre|code|span|em|strong|s|a|table|thead|tbody|tr|th|td)$/;
const CLASSES = /^(t-[\w-]+|align-\w+|task-\w+)$/;
const MATHML = "http://www.w3.org/1998/Math/MathML";
const MATHS_TAGS =
  /^m(ath|[ino]|text|space|row|frac|sqrt|root|style|padded|phantom|su[bp]|subsup|under|over|underover|t[rd]|table)$/;
const MATHS_ATTRIBUTES =
  /^(display(style)?|scriptlevel|mathvariant|stretchy|fence|form|accent(under)?|linethickness|[lr]space|m(in|ax)size|width|height|depth|movablelimits|columnalign|notation)$/;

const RIGHT_TO_LEFT = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
// Among such letters its groups would be drawn in the opposite order.
const PHONE_NUMBER = /((?:\+\d|\(\d+\)|\b0\d)[\d ()-]{5,}\d)/;

const asIs = { createHTML: (html) => html };
const inert = window.trustedTypes?.createPolicy("inert", asIs) ?? asIs;

// Gives the top-level blocks.
export function sanitize(html) {
  const template = el("template"); // Nothing in one loads or runs.
  template.innerHTML = inert.createHTML(html);
  const blocks = [...rebuild(template.content, el("div")).children];
  // Only here: a block takes its direction from its text, but skips children that have their own.
  for (const block of blocks) if (!block.matches(".code")) setDirection(block);
  return blocks;
}

// Browsers go by the first letter, but a Hebrew sentence may well begin with "iPhone".
export function setDirection(block) {
  const [walker, texts] = [document.createTreeWalker(block, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode())
    if (!walker.currentNode.parentElement.closest("code, math")) texts.push(walker.currentNode);
  const words = texts.flatMap(({ data }) => data.match(/\p{L}[\p{L}\p{M}]*/gu) ?? []);
  const leftwards = words.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  block.dir = leftwards && 2 * leftwards >= words.length ? "rtl" : "auto";
  for (const text of leftwards ? texts : []) {
    const parts = text.data.split(PHONE_NUMBER);
    text.replaceWith(...parts.map((part, at) => (at % 2 ? el("bdi", { dir: "ltr" }, part) : part)));
  }
}

function rebuild(source, target) {
  for (const child of source.childNodes) {
    if (child.nodeType === Node.TEXT_NODE) target.append(child.data);
    else if (child.namespaceURI === MATHML)
      target.append(MATHS_TAGS.test(child.localName) ? maths(child) : "");
    else if (TAGS.test(child.localName)) target.append(copyOf(child));
  }
  return target;
}

function maths(source) {
  const node = document.createElementNS(MATHML, source.localName);
  for (const { name, value } of source.attributes)
    if (MATHS_ATTRIBUTES.test(name)) node.setAttribute(name, value);
  return rebuild(source, node);
}

function link(href, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return el("span", {}, ...children);
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function copyOf(source) {
  const tag = source.localName;
  const node = rebuild(source, tag === "a" ? link(source.getAttribute("href") ?? "") : el(tag));
  if (CLASSES.test(source.className)) node.className = source.className;
  if (tag === "li" && source.value) node.value = source.value;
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
