// Turns the markup that only ChatGPT's own page can show into Markdown.
// A marker is U+E200, a name, arguments that each follow U+E202, and U+E201. What it points to is in the
// message's `metadata.content_references`. Older answers cite their sources as 【3†source】.

import { bullets, isWebAddress, link, listOf, paragraphs, parseJson, stringsIn } from "./import-text.js";

/** @typedef {import("./import-report.js").Report} Report */
/** @typedef {{ name: string, args: string[], json: any, reference: any }} Marker */

const MARKER = /( ?)(\ue200[^\ue200\ue201]*\ue201|【\d+[^】]*†[^】]*】)/g;
const CONTROLS = /[\ue200-\ue206]/g;
const POINTER = /^turn\d+[a-z_]+\d+$/; // Such as turn0search3, which means nothing without its reference.
const WRITING_BLOCK = /^:::writing\{(.*)\}[ \t]*$([\s\S]*?)(?:^:::[ \t]*$|(?![\s\S]))/gm;
const ATTRIBUTE = /(\w+)=(?:["“]((?:\\.|[^"”\\])*)["”]|(\S+))/g;
const SANDBOX_LINK = /\]\(sandbox:[^)]*?([^/)]+)\)/g;

const block = (/** @type {string} */ text) => text && `\n\n${text}\n\n`;

/**
 * The web pages that a reference names, at any depth: each title by its address.
 * @param {any} value
 * @param {Map<string, string>} pages
 */
function pagesIn(value, pages = new Map()) {
  if (!value || typeof value !== "object") return pages;
  if (isWebAddress(value.url) && !pages.has(value.url))
    pages.set(value.url, String(value.title || value.attribution || value.url));
  for (const inner of Object.values(value)) pagesIn(inner, pages);
  return pages;
}

/** @param {any} reference */
const linksIn = (reference) => [...pagesIn(reference)].map(([url, title]) => link(title, url));

/**
 * ChatGPT's own Markdown for a marker. Its pictures are on other hosts, so they become links.
 * @param {any} reference
 */
const altOf = (reference) => stringsIn(reference?.alt).join("").replaceAll("![", "[");

/** @param {any} reference */
function addressesOf(reference) {
  const addresses = listOf(reference?.safe_urls).filter(isWebAddress);
  return addresses.map((url) => link(url, url)).join(", ");
}

/**
 * What a reference offers in place of its marker.
 * @param {any} reference
 */
const substitute = (reference) => linksIn(reference).join(", ") || altOf(reference) || addressesOf(reference);

/** @param {Marker} marker */
function wordsOf({ args }) {
  const words = args.flatMap((arg) => {
    const json = parseJson(arg);
    return typeof json === "object" ? stringsIn(json) : [arg];
  });
  return words.filter((word) => word && !POINTER.test(word));
}

/**
 * @param {Marker} marker
 * @param {Report} report
 */
function citation({ name, reference }, report) {
  const source = linksIn(reference).join(", ") || reference?.name || reference?.title;
  const text = source ? `(${source})` : substitute(reference);
  if (!text) report.leftOut("citation whose source the export does not name", name);
  return text;
}

/** @param {Marker} marker */
function labelledLink({ args: [label, target], reference }) {
  const url = isWebAddress(target) ? target : [...pagesIn(reference).keys()][0];
  return url ? link(label || url, url) : altOf(reference) || paragraphs(label);
}

/** @param {Marker} marker */
function entity({ json, reference }) {
  const name = Array.isArray(json) ? stringsIn(json[1]).join(" ") : "";
  const [url] = pagesIn(reference).keys();
  return name && url ? link(name, url) : name;
}

/** @param {Marker} marker */
function products({ json, reference }) {
  const pages = [...pagesIn(reference)];
  const items = listOf(json?.selections).map((selection, at) => {
    const name = String(selection?.[1] ?? "");
    const url = pages.find(([, title]) => title === name)?.[0];
    return [url ? link(name, url) : name, json.tags?.[at]].filter(Boolean).join(": ");
  });
  return block(bullets(items.filter(Boolean)));
}

/** @param {Marker} marker */
function formula({ json }) {
  const widgets = Object.entries(json ?? {});
  const isMaths = widgets.every(([kind, widget]) => kind.includes("math") && widget?.content);
  return isMaths ? widgets.map(([, widget]) => block(`$$\n${widget.content}\n$$`)).join("") : "";
}

