// In Hebrew a browser draws "10 - 3" as "3 - 10", so such runs are isolated.

const RTL = String.raw`\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\u0600-\u06ff`;
const RIGHT_TO_LEFT = new RegExp(`[${RTL}]`, "u");
const UNIT = "\ufffc"; // Stands in for what no run may split.
const OPERAND = String.raw`(?![${RTL}])[\p{L}\p{N}\p{Sc}%°${UNIT}]\p{M}*`;
const INSIDE = String.raw`[^${RTL}()[\]{}\n]`;
const PAIR = new RegExp(String.raw`[([{]${INSIDE}*[)\]}]|(?<!\S)"\w[^"${RTL}]*"`, "gu");
// A sign that touches a right-to-left word, like the hyphen of a prefix, belongs to that word.
const PREFIX = String.raw`(?<![${RTL}])[-+−±~≈<>≤≥√#@/]{1,3}|(?<!\S)\.`;
const SUFFIX = String.raw`[-+#/]{1,3}(?![${RTL}])| ?= ?\??$`;
const RUN = new RegExp(`(?:${PREFIX})?${OPERAND}(?:${INSIDE}*${OPERAND})?(?:${SUFFIX})?`, "gu");
// These follow the prose: a list's number, and a comma or stop between numbers, as in "2020, 15".
const PAUSE = /^\s*\d+[.)] |(?<=(?<![a-z][ -~]{0,20})\d)[,.:;] (?=\S?\d)/gi;
const SPACED_PRICE = /^[\d.,]+ \p{Sc}$/u; // Hebrew puts the symbol on the left.

/** @typedef {{ node: Node, start: number }} Piece */
/** @typedef {{ text: string, pieces: Piece[] }} Flow */

/** @param {HTMLElement} block */
export function setDirection(block) {
  /** @type {Flow} */
  const flow = { text: "", pieces: [] };
  read(block, flow);
  block.dir = directionOf(flow.text);
  if (block.dir === "auto") return;
  const range = new Range();
  // Going backwards leaves the earlier offsets true.
  for (const { start, end } of runs(flow.text, block.dir).reverse()) {
    const last = seek(flow.pieces, end - 1);
    if (last.node instanceof Text) range.setEnd(last.node, end - last.start);
    else range.setEndAfter(last.node);
    const first = seek(flow.pieces, start);
    if (first.node instanceof Text) range.setStart(first.node, start - first.start);
    else range.setStartBefore(first.node);
    const isolate = document.createElement("bdi");
    isolate.dir = "ltr";
    isolate.append(range.extractContents());
    range.insertNode(isolate);
  }
  // A link that was split can leave an empty half, which would take the focus.
  for (const link of block.querySelectorAll("a")) if (!link.textContent) link.remove();
}

/** @param {Node} parent @param {Flow} flow */
function read(parent, flow) {
  for (const node of parent.childNodes) {
    if (!(node instanceof Element) || node.matches("code, math")) {
      flow.pieces.push({ node, start: flow.text.length });
      flow.text += node instanceof Text ? node.data : UNIT;
    } else if (node.matches("a, em, strong, s")) read(node, flow);
    else {
      flow.text += "\n";
      if (!node.matches(".marker, .code")) read(node, flow);
      flow.text += "\n";
    }
  }
}

/** Drops the pieces after the offset. @param {Piece[]} pieces @param {number} offset */
function seek(pieces, offset) {
  while (pieces[pieces.length - 1].start > offset) pieces.pop();
  return pieces[pieces.length - 1];
}

/** Browsers go by the first letter, but a Hebrew sentence may begin with "iPhone". @param {string} text */
function directionOf(text) {
  const words = text.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const leftwards = words.filter((word) => RIGHT_TO_LEFT.test(word));
  if (!leftwards.length) return "auto";
  return leftwards[0] === words[0] || 2 * leftwards.length >= words.length ? "rtl" : "ltr";
}

/** @param {string} text @param {string} direction */
function runs(text, direction) {
  const found = [];
  for (const line of text.matchAll(/\S.*/g)) {
    const isMixed = RIGHT_TO_LEFT.test(line[0]);
    for (const run of isMixed ? mask(line[0]).matchAll(RUN) : line[0].matchAll(/.+/g)) {
      const start = line.index + run.index;
      const written = text.slice(start, start + run[0].length);
      // In left-to-right prose, letters must stay outside to keep the Hebrew words on either side apart.
      const length = direction === "ltr" ? written.search(/\p{L}|$/u) : written.length;
      if (length && !(isMixed && SPACED_PRICE.test(written))) found.push({ start, end: start + length });
    }
  }
  return found;
}

/** Hides matched brackets and quotes, and breaks at pauses, keeping the length. @param {string} line */
function mask(line) {
  let masked = line;
  for (let depth = 0; depth < 5; depth++) masked = masked.replace(PAIR, (pair) => UNIT.repeat(pair.length));
  return masked.replace(PAUSE, (pause) => "\n".repeat(pause.length));
}
