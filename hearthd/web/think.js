// The Think switch: whether a chat's model reasons before it answers.

import { account } from "./accounts.js";
import { announce } from "./connection.js";
import { $ } from "./dom.js";
import { currentModel } from "./picker.js";
import { recall, remember } from "./storage.js";

/** @typedef {import("./chat.js").Chat & { id: string, local: boolean, temporary: boolean }} Chat */
/** @typedef {{ thinking_switch: boolean, thinks_first: boolean }} Model */

/** @type {{ name: string, think: boolean } | null} */
let picked = null;

// A pick holds until the chat's next answer, which then carries it to every device.
const pickName = (/** @type {Chat} */ chat) => `draft.${account.slot}.think.${chat.id}.${chat.leaf}`;

/**
 * Undefined until someone has set the switch in this chat.
 * @param {Chat} chat
 * @returns {boolean | undefined}
 */
export function thinkSetting(chat) {
  if (picked?.name !== pickName(chat)) picked = recall("sessionStorage", pickName(chat));
  const lastAnswer = chat.path().findLast(({ role }) => role === "assistant");
  return picked?.think ?? lastAnswer?.think;
}

/** @param {Chat} chat */
export function showThink(chat) {
  const model = /** @type {Model | undefined} */ (currentModel());
  const isOn = thinkSetting(chat) ?? Boolean(model?.thinks_first);
  const button = $("#think");
  button.hidden = chat.local || !model?.thinking_switch;
  button.ariaPressed = String(isOn);
  button.onclick = () => {
    picked = { name: pickName(chat), think: !isOn };
    if (!chat.temporary) remember("sessionStorage", picked.name, picked);
    announce("model"); // The prompt changes as it would with another model.
  };
}
