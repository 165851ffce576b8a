// Remember: adds a line to About you, which the model is given in every chat.

/** @import { Session } from "./session.js" */
import { ask } from "./dialogs.js";
import { el } from "./dom.js";

const LONGEST_SUGGESTION = 500;
const REQUEST = /^(please,? )?remember( that|:|,)? /i;

/** @param {string} message */
function suggestedLine(message) {
  const line = message.trim().replace(/\s+/g, " ").replace(REQUEST, "");
  return [...line].slice(0, LONGEST_SUGGESTION).join("");
}

/**
 * @param {Session} session
 * @param {string} line
 */
async function addToAboutYou(session, line) {
  // Another device may have changed it since this page was opened.
  const { preferences } = await session.api.call("GET", "/me");
  /** @type {string[]} */
  const lines = preferences.system.trim() ? preferences.system.trimEnd().split("\n") : [];
  if (line && !lines.includes(line)) lines.push(line);
  await session.api.call("PATCH", "/me/preferences", { system: lines.join("\n") });
  await session.refresh();
}

/**
 * @param {Session} session
 * @param {string} message
 */
export function offerToRemember(session, message) {
  const box = el("textarea", { value: suggestedLine(message), rows: 3, required: true, dir: "auto" });
  const parts = [
    el("label", {}, "The line to add to About you", box),
    el("small", {}, "The model is told this in all your chats. You can change it in Settings."),
  ];
  return ask(session, "Remember", parts, "Save", () => addToAboutYou(session, box.value.trim()));
}
