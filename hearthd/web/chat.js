// One conversation: a tree of messages. Editing and regenerating add a branch, so nothing is lost.

import { newId } from "./storage.js";

const TEMPORARY = "temp-";
// The server leaves out what is empty.
const BLANK = { parent: null, content: "", reasoning: "", files: [], state: "done", created: 0 };

export const newChatId = (temporary) => (temporary ? TEMPORARY : "") + newId();

export class Chat {
  #messages = new Map();
  #storedLeaf = null;
  title = "";
  leaf = null; // The last message of the branch on show.
  writing = null; // The message that the server is writing.
  unsaved = ""; // Why the server could not save the last answer.
  loaded = false;

  // A `local` chat is one that release 1.0 left in this browser. It can only be read.
  constructor(id, local = false) {
    Object.assign(this, { id, local, temporary: id.startsWith(TEMPORARY) && !local });
  }

  get url() {
    return `/chats/${this.id}`;
  }

  has(id) {
    return this.#messages.has(id);
  }

  // `keepBranch` is for while a message is being edited, which another device must not take away.
  take(stored, { keepBranch = false } = {}) {
    this.#messages = new Map(
      (stored?.messages ?? []).map((message) => [message.id, { ...BLANK, ...message }]),
    );
    if ((stored?.leaf !== this.#storedLeaf && !keepBranch) || !this.has(this.leaf))
      this.leaf = this.#storedLeaf = stored?.leaf;
    if (!this.has(this.leaf)) this.leaf = this.#latestBelow(null);
    this.title = stored?.title ?? "";
    this.writing = this.#messages.get(stored?.writing) ?? null;
    this.unsaved = stored?.unsaved ?? "";
    this.loaded = true;
  }

  path(id = this.leaf) {
    const path = [];
    for (let message = this.#messages.get(id); message; message = this.#messages.get(message.parent)) {
      path.push(message);
    }
    return path.reverse();
  }

  versions(message) {
    return [...this.#messages.values()].filter(({ parent }) => parent === message.parent);
  }

  choose(message) {
    this.leaf = this.#latestBelow(message.id);
  }

  // Where the conversation last went on, whichever versions lead there. Parents come before their children.
  #latestBelow(id) {
    const below = new Map([[id, -1]]);
    for (const message of this.#messages.values()) {
      if (!below.has(message.parent)) continue;
      below.set(message.id, Math.max(message.created, below.get(message.parent)));
      if (below.get(message.id) >= below.get(id)) id = message.id;
    }
    return id;
  }
}
