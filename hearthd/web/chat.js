// One conversation: a tree of messages. Editing and regenerating add a branch, so nothing is lost.

import * as store from "./store.js";

// crypto.randomUUID is missing over plain HTTP.
const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join(
    "",
  );

export class Chat {
  #messages = new Map();
  #own = new Set(); // Written here, so the stored copy is never newer.
  title = "";
  leaf = null; // The last message of the branch on show.

  constructor(id = newId()) {
    this.id = id;
  }

  // Takes in what other tabs have added. False if the chat has been deleted.
  async refresh() {
    const stored = await store.readChat(this.id);
    if (!stored) return stored === undefined;
    this.title = stored.title;
    for (const message of stored.messages) {
      if (!this.#own.has(message.id)) this.#messages.set(message.id, message);
    }
    const start = this.leaf ?? stored.leaf;
    this.leaf = this.#newestBelow(this.#messages.has(start) ? start : null);
    return true;
  }

  path(id = this.leaf) {
    const path = [];
    for (let message = this.#messages.get(id); message; message = this.#messages.get(message.parent)) {
      path.push(message);
    }
    return path.reverse();
  }

  // The message and its alternatives. An unfinished answer that a later one carries on is not one.
  versions(message) {
    const all = this.#children(message.parent);
    const carriedOn = (old, at) =>
      old.role === "assistant" &&
      old.state !== "done" &&
      all.slice(at + 1).some((later) => later.content.startsWith(old.content)) &&
      !this.#children(old.id).length;
    return all.filter((other, at) => other === message || !carriedOn(other, at));
  }

  choose(message) {
    this.leaf = this.#newestBelow(message.id);
    store.changeChat(this.id, { leaf: this.leaf });
  }

  add(parent, fields) {
    // Rising even if the clock is set back, so that a parent always sorts before its children.
    const created = [...this.#messages.values()].reduce(
      (time, old) => Math.max(time, old.created + 1),
      Date.now(),
    );
    const message = { chat: this.id, id: newId(), parent, created, ...fields };
    if (!this.#messages.size) {
      this.title = [...message.content.trim().replace(/\s+/g, " ")].slice(0, 80).join("");
      store.addChats([{ id: this.id, title: this.title, updated: created, messages: [] }]);
    }
    this.#messages.set(message.id, message);
    this.#own.add(message.id);
    this.leaf = message.id;
    store.saveMessage(message);
    store.changeChat(this.id, { leaf: this.leaf, updated: created });
    return message;
  }

  #children(id) {
    const children = [...this.#messages.values()].filter((message) => message.parent === id);
    return children.sort((a, b) => a.created - b.created);
  }

  #newestBelow(id) {
    for (let child; (child = this.#children(id).at(-1));) id = child.id;
    return id;
  }
}
