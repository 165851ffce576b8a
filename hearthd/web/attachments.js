// Brings files into a draft: sends each to the server, and has it tried on the chat's model.

/** @import { Session } from "./session.js" */
/** @import { DraftFile } from "./types.js" */
import { choicesOf } from "./choices.js";
import { asFailure, PASSING } from "./failures.js";
import { MOST_FILES, scaledDown, upload } from "./files.js";
import { newId } from "./storage.js";

/** @typedef {{ chat: string, name: string, stopper: AbortController }} Upload */

const CHECK_PATIENCE_SECONDS = 5; // A long document may be sent while it is still being read.
const FILE_FAULTS = ["invalid_attachment", "unsupported_content", "not_found"];

export class Attachments {
  #session;
  /** @type {Set<Upload>} */
  #uploads = new Set();
  /** @type {Set<string>} */
  #checking = new Set();
  #queue = Promise.resolve(); // Files go up one at a time, so that they keep their order.

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    session.watch(() => this.#checkForModel());
  }

  /**
   * The uploads that are under way.
   * @param {string} chat
   */
  of(chat) {
    return [...this.#uploads].filter((each) => each.chat === chat);
  }

  /** @param {DraftFile} file */
  isChecking(file) {
    return this.#checking.has(file.id);
  }

  /** @param {File[]} picked */
  async add(picked) {
    const session = this.#session;
    const { id: chat, local } = session.chat;
    if (local) return;
    const room = Math.max(0, MOST_FILES - session.drafts.get(chat).files.length - this.of(chat).length);
    const extra = picked.slice(room).map(({ name }) => name);
    session.tell(
      "error",
      extra.length ? `A message holds ${MOST_FILES} files. Not attached: ${extra.join(", ")}.` : "",
    );
    const jobs = picked
      .slice(0, room)
      .map((file) => ({ chat, name: file.name, file, stopper: new AbortController() }));
    for (const job of jobs) this.#uploads.add(job);
    session.changed();
    for (const job of jobs) {
      this.#queue = this.#queue.then(async () => {
        await this.#upload(job, job.file);
        this.#uploads.delete(job);
        session.changed();
      });
    }
    await this.#queue;
  }

  /** @param {Upload} job */
  stop(job) {
    job.stopper.abort();
    this.#uploads.delete(job);
    this.#session.changed();
  }

  /** @param {string} chat */
  cancel(chat) {
    for (const job of this.of(chat)) this.stop(job);
  }

  /** @param {DraftFile} file */
  remove(file) {
    const { api, chat, drafts } = this.#session;
    drafts.change(chat.id, { files: drafts.get(chat.id).files.filter(({ id }) => id !== file.id) });
    // The server clears away whatever this misses.
    if (file.size) api.call("DELETE", `${chat.url}/files/${file.id}`).catch(asFailure);
    this.#session.changed();
  }

  /**
   * @param {Upload} job
   * @param {File} picked
   */
  async #upload({ chat, name, stopper }, picked) {
    const { api, drafts } = this.#session;
    /** @type {DraftFile} */
    let file;
    try {
      file = await upload(api, `/chats/${chat}`, await scaledDown(picked), name, stopper.signal);
      const checking = this.#check(chat, file).then((found) => Object.assign(file, found));
      await Promise.race([checking, api.pause(CHECK_PATIENCE_SECONDS)]);
    } catch (error) {
      // The server does not have it, so its chip has no size.
      file = { id: newId(), name, picture: false, size: 0, problem: /** @type {Error} */ (error).message };
    }
    const { files } = drafts.get(chat);
    const isNew = !files.some(({ id }) => id === file.id);
    if (isNew && !stopper.signal.aborted) drafts.change(chat, { files: [...files, file] });
  }

  /** What one model cannot take, another may. */
  #checkForModel() {
    const { chat, drafts, connection } = this.#session;
    const { model } = choicesOf(this.#session);
    if (!model || !connection.isLive || this.#checking.size) return;
    const unchecked = drafts.get(chat.id).files.find((file) => file.size && file.checkedFor !== model.id);
    if (unchecked) this.#check(chat.id, unchecked);
  }

  /**
   * @param {string} chat
   * @param {DraftFile} file
   */
  async #check(chat, file) {
    const session = this.#session;
    const { api, drafts } = session;
    const model = choicesOf(session).model?.id;
    const path = `/chats/${chat}/files/${file.id}/check`;
    /** @type {Partial<DraftFile>} */
    const found = { checkedFor: model, problem: undefined, unread: undefined };
    this.#checking.add(file.id);
    try {
      const check = () => api.call("POST", path, { model }, { seconds: 3600 });
      found.unread = (await api.persist(check, undefined, PASSING)).unread;
    } catch (error) {
      const { code, message } = asFailure(error);
      if (FILE_FAULTS.includes(code)) found.problem = message;
    }
    this.#checking.delete(file.id);
    const files = drafts.get(chat).files.map((each) => (each.id === file.id ? { ...each, ...found } : each));
    drafts.change(chat, { files });
    session.changed();
    return found;
  }
}
