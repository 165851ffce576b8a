// What the person has sent and the server has not stored yet: a message, a Stop, a rename or a pin.
// An entry outlasts the tab, and any of the person's tabs may deliver it. The server takes each only once.

/** @import { Failure } from "./failures.js" */
/** @import { Session } from "./session.js" */
/** @import { Entry } from "./types.js" */
import { isShutOut } from "./api.js";
import { asFailure, PASSING } from "./failures.js";
import { PersonalValues } from "./storage.js";

const nameOf = (/** @type {Entry} */ entry) => `${entry.chat}.${entry.name}`;

export class Outbox {
  #session;
  #values;
  /** @type {Map<string, AbortController>} For each chat that is being served, what cuts its pause short. */
  #serving = new Map();
  /** @type {Map<string, string>} Why a chat's first entry has to wait. */
  delays = new Map();

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.#values = new PersonalValues(session.accounts.disk, `outbox.${session.slot}.`, session.signal);
  }

  /** @returns {Entry[]} The oldest first. */
  get all() {
    const entries = this.#values.names().map((name) => this.#values.get(name));
    return entries.filter((entry) => entry?.version === 1).sort((a, b) => a.time - b.time);
  }

  /** @param {string} chat */
  of(chat) {
    return this.all.filter((entry) => entry.chat === chat);
  }

  /**
   * The changes to a chat's title or pin that the server does not show yet.
   * @param {string} chat
   * @returns {{ title?: string, pinned?: boolean }}
   */
  changesTo(chat) {
    const changes = this.of(chat).filter(({ kind }) => kind === "change");
    return Object.assign({}, ...changes.map(({ body }) => body));
  }

  /** @param {Omit<Entry, "version" | "time">} fields */
  add(fields) {
    const time = Math.max(Date.now(), (this.all.at(-1)?.time ?? 0) + 1);
    /** @type {Entry} */
    const entry = { ...fields, version: 1, time };
    this.#values.set(nameOf(entry), entry);
    this.deliver();
    this.#session.changed();
  }

  /**
   * A later change of the same field takes the place of this one, so two tabs cannot send them out of order.
   * @param {string} chat
   * @param {"title" | "pinned" | "leaf"} field
   * @param {unknown} value
   */
  change(chat, field, value) {
    this.add({ kind: "change", chat, name: field, body: { [field]: value } });
  }

  /**
   * Takes a message out, and gives its text back to the person.
   * @param {Entry} entry
   * @param {string} [refusal]
   */
  takeBack(entry, refusal) {
    if (!this.#holds(entry)) return;
    const { drafts } = this.#session;
    const { chat, body, files = [], editOf } = entry;
    const typed = drafts.get(chat);
    if (editOf) {
      drafts.change(chat, { edit: { id: editOf, content: body.content, files } });
    } else if (body.question) {
      const others = typed.files.filter((file) => !files.some(({ id }) => id === file.id));
      const content = [body.content, typed.content].filter(Boolean).join("\n\n");
      drafts.change(chat, { content, files: [...files, ...others] });
    }
    drafts.change(chat, { refusal });
    this.#remove(entry);
    this.#serving.get(chat)?.abort();
  }

  /** @param {string} chat */
  discard(chat) {
    for (const entry of this.of(chat)) this.#remove(entry);
  }

  /** Each chat's entries go in order, and no chat waits for another. */
  deliver() {
    for (const { chat } of this.all) if (!this.#serving.has(chat)) this.#serve(chat);
  }

  /** For when the server is back. */
  hurry() {
    for (const pause of this.#serving.values()) pause.abort();
    this.deliver();
  }

  /** @param {string} chat */
  async #serve(chat) {
    for (let [entry] = this.of(chat); entry; [entry] = this.of(chat)) {
      const pause = new AbortController();
      this.#serving.set(chat, pause);
      const failure = await this.#attempt(entry).then(() => null, asFailure);
      const mustWait = failure && mayPass(failure) && this.#holds(entry);
      if (mustWait) this.delays.set(chat, failure.message);
      else this.delays.delete(chat);
      if (!failure) this.#delivered(entry);
      else if (!mustWait) this.#refused(entry, failure);
      this.#session.changed();
      if (mustWait) await this.#session.api.pause(failure.retryAfter, pause.signal);
    }
    this.#serving.delete(chat);
    if (this.delays.delete(chat)) this.#session.changed();
  }

  /** @param {Entry} entry */
  async #attempt(entry) {
    const { api } = this.#session;
    const url = `/chats/${entry.chat}`;
    if (entry.kind === "change") return api.call("PATCH", url, entry.body);
    if (entry.kind === "stop") {
      await api.call("POST", `${url}/stop`, entry.body);
      if (entry.takenBack && (await this.#hasArrived(entry.takenBack))) this.#removeCopy(entry.takenBack);
      return;
    }
    // Perhaps only the reply was lost. A repeat could then be refused, since the first counts against limits.
    if (entry.tried && (await this.#hasArrived(entry))) return;
    if (!this.#holds(entry)) return;
    this.#values.set(nameOf(entry), { ...entry, tried: true });
    await api.call("POST", `${url}/answers`, entry.body).catch(async (error) => {
      // Another tab may have delivered it at the same moment.
      if (mayPass(error) || !(await this.#hasArrived(entry))) throw error;
    });
  }

  /** @param {Entry} entry */
  async #hasArrived({ chat, body }) {
    const stored = await this.#session.api.call("GET", `/chats/${chat}`).catch((error) => {
      if (mayPass(error)) throw error;
    });
    const answer = stored?.messages.find((/** @type {{ id: string }} */ { id }) => id === body.id);
    if (!body.resume || !answer) return Boolean(answer);
    const length = (answer.content ?? "").length + (answer.reasoning ?? "").length;
    return stored.writing === body.id || length > body.length;
  }

  /**
   * For a message that was taken back, and had arrived after all. Text that has been changed since stays.
   * @param {Entry} entry
   */
  #removeCopy({ chat, body }) {
    const { drafts } = this.#session;
    const { content, files } = drafts.get(chat);
    if (content !== body.content) return;
    drafts.change(chat, { content: "", files: files.filter(({ id }) => !body.files.includes(id)) });
  }

  /** @param {Entry} entry */
  #delivered(entry) {
    if (!this.#holds(entry)) return;
    const { chat, list, voice } = this.#session;
    if (entry.kind === "change") list.apply(entry.chat, entry.body);
    if (entry.kind === "change" && entry.chat === chat.id) chat.title = entry.body.title ?? chat.title;
    if (entry.kind === "ask" && entry.chat === chat.id) {
      if (!chat.has(entry.body.id)) chat.arriving = entry;
      voice?.answerBegan(entry.body.id);
    }
    this.#remove(entry);
  }

  /**
   * @param {Entry} entry
   * @param {Failure} failure
   */
  #refused(entry, failure) {
    if (!this.#holds(entry)) return;
    const session = this.#session;
    if (entry.kind === "ask") {
      this.takeBack(entry, failure.message);
      if (entry.chat !== session.chat.id)
        session.tell("error", `A message was not sent, and is back in its chat. ${failure.message}`);
    } else {
      this.#remove(entry);
      if (failure.code !== "not_found") session.complain(failure);
    }
  }

  /**
   * False once the entry has been delivered, taken back or replaced, by this tab or another.
   * @param {Entry} entry
   */
  #holds(entry) {
    return this.#values.get(nameOf(entry))?.time === entry.time;
  }

  /** @param {Entry} entry */
  #remove(entry) {
    this.#values.set(nameOf(entry), null);
  }
}

/**
 * A refused key is no refusal of the entry: the session ends, and the entry waits for its person.
 * @param {Failure} failure
 */
const mayPass = (failure) => [...PASSING, "answer_running"].includes(failure.code) || isShutOut(failure);
