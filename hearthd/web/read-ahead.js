// While a message is being typed, the server reads what comes before it, so that the answer starts at once.

/** @import { Session } from "./session.js" */
import { isBusy, settingsOf } from "./asking.js";
import { asFailure } from "./failures.js";

const QUIET_MS = 400;
const LONG_TEXT = 500; // Less is read in a moment anyway.
const LONGEST_WORD = 40;

export class ReadAhead {
  #session;
  #timer = 0;
  #running = new AbortController();
  #sent = { facts: "", content: "" };
  hasRead = false;

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    session.watch(() => this.soon());
  }

  /** @param {boolean} isSpeaking The person has begun to say a message, so one is coming. */
  soon(isSpeaking = false) {
    clearTimeout(this.#timer);
    this.#timer = this.#session.after(isSpeaking ? 0 : QUIET_MS, () => this.#read());
  }

  /** The server ends the reading itself, once the answer has taken what it has read. */
  handOver() {
    this.#running = new AbortController();
    this.#stop();
  }

  #stop() {
    this.#running.abort();
    this.#sent = { facts: "", content: "" };
    this.#session.notify("draft");
  }

  async #read() {
    const session = this.#session;
    const { chat } = session;
    const draft = session.drafts.get(chat.id);
    const files = draft.files.filter(({ problem }) => !problem);
    const isComing = draft.content || files.length || session.voice?.isHearing;
    const mayRead = session.connection.isLive && chat.loaded && !chat.local && !isBusy(session);
    if (!isComing || !mayRead) return this.#stop();
    const { model, think, spoken } = settingsOf(session);
    const request = { parent: chat.leaf, model, think, spoken, files: files.map(({ id }) => id) };
    const facts = JSON.stringify([chat.id, request]);
    const content = settledText(draft.content);
    const gained = content.startsWith(this.#sent.content)
      ? content.length - this.#sent.content.length
      : Infinity;
    if (facts === this.#sent.facts && gained < LONG_TEXT / 2) return;
    this.#stop();
    this.#sent = { facts, content };
    this.#running = new AbortController();
    this.hasRead = true;
    const { signal } = this.#running;
    try {
      await session.api.call(
        "POST",
        `${chat.url}/read-ahead`,
        { ...request, content },
        { signal, seconds: 3600 },
      );
    } catch (error) {
      // Sending would fail in the same way, so say it now.
      if (asFailure(error).code !== "context_length_exceeded" || this.#sent.facts !== facts) return;
      const names = files.map(({ name }) => name).join(", ");
      session.notify("draft", `This is too long for the model${names && `, with ${names}`}. Shorten it.`);
    }
  }
}

/**
 * The text without its last word, which may still change.
 * @param {string} text
 */
function settledText(text) {
  if (text.length < LONG_TEXT) return "";
  return text.slice(0, -LONGEST_WORD) + text.slice(-LONGEST_WORD).replace(/\S+$/, "");
}
