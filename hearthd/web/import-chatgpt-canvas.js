// Rebuilds the documents of ChatGPT's canvas. An export has only the calls that created and edited them.

import { codeBlock, listOf, paragraphs, parseJson, textIn } from "./import-text.js";

/** @typedef {import("./import-report.js").Report} Report */
/** @typedef {{ id?: string, name: string, type: string, content: string }} Textdoc */

const EVERYTHING = /^\^?(\.|\[\\s\\S\])[*+]\$?$/;
const WILDCARD = /(?<!\\)(\.|\[\\s\\S\])[*+]/g;
const REPEATED_GROUP = /(?<!\\)\)[*+{]/;
const MOST_WILDCARDS = 2;

/** @param {Textdoc} textdoc */
function shown({ name, type, content }) {
  const body = type.startsWith("code") ? codeBlock(content, type.split("/")[1]) : content;
  return paragraphs(name && `**${name}**`, body);
}

/**
 * Null if the pattern is not valid here, or if matching it could freeze the page.
 * @param {string} pattern A regular expression of Python's, in which a dot also matches a line's end.
 * @param {boolean} multiple
 */
function compile(pattern, multiple) {
  if (REPEATED_GROUP.test(pattern) || (pattern.match(WILDCARD)?.length ?? 0) > MOST_WILDCARDS) return null;
  // A leading wildcard matches from the start or not at all, so no other place need be tried.
  const anchored = pattern.startsWith(".*") ? `^${pattern}` : pattern;
  try {
    return new RegExp(anchored, multiple ? "gs" : "s");
  } catch {
    return null;
  }
}

/**
 * Null if the update does not fit the content.
 * @param {string} content
 * @param {any} update
 */
function updated(content, update) {
  if (typeof update?.pattern !== "string" || typeof update.replacement !== "string") return null;
  const pattern = update.pattern.replace(/^\(\?s\)/, "");
  if (EVERYTHING.test(pattern)) return update.replacement;
  const expression = compile(pattern, update.multiple);
  if (!expression || content.search(expression) < 0) return null;
  return content.replace(expression, (...match) => {
    const offsetAt = match.findIndex((item) => typeof item === "number");
    const groups = match.slice(0, offsetAt);
    /** @type {(text: string, digit: string) => string} */
    const group = (text, digit) => (Number(digit) < groups.length ? (groups[Number(digit)] ?? "") : text);
    return update.replacement.replace(/\\([1-9])/g, group);
  });
}

/** The documents on one branch of a chat. Each method gives the text that its message should show. */
export class Canvas {
  #textdocs;

  /** @param {Textdoc[]} textdocs The one that changed last comes last. */
  constructor(textdocs = []) {
    this.#textdocs = textdocs;
  }

  /** A copy whose changes do not reach other branches. */
  fork() {
    return new Canvas(this.#textdocs);
  }

  /**
   * @param {any} source
   * @param {string} [id]
   */
  create(source, id) {
    const name = String(source.name ?? source.title ?? "");
    const textdoc = { id, name, type: String(source.type), content: textIn(source.content) };
    this.#textdocs = [...this.#textdocs, textdoc];
    return shown(textdoc);
  }

  /**
   * @param {any[]} updates
   * @param {string | undefined} id
   * @param {Report} report
   */
  #update(updates, id, report) {
    // A document that the person pasted in has no id until its first update.
    const old =
      this.#textdocs.findLast((each) => !id || each.id === id) ?? this.#textdocs.findLast((each) => !each.id);
    const textdoc = { name: "", type: "document", content: "", ...old, id: id ?? old?.id };
    const unapplied = [];
    for (const update of updates) {
      const content = updated(textdoc.content, update);
      if (content === null) {
        report.keptAsText("edit to a canvas that could not be applied", textdoc.name);
        unapplied.push("An edit that could not be applied:", codeBlock(textIn(update)));
      } else textdoc.content = content;
    }
    this.#textdocs = [...this.#textdocs.filter((each) => each !== old), textdoc];
    return paragraphs(textdoc.content !== old?.content && shown(textdoc), ...unapplied);
  }

  /**
   * @param {string} tool Such as canmore.create_textdoc.
   * @param {string} text The call's arguments.
   * @param {string | undefined} id Of the document, from the tool's reply.
   * @param {Report} report
   */
  call(tool, text, id, report) {
    const args = parseJson(text);
    if (tool.endsWith("create_textdoc") && args?.content) return this.create(args, id);
    if (tool.endsWith("update_textdoc") && args?.updates)
      return this.#update(listOf(args.updates), id ?? args.textdoc_id, report);
    report.keptAsText("use of the canvas", tool);
    return args ? textIn(args) : codeBlock(text);
  }
}