/** @param {Marker} marker */
function linkList(marker) {
  const links = bullets(linksIn(marker.reference)) || substitute(marker.reference);
  return links && block(paragraphs(...wordsOf(marker), links));
}

/**
 * @param {Marker} marker
 * @param {Report} report
 */
function webPictures(marker, report) {
  const subjects = stringsIn(marker.json?.query).join(", ");
  report.leftOut("set of pictures from the web", subjects || marker.name);
  return block(paragraphs(subjects && `Pictures: ${subjects}`, substitute(marker.reference)));
}

/**
 * @param {Marker} marker
 * @param {Report} report
 */
function unknown(marker, report) {
  const words = wordsOf(marker).join(", ");
  const alt = altOf(marker.reference) || substitute(marker.reference);
  const text = alt.includes(words) ? alt : `${words} ${alt}`.trim();
  if (text) report.keptAsText("marker that hearthd cannot show", marker.name);
  else report.leftOut("marker with no words", marker.name);
  return text;
}

/**
 * A known marker of an unexpected shape is treated as an unknown one.
 * @param {Marker} marker
 * @param {Report} report
 */
function render(marker, report) {
  switch (marker.name) {
    case "cite":
    case "filecite":
      return citation(marker, report);
    case "i":
    case "image_group":
      return webPictures(marker, report);
    case "url":
    case "video":
      return labelledLink(marker) || unknown(marker, report);
    case "entity":
    case "product_entity":
      return entity(marker) || unknown(marker, report);
    case "products":
      return products(marker) || unknown(marker, report);
    case "genui":
      return formula(marker) || unknown(marker, report);
    case "navlist":
      return linkList(marker) || unknown(marker, report);
    default:
      return unknown(marker, report);
  }
}

/**
 * @param {string} text
 * @param {any} metadata
 * @param {Report} report
 */
function replaceMarkers(text, metadata, report) {
  const references = listOf(metadata.content_references);
  const oldCitations = listOf(metadata.citations);
  return text.replace(MARKER, (_, space, source, offset) => {
    // ChatGPT counts in code points, and JavaScript in UTF-16 units.
    const start = oldCitations.length && [...text.slice(0, offset + space.length)].length;
    const reference =
      references.find((each) => each?.matched_text === source) ??
      oldCitations.find((each) => each?.start_ix === start)?.metadata;
    const [name, ...args] = source.startsWith("【") ? ["cite"] : source.slice(1, -1).split("\ue202");
    const rendered = render({ name, args, json: parseJson(args[0]), reference }, report);
    if (!rendered || rendered.startsWith("\n")) return rendered;
    return (rendered.startsWith("(") ? " " : space) + rendered;
  });
}

/**
 * An email or a document, whose title, subject and recipient are attributes of its first line.
 * @param {string} _
 * @param {string} attributes
 * @param {string} body
 */
function writingBlock(_, attributes, body) {
  const lines = [];
  for (const [, name, quoted, bare] of attributes.matchAll(ATTRIBUTE)) {
    const value = quoted?.replaceAll('\\"', '"') ?? bare;
    if (!value || name === "id" || name === "variant") continue;
    lines.push(name === "title" ? `**${value}**` : `${name[0].toUpperCase()}${name.slice(1)}: ${value}`);
  }
  return paragraphs(lines.join("\n"), body.replace(/^\n+|\n+$/g, ""));
}

/**
 * @param {string} text Of an answer.
 * @param {any} metadata Of its message.
 * @param {Report} report
 */
export function toMarkdown(text, metadata, report) {
  const markdown = replaceMarkers(text, metadata, report)
    .replace(WRITING_BLOCK, writingBlock)
    .replaceAll("\ue202", " ") // An answer that was stopped may end inside a marker.
    .replace(CONTROLS, "");
  for (const [, name] of markdown.matchAll(SANDBOX_LINK))
    report.leftOut("file that the export does not hold", name);
  const pages = pagesIn([metadata.content_references, metadata.citations]);
  const unlinked = [...pages].filter(([url]) => !markdown.includes(link("", url).slice(1)));
  const sources = bullets(unlinked.map(([url, title]) => link(title, url)));
  return paragraphs(markdown, sources && `Sources:\n${sources}`);
}
