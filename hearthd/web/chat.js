// One conversation: a tree of messages. Editing and regenerating add a branch, so nothing is lost.

/** @import { Entry, Message, Status, StoredChat } from "./types.js" */
import { newId, TEMPORARY } from "./storage.js";

// The server leaves out what is empty.
const BLANK = { parent: null, content: "", reasoning: "", files: [], state: "done", created: 0 };

export const newChatId = (/** @type {boolean} */ temporary) => (temporary ? TEMPORARY : "") + newId();

export class Chat {
  /** @type {Map<string | null, Message>} */
  #messages = new Map();
  /** @type {Map<string | null, Message[]>} */
  #children = new Map();
  /** @type {string | null} */
  #storedLeaf = null;
  /** @type {string | null} The last message of the branch on show. */
  leaf = null;
  /** @type {Message | null} The message that the server is writing. */
  writing = null;
  /** @type {Status | null} */
  status = null;
  /** @type {Message | null} On any branch. */
  newestAnswer = null;
  /** @type {Entry | null} What the server has just taken, and has not shown yet. */
  arriving = null;
  title = "";
  wasDeleted = false; // While it was on show.
  unsaved = ""; // Why the server could not save the last answer.

  /**
   * @param {string} id
   * @param {{ local?: boolean, isNew?: boolean }} kind A `local` chat is one that release 1.0 left in this
   * browser. It can only be read.
   */
  constructor(id, { local = false, isNew = false } = {}) {
    this.id = id;
    this.url = `/chats/${id}`;
    this.local = local;
    this.temporary = id.startsWith(TEMPORARY) && !local;
    this.isNew = isNew;
    this.loaded = isNew;
  }

  get isEmpty() {
    return !this.#messages.size;
  }

  /** @param {string | null} id */
  has(id) {
    return this.#messages.has(id);
  }

  /** @param {string | null} id */
  message(id) {
    return this.#messages.get(id);
  }

  /**
   * @param {StoredChat | null} stored
   * @param {string} [edited] The id of a message that is being edited, which must stay in sight.
   */
  take(stored, edited) {
    this.#messages = new Map();
    this.#children = new Map();
    this.newestAnswer = null;
    for (const sent of stored?.messages ?? []) this.#add({ ...BLANK, ...sent });
    const storedLeaf = stored?.leaf ?? null;
    if (storedLeaf !== this.#storedLeaf || !this.has(this.leaf)) {
      this.leaf = storedLeaf;
      this.#storedLeaf = storedLeaf;
    }
    if (!this.has(this.leaf)) this.leaf = this.#latestBelow(null);
    if (edited && this.has(edited) && !this.shows(edited)) this.leaf = this.#latestBelow(edited);
    if (this.has(this.arriving?.body.id)) this.arriving = null;
    this.title = stored?.title ?? "";
    this.writing = this.#messages.get(stored?.writing ?? null) ?? null;
    this.unsaved = stored?.unsaved ?? "";
    this.loaded = true;
  }

  /** @param {Message} message */
  #add(message) {
    this.#messages.set(message.id, message);
    this.#children.set(message.parent, [...this.versions(message), message]);
    const isNewest = message.created >= (this.newestAnswer?.created ?? 0);
    if (message.role === "assistant" && isNewest) this.newestAnswer = message;
  }

  path(end = this.leaf) {
    const path = [];
    for (let message = this.message(end); message; message = this.message(message.parent)) path.push(message);
    return path.reverse();
  }

  /** @param {string} id */
  shows(id) {
    return this.path().some((message) => message.id === id);
  }

  /** @param {Message} message */
  versions(message) {
    return this.#children.get(message.parent) ?? [];
  }

  /** @param {Message} message */
  choose(message) {
    this.leaf = this.#latestBelow(message.id);
  }

  /**
   * Where the conversation last went on, whichever versions lead there.
   * @param {string | null} start
   */
  #latestBelow(start) {
    const times = new Map([[start, -1]]);
    let latest = start;
    // Parents come before their children.
    for (const { id, parent, created } of this.#messages.values()) {
      const parentTime = times.get(parent);
      if (parentTime === undefined) continue;
      const time = Math.max(created, parentTime);
      times.set(id, time);
      if (time >= (times.get(latest) ?? -1)) latest = id;
    }
    return latest;
  }
}
