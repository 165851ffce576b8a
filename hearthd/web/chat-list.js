// A person's chats, as the server lists them and as the outbox will make them.

/** @import { Session } from "./session.js" */
/** @import { ListedChat } from "./types.js" */
import { oneAtATime } from "./api.js";
import { asFailure } from "./failures.js";
import { TEMPORARY } from "./storage.js";

const TITLE_CHARACTERS = 80;

export class ChatList {
  #session;
  /** @type {ListedChat[]} */
  stored = [];
  query = "";
  /** @type {string | null} The search that `stored` is the result of. */
  answered = null;
  hasFailed = false;

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.refresh = oneAtATime(() => this.#refresh());
  }

  /** @param {string} query */
  search(query) {
    this.query = query;
    return this.refresh();
  }

  /**
   * @param {string} chat
   * @param {Partial<ListedChat>} changes
   */
  apply(chat, changes) {
    this.stored = this.stored.map((listed) => (listed.id === chat ? { ...listed, ...changes } : listed));
  }

  /** Chats that only this browser has: their first message is waiting or came back, or they were deleted. */
  unsent() {
    const { drafts, outbox, chat: shown } = this.#session;
    if (this.answered !== "" || this.query) return [];
    const waiting = outbox.all.filter(({ chat, body }) => body.question && outbox.delays.has(chat));
    const texts = new Map(
      drafts.chats().map((id) => [id, drafts.get(id).content || drafts.get(id).edit?.content]),
    );
    for (const { chat, body } of waiting) texts.set(chat, body.content);
    if (!shown.isEmpty || shown.arriving) texts.delete(shown.id);
    return [...texts]
      .filter(([id]) => !id.startsWith(TEMPORARY) && !this.stored.some((listed) => listed.id === id))
      .map(([id, text]) => ({ id, title: text?.trim().slice(0, TITLE_CHARACTERS) || "Attachments" }));
  }

  async #refresh() {
    const { api, me } = this.#session;
    const { query } = this;
    try {
      if (me.key) this.stored = (await api.call("GET", `/chats?q=${encodeURIComponent(query)}`)).chats;
      this.answered = query;
      this.hasFailed = false;
    } catch (error) {
      this.hasFailed = true;
      // Without a stream, its return asks again.
      const isBlink = asFailure(error).code === "network" && this.#session.connection.isLive;
      if (isBlink) this.#session.after(2000, this.refresh);
    }
    this.#session.changed();
  }
}
