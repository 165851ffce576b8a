// The one stream from the server. It tells of the chat on show and of all else that changes, and finds its
// way back when it is cut.

/** @import { Chat } from "./chat.js" */
/** @import { Session } from "./session.js" */
/** @import { Status, StoredChat } from "./types.js" */
import { isShutOut } from "./api.js";
import { pendingIn } from "./asking.js";
import { newChatId } from "./chat.js";
import { asFailure, lostConnection } from "./failures.js";

/**
 * @typedef {object} Update
 * @property {StoredChat | null} [chat]
 * @property {string} [content]
 * @property {string} [reasoning]
 * @property {Status} [status]
 * @property {boolean} [me]
 * @property {boolean} [list]
 */

export class Connection {
  #session;
  #newest = new AbortController();
  /** @type {AbortController | null} It stays open until the newest has begun, so no change falls between. */
  #live = null;
  /** Called when only the answer that is being written has changed. */
  onProgress = () => {};

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    const reconnect = () => {
      this.#live?.abort();
      this.#live = null;
      this.restart();
    };
    session.listen(document, "visibilitychange", reconnect);
    session.listen(window, "online", reconnect);
  }

  get isLive() {
    return this.#live !== null;
  }

  /** A hidden tab has no stream, since browsers allow only six connections to a server. */
  restart() {
    if (this.#newest !== this.#live) this.#newest.abort();
    this.#newest = new AbortController();
    if (!document.hidden) this.#follow(this.#session.chat, this.#newest);
  }

  /**
   * @param {Chat} chat
   * @param {AbortController} stream
   */
  async #follow(chat, stream) {
    const session = this.#session;
    const { api } = session;
    const { signal } = stream;
    const path = `/chats/${chat.local ? newChatId(true) : chat.id}/events`;
    for (let failures = 0; stream === this.#newest; failures++) {
      try {
        for await (const update of api.events(await api.request("GET", path, undefined, { signal }))) {
          if (signal.aborted) return;
          failures = 0;
          if (this.#live !== stream) this.#begin(stream);
          this.#take(chat, update);
        }
        throw lostConnection();
      } catch (error) {
        if (signal.aborted) return;
        const failure = asFailure(error);
        if (this.#live !== stream) this.#live?.abort();
        this.#live = null;
        // One failure is often only a blink, and the next try succeeds.
        if (failures && !isShutOut(failure)) session.notify("connection", `${failure.message} Trying again…`);
        await api.pause(Math.min(0.3 + failures, 5), signal);
      }
    }
  }

  /** @param {AbortController} stream */
  #begin(stream) {
    const session = this.#session;
    const earlier = this.#live;
    this.#live = stream;
    if (earlier) return earlier.abort();
    // Anything may have changed while there was no stream.
    session.notify("connection");
    session.refresh();
    session.list.refresh();
    session.outbox.hurry();
  }

  /**
   * @param {Chat} chat
   * @param {Update} update
   */
  #take(chat, update) {
    const session = this.#session;
    if (update.me) session.refresh();
    if (update.list) session.list.refresh();
    if (chat !== session.chat || chat.local) return;
    chat.status = update.status ?? chat.status;
    if (update.chat !== undefined) return this.#takeChat(chat, update.chat);
    if (!update.status || !chat.writing) return;
    chat.writing.content += update.content;
    chat.writing.reasoning += update.reasoning;
    this.onProgress();
  }

  /**
   * @param {Chat} chat
   * @param {StoredChat | null} stored
   */
  #takeChat(chat, stored) {
    const session = this.#session;
    const { drafts } = session;
    const wasDeleted = !stored && !chat.isEmpty;
    const isUnknown = !stored && !chat.loaded;
    if (wasDeleted) chat.arriving = null;
    if (chat.writing && !stored?.writing) session.refreshRules();
    if (stored && drafts.isBlank(chat.id)) {
      // A message of this chat's has arrived that this browser no longer knew of.
      drafts.noLongerBlank(chat.id);
      if (!location.hash.startsWith("#chat=")) return session.navigate();
    }
    chat.take(stored, drafts.get(chat.id).edit?.id);
    if (wasDeleted || isUnknown) this.#afterLoss(chat, wasDeleted);
    session.changed();
  }

  /**
   * An address may name a chat that the server does not have. It stays open if this browser has text for it.
   * @param {Chat} chat
   * @param {boolean} wasDeleted
   */
  #afterLoss(chat, wasDeleted) {
    const session = this.#session;
    const { drafts } = session;
    const { content, edit } = drafts.get(chat.id);
    if (wasDeleted || edit) {
      const typed = [edit?.content, content].filter(Boolean).join("\n\n");
      drafts.change(chat.id, { content: typed, files: [], edit: undefined });
    }
    if (drafts.hasText(chat.id) || pendingIn(session)) {
      chat.wasDeleted ||= wasDeleted;
      return;
    }
    session.goTo(chat.temporary ? "#temporary" : "");
    if (chat.temporary) session.tell("gone", "That temporary chat has ended. This is a new one.");
  }
}
