// Imports an export of hearthd, ChatGPT or Open WebUI, a chat at a time. It is loaded when one is picked.
// Whatever an importer does not keep, it counts in the report.

import { clean, DAMAGED, FORMAT, sendChat, VERSION } from "./backup.js";
import { counted } from "./dom.js";
import { MOST_FILES } from "./files.js";
import { openArchive } from "./import-archive.js";
import { fromChatGpt } from "./import-chatgpt.js";
import { itemsOf } from "./import-files.js";
import { ownChats } from "./import-hearthd.js";
import { fromOpenWebUi } from "./import-open-webui.js";
import { Report } from "./import-report.js";

/** @typedef {import("./import-archive.js").Archive} Archive */
/** @typedef {import("./import-tree.js").Chat} Chat */

const UNKNOWN =
  "That is not an export of hearthd, ChatGPT or Open WebUI, or it holds no chats. " +
  "Choose the file that one of them made.";
const NEWER = "That file is from a newer version of this page. Ask whoever runs this server to update it.";
const ONE_CHATS_FAULTS = ["invalid_request", "invalid_json", "invalid_attachment", "too_large"];
const LONGEST_TITLE = 200; // The server cuts off the rest.

class Refusal extends Error {}

/**
 * The chats of ChatGPT or Open WebUI, unconverted.
 * @param {Blob} file
 * @param {Archive | null} archive
 * @param {string} start The file's first characters.
 * @returns {AsyncGenerator<any>}
 */
async function* foreignChats(file, archive, start) {
  if (archive) for (const list of archive.lists) yield* itemsOf(await list.open(), 1);
  else if (start.startsWith("[")) yield* itemsOf(file.stream(), 1);
  else if (start.startsWith("{")) yield JSON.parse(await file.text()); // A single chat.
}

/**
 * @param {Blob} file
 * @param {Archive | null} archive
 * @param {Report} report
 * @returns {AsyncGenerator<Chat>}
 */
async function* chatsIn(file, archive, report) {
  const start = (await file.slice(0, 200).text()).trim();
  const ends = start + (await file.slice(-200).text()); // A tool that sorts the fields puts `format` last.
  if (start.startsWith("{") && ends.includes(`"${FORMAT}"`)) {
    if (Number(ends.match(/"version":\s*(\d+)/)?.[1]) > VERSION) throw new Refusal(NEWER);
    return yield* ownChats(file, report);
  }
  let recognised = false;
  for await (const source of foreignChats(file, archive, start)) {
    recognised ||= Boolean(source.mapping ?? source.chat ?? source.history ?? source.messages);
    try {
      const chat = source.mapping ? fromChatGpt(source, archive, report) : fromOpenWebUi(source, report);
      yield/** @type {Chat} */ (clean(chat));
    } catch {
      report.leftOut("chat that could not be read", source.title);
    }
  }
  if (!recognised) throw new Refusal(UNKNOWN);
}

/**
 * Reads the whole file before anything is sent, so that a damaged one imports nothing.
 * @param {Blob} file
 * @param {(text: string) => void} showProgress
 */
async function check(file, showProgress) {
  try {
    const archive = await openArchive(file);
    let total = 0;
    for await (const _ of chatsIn(file, archive, new Report())) {
      total += 1;
      if (total % 50 === 0) showProgress(`Checking chat ${total}…`);
    }
    return { archive, total };
  } catch (error) {
    throw error instanceof Refusal ? error : new Error(DAMAGED);
  }
}

/**
 * @param {Chat} chat
 * @param {Report} report
 */
function fitToLimits(chat, report) {
  if ([...chat.title].length > LONGEST_TITLE) report.leftOut("end of a long title", chat.title);
  for (const { files = [] } of chat.messages)
    for (const { name } of files.splice(MOST_FILES))
      report.leftOut(`file beyond the ${MOST_FILES} that a message holds`, name);
}

/**
 * @param {import("./api.js").Client} api
 * @param {Blob} file
 * @param {(text: string) => void} showProgress
 * @returns {Promise<string>} What came and what did not.
 */
export async function importChats(api, file, showProgress) {
  const { archive, total } = await check(file, showProgress);
  const report = new Report();
  let done = 0;
  let gained = 0;
  for await (const chat of chatsIn(file, archive, report)) {
    done += 1;
    showProgress(`Importing chat ${done} of ${total}…`);
    fitToLimits(chat, report);
    try {
      if (!chat.messages.length) report.leftOut("chat with no messages", chat.title);
      else if (await sendChat(api, chat)) gained += 1;
    } catch (error) {
      const { code = "", message } = /** @type {Error & { code?: string }} */ (error);
      const stopped = `Imported ${counted(gained, "chat")}, then stopped at “${chat.title}”. ${message}`;
      if (!ONE_CHATS_FAULTS.includes(code)) throw new Error(stopped + report.inWords());
      report.leftOut("chat that the server could not take", chat.title);
    }
  }
  for (const name of archive?.unclaimed() ?? []) report.leftOut("file that is in no message", name);
  const details = report.inWords();
  if (gained) return `Imported ${counted(gained, "chat")}.${details}`;
  return details ? `Nothing new was imported.${details}` : "Everything in that file is already here.";
}
