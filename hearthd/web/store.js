// Chats in IndexedDB. Each message is a record of its own, written only by the tab that made it,
// and a chat's record is read and changed in one transaction. So tabs cannot overwrite each other.

import { storageFailed } from "./notices.js";

const VERSION = 1;

export const otherTabs = new BroadcastChannel("hearthd");

let database;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("hearthd", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["chat", "id"] });
  };
  const opened = await result(request);
  opened.onclose = opened.onversionchange = () => {
    opened.close();
    database = null;
  };
  return opened;
}

// On failure it tells the user and gives undefined, so that chatting can go on unsaved.
async function transact(mode, work) {
  try {
    const transaction = (await (database ??= open())).transaction(["chats", "messages"], mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = [transaction.objectStore("chats"), transaction.objectStore("messages")];
    return (await Promise.all([work(...stores), ended]))[0];
  } catch (error) {
    database = null;
    storageFailed(error);
  }
}

async function write(work) {
  const value = await transact("readwrite", work);
  otherTabs.postMessage(null);
  return value;
}

const within = (id) => IDBKeyRange.bound([id], [id, []]);

export async function listChats() {
  const all = await transact("readonly", (chats) => result(chats.getAll()));
  return (all ?? []).sort((a, b) => b.updated - a.updated);
}

// Gives null if there is no such chat.
export const readChat = (id) =>
  transact("readonly", async (chats, messages) => {
    const chat = await result(chats.get(id));
    const all = await result(messages.getAll(within(id)));
    return chat ? { ...chat, messages: all.sort((a, b) => a.created - b.created) } : null;
  });

export const changeChat = (id, changes) =>
  write(async (chats) => {
    const chat = await result(chats.get(id));
    if (chat) chats.put({ ...chat, ...changes });
  });

// An answer that is still arriving must not bring a deleted chat back.
export const saveMessage = (message) =>
  write(async (chats, messages) => {
    if (await result(chats.getKey(message.chat))) messages.put(message);
  });

export const deleteChat = (id) =>
  write((chats, messages) => {
    chats.delete(id);
    messages.delete(within(id));
  });

// Adds what is missing and replaces nothing. Gives the number of chats that gained something.
export const addChats = (list) =>
  write(async (chats, messages) => {
    let gained = 0;
    for (const { messages: incoming, ...chat } of list) {
      if (!(await result(chats.getKey(chat.id)))) chats.put(chat);
      const known = new Set((await result(messages.getAllKeys(within(chat.id)))).map(([, id]) => id));
      const fresh = incoming.filter((message) => !known.has(message.id));
      for (const message of fresh) messages.put({ ...message, chat: chat.id });
      if (fresh.length) gained += 1;
    }
    return gained;
  });
