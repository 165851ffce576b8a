// What a person has typed and not sent, for each chat. It outlasts the tab, and their tabs share it.

/** @import { Session } from "./session.js" */
/** @import { Draft } from "./types.js" */
import { newChatId } from "./chat.js";
import { PersonalValues } from "./storage.js";

const BLANK = "new"; // Holds the id of the chat that New chat opens.

export class Drafts {
  #values;

  /** @param {Session} session */
  constructor(session) {
    this.#values = new PersonalValues(session.accounts.disk, `draft.${session.slot}.`, session.signal);
  }

  /**
   * @param {string} chat
   * @returns {Draft}
   */
  get(chat) {
    return { content: "", files: [], ...this.#values.get(chat) };
  }

  /**
   * @param {string} chat
   * @param {Partial<Draft>} changes
   */
  change(chat, changes) {
    const { content, files, picks, edit, refusal } = { ...this.get(chat), ...changes };
    const isEmpty = !(content || files.length || picks || edit || refusal);
    this.#values.set(chat, isEmpty ? null : { content, files, picks, edit, refusal });
  }

  /** @param {string} chat */
  discard(chat) {
    this.#values.set(chat, null);
  }

  /** @param {string} chat */
  hasText(chat) {
    const { content, files, edit } = this.get(chat);
    return Boolean(content.trim() || files.length || edit);
  }

  /** The ids of the chats that have a draft, but for New chat. */
  chats() {
    return this.#values.names().filter((name) => name !== BLANK && !this.isBlank(name) && this.hasText(name));
  }

  /**
   * A new chat has its id from the start, so that its draft and files survive a reload.
   * @returns {string}
   */
  blankChat() {
    if (!this.#values.get(BLANK)) this.#values.set(BLANK, newChatId(false));
    return this.#values.get(BLANK);
  }

  /** @param {string} chat */
  isBlank(chat) {
    return this.#values.get(BLANK) === chat;
  }

  /** @param {string} chat */
  noLongerBlank(chat) {
    if (this.isBlank(chat)) this.#values.set(BLANK, newChatId(false));
  }
}
