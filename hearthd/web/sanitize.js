// Rebuilds the server's HTML from a short list of tags. The page may be pointed at any server,
// and this HTML sits beside the keys for the others, so it is not trusted.

import { setDirection } from "./direction.js";
import { copyButton, el } from "./dom.js";

export { setDirection };

const TAGS = /^(p|br|hr|h[1-6]|ul|ol|li|blockquote|pre|code|span|em|strong|s|a|table|thead|tbody|tr|th|td)$/;
const CLASSES = /^(t-[\w-]+|align-\w+|task-\w+)$/;
const MATHML = "http://www.w3.org/1998/Math/MathML";
const MATHS_TAGS =
  /^m(ath|[ino]|text|space|row|frac|sqrt|root|style|padded|phantom|su[bp]|subsup|under|over|underover|t[rd]|table)$/;
const MATHS_ATTRIBUTES =
  /^(display(style)?|scriptlevel|mathvariant|stretchy|fence|form|accent(under)?|linethickness|[lr]space|m(in|ax)size|width|height|depth|movablelimits|columnalign|notation)$/;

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
  if (tag === "li" && source.dataset.marker) showMarker(node, source.dataset.marker);
  if (tag === "ol") node.start = source.start;
  if (tag === "table") return el("div", { className: "table" }, node);
  if (tag === "pre") return codeBlock(node, source.firstElementChild?.getAttribute("class") ?? "");
  return node;
}

// As text, the marker takes up room on the item's first line, and is copied with it.
function showMarker(item, marker) {
  if (item.firstChild?.data === "\n") item.firstChild.remove();
  const line = item.firstChild?.matches?.("p, h1, h2, h3, h4, h5, h6") ? item.firstChild : item;
  line.prepend(el("span", { className: "marker" }, `${marker} `));
  item.dataset.marker = marker;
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
