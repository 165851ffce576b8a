// Reads the chats in hearthd's own export.

import { clean, DAMAGED, FORMAT } from "./backup.js";
import { itemsOf } from "./import-files.js";

/** @typedef {import("./import-report.js").Report} Report */
/** @typedef {import("./import-tree.js").Chat} Chat */

const HEAD_FIELDS = ["format", "version", "chats"];
const FILE_FIELDS = ["id", "name", "picture", "size", "data"];

/**
 * @param {object} source
 * @param {string[]} kept The names of the fields that came.
 * @param {Report} report
 */
function reportOtherFields(source, kept, report) {
  for (const [field, value] of Object.entries(source))
    if (value && !kept.includes(field)) report.leftOut("field that hearthd does not keep", field);
}

/**
 * `clean` drops a field that it does not know, and resets one of the wrong type.
 * @param {Record<string, unknown>} source
 * @param {Record<string, unknown>} cleaned
 */
const fieldsKept = (source, cleaned) =>
  Object.keys(cleaned).filter((field) => typeof cleaned[field] === typeof source[field]);

/**
 * @param {any} source
 * @param {Report} report
 */
function checked(source, report) {
  const chat = /** @type {Chat} */ (clean(source));
  reportOtherFields(source, fieldsKept(source, chat), report);
  for (const [at, message] of chat.messages.entries()) {
    const original = source.messages[at];
    reportOtherFields(original, ["files", ...fieldsKept(original, message)], report);
    for (const file of message.files ?? []) {
      if (typeof file.data !== "string" || /[^A-Za-z0-9+/=\s]/.test(file.data)) throw new Error(DAMAGED);
      reportOtherFields(file, FILE_FIELDS, report);
    }
  }
  return chat;
}

/**
 * @param {Blob} file
 * @param {Report} report
 */
export async function* ownChats(file, report) {
  const items = itemsOf(file.stream(), 2);
  let next = await items.next();
  while (!next.done) {
    yield checked(next.value, report);
    next = await items.next();
  }
  const head = next.value;
  if (head.format !== FORMAT || !(head.version >= 1) || head.chats?.length !== 0) throw new Error(DAMAGED);
  reportOtherFields(head, HEAD_FIELDS, report);
}
