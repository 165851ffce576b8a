// The chats that release 1.0 kept in this browser. They stay there until someone asks to move them.

/** @import { Session } from "./session.js" */
/** @import { Message } from "./types.js" */
import { clean, saveFile, sendChat } from "./backup.js";
import { ask, checkbox } from "./dialogs.js";
import { button, counted, el } from "./dom.js";
import { openPeople } from "./people.js";

/** @typedef {{ id: string, title: string, leaf: string, updated: number, messages: Message[] }} LocalChat */

/**
 * @param {IDBRequest} request
 * @returns {Promise<any>}
 */
const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/**
 * Gives null where the browser has no such database, and makes none.
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(chats: IDBObjectStore, messages: IDBObjectStore) => Promise<T>} work
 */
async function transact(mode, work) {
  const request = indexedDB.open("hearthd");
  request.onupgradeneeded = () => request.transaction?.abort();
  const database = await result(request).catch((error) =>
    error.name === "AbortError" ? null : Promise.reject(error),
  );
  if (!database) return null;
  try {
    const transaction = database.transaction(["chats", "messages"], mode);
    return await work(transaction.objectStore("chats"), transaction.objectStore("messages"));
  } finally {
    database.close();
  }
}

/**
 * @param {IDBObjectStore} chatStore
 * @param {IDBObjectStore} messageStore
 */
async function readAll(chatStore, messageStore) {
  /** @type {Map<string, LocalChat>} */
  const chats = new Map();
  for (const chat of await result(chatStore.getAll())) chats.set(chat.id, { ...chat, messages: [] });
  /** @type {(Message & { chat: string })[]} */
  const messages = await result(messageStore.getAll());
  for (const message of messages.sort((a, b) => a.created - b.created)) {
    const earlier = chats.get(message.chat)?.messages ?? [];
    // A message that could not be saved left its children without a parent.
    const hasParent = earlier.some(({ id }) => id === message.parent);
    earlier.push({ ...message, parent: hasParent ? message.parent : null });
  }
  return [...chats.values()].filter((chat) => chat.messages.length).sort((a, b) => b.updated - a.updated);
}

/**
 * As the server's search does.
 * @param {string} text
 */
const fold = (text) =>
  text
    .normalize("NFKD")
    .replace(/[\p{M}'‘’ʼ]/gu, "")
    .toLowerCase()
    .replace(/[łøđħŧı]/g, (letter) => "lodhti"["łøđħŧı".indexOf(letter)]);

export class LocalChats {
  #session;
  /** @type {{ chat: LocalChat, text: string }[]} */
  #all = [];
  #otherTabs = new BroadcastChannel("hearthd.local-chats");

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.#otherTabs.onmessage = async () => {
      await session.api.guard(this.read());
      if (session.chat.local) session.navigate();
    };
    session.signal.addEventListener("abort", () => this.#otherTabs.close());
  }

  /** They are read at once, so that searching them is quick. */
  async read() {
    const chats = await transact("readonly", readAll).catch((error) => {
      if (error.name !== "SecurityError")
        this.#session.tell("error", "The older chats in this browser cannot be read just now.");
    });
    const textOf = (/** @type {LocalChat} */ chat) =>
      [chat.title, ...chat.messages.map(({ content }) => content)].join("\n");
    this.#all = (chats ?? []).map((chat) => ({ chat, text: fold(textOf(chat)) }));
    this.#session.changed();
  }

  /** @param {string} query */
  matching(query) {
    const words = fold(query).split(/\s+/);
    return this.#all.filter(({ text }) => words.every((word) => text.includes(word))).map(({ chat }) => chat);
  }

  /** @param {string} id */
  find(id) {
    return this.#all.find(({ chat }) => chat.id === id)?.chat;
  }

  /** @param {string} id */
  async remove(id) {
    const removing = transact("readwrite", (chats, messages) => {
      chats.delete(id);
      return result(messages.delete(IDBKeyRange.bound([id], [id, []])));
    });
    await this.#session.api.guard(removing);
    this.#all = this.#all.filter(({ chat }) => chat.id !== id);
    this.#otherTabs.postMessage(id);
    this.#session.changed();
  }

  #oldPreferences() {
    const { system, temperature, length } = this.#session.accounts.disk.get("settings") ?? {};
    const given = Object.entries({ system, temperature, length }).filter(([, value]) => value || value === 0);
    return given.length ? Object.fromEntries(given) : null;
  }

  offerToMove() {
    const session = this.#session;
    const { accounts, chat, me } = session;
    if (chat.local) {
      const text =
        "This chat is kept only in this browser. To go on with it, move it to your chats on the server.";
      return session.notify(
        "local",
        text,
        button("Move", () => this.openMove(session.chat.id), "primary"),
      );
    }
    const asked = `asked.${session.slot}`;
    const hasAny = this.#all.length || this.#oldPreferences();
    if (!hasAny || !session.canStore || accounts.disk.get(asked)) return session.notify("local");
    const answered = () => {
      accounts.disk.set(asked, true);
      session.changed();
    };
    const choose = button("Choose…", () => {
      answered();
      this.openMove();
    });
    const what = this.#all.length ? counted(this.#all.length, "chat") : "settings";
    const text = `This browser has ${what} from before. Move them to ${me.name}?`;
    session.notify("local", text, choose, button("Not now", answered));
  }

  /**
   * On a shared device they may be several people's, so each can be left out.
   * @param {string} [only] An id.
   */
  openMove(only) {
    const session = this.#session;
    if (!session.canStore) return openPeople(session);
    const { name } = session.me;
    const chats = this.matching("").filter(({ id }) => !only || id === only);
    const preferences = !only && this.#oldPreferences();
    const boxes = chats.map((chat) => checkbox(chat.title, "", true));
    const exportCopy = () => saveFile(chats.map((chat) => JSON.stringify(clean(chat))));
    const text = `What you move appears on all of ${name}’s devices, and leaves this browser. Untick whatever is someone else’s.`;
    const parts = [
      el("p", {}, text),
      chats.length && el("div", { className: "choices" }, ...boxes),
      preferences &&
        checkbox("This browser’s system prompt, temperature and output length", "preferences", !chats.length),
      chats.length && button("Export a copy first", exportCopy),
    ];
    ask(session, `Move to ${name}?`, parts, "Move", async (fields) => {
      for (const chat of chats.filter((_, at) => boxes[at].firstChild.checked)) await this.#move(chat);
      if (!preferences || !fields.preferences.checked) return;
      await session.api.call("PATCH", "/me/preferences", preferences);
      session.accounts.disk.set("settings", null);
      session.changed();
    });
  }

  /** @param {LocalChat} chat */
  async #move(chat) {
    const session = this.#session;
    if (!this.find(chat.id)) return; // Another tab has moved it meanwhile.
    await sendChat(session.api, clean(chat));
    await this.remove(chat.id);
    if (session.chat.local && session.chat.id === chat.id)
      session.goTo(`#chat=${encodeURIComponent(chat.id)}`);
  }
}
