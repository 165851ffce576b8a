// The chats that release 1.0 kept in this browser. They stay there until someone asks to move them.

import { account } from "./accounts.js";
import { call } from "./api.js";
import { clean, saveFile, sendChat } from "./backup.js";
import { announce, canStore, connection } from "./connection.js";
import { ask, checkbox } from "./dialogs.js";
import { button, counted, el } from "./dom.js";
import { complain, notify } from "./notices.js";
import { recall, remember } from "./storage.js";

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// Gives `none` where the browser has no such database, and makes none.
async function transact(mode, none, work) {
  const request = indexedDB.open("hearthd");
  request.onupgradeneeded = () => request.transaction.abort();
  const database = await result(request).catch((error) =>
    error.name === "AbortError" ? null : Promise.reject(error),
  );
  if (!database) return none;
  try {
    const transaction = database.transaction(["chats", "messages"], mode);
    return await work(transaction.objectStore("chats"), transaction.objectStore("messages"));
  } finally {
    database.close();
  }
}

let everything;

const otherTabs = new BroadcastChannel("hearthd.local-chats");
otherTabs.onmessage = () => {
  everything = undefined;
  announce("local-chats");
};

// Read once, in one transaction, so that searching them is quick.
function readAll() {
  return (everything ??= transact("readonly", [], async (chats, messages) => {
    const byId = new Map((await result(chats.getAll())).map((chat) => [chat.id, { ...chat, messages: [] }]));
    for (const message of (await result(messages.getAll())).sort((a, b) => a.created - b.created)) {
      const earlier = byId.get(message.chat)?.messages;
      // A message that could not be saved left its children without a parent.
      earlier?.push({
        ...message,
        parent: earlier.some(({ id }) => id === message.parent) ? message.parent : null,
      });
    }
    return [...byId.values()].filter((chat) => chat.messages.length).sort((a, b) => b.updated - a.updated);
  }).catch((error) => {
    if (error.name !== "SecurityError")
      complain(new Error("The older chats in this browser cannot be read just now."));
    return [];
  }));
}

const fold = (text) =>
  text
    .normalize("NFKD")
    .replace(/[\p{M}'‘’ʼ]/gu, "")
    .toLowerCase()
    .replace(/[łøđħŧı]/g, (letter) => "lodhti"["łøđħŧı".indexOf(letter)]); // As the server's search does.

export async function listLocalChats(query) {
  const words = fold(query).split(/\s+/).filter(Boolean);
  const textOf = (chat) =>
    (chat.text ??= fold([chat.title, ...chat.messages.map(({ content }) => content)].join("\n")));
  return (await readAll()).filter((chat) => words.every((word) => textOf(chat).includes(word)));
}

export const readLocalChat = async (id) => (await readAll()).find((chat) => chat.id === id);

export async function deleteLocalChat(id) {
  await transact("readwrite", null, (chats, messages) => {
    chats.delete(id);
    return result(messages.delete(IDBKeyRange.bound([id], [id, []])));
  });
  everything = everything.then((all) => all.filter((chat) => chat.id !== id));
  otherTabs.postMessage(id);
}

export function oldPreferences() {
  const { system, temperature, length } = recall("localStorage", "settings") ?? {};
  const given = Object.entries({ system, temperature, length }).filter(([, value]) => value || value === 0);
  return given.length ? Object.fromEntries(given) : null;
}

// On a shared device they may be several people's, so each can be left out.
export async function openMove(only) {
  if (!connection.me?.key || !canStore()) return announce("sign-in");
  const { name } = connection.me;
  const chats = (await readAll()).filter(({ id }) => !only || id === only);
  const preferences = !only && oldPreferences();
  const boxes = chats.map((chat) => checkbox(chat.title, "", true));
  const parts = [
    el(
      "p",
      {},
      `What you move appears on all of ${name}’s devices, and leaves this browser. Untick whatever is someone else’s.`,
    ),
    chats.length && el("div", { className: "choices" }, ...boxes),
    preferences &&
      checkbox("This browser’s system prompt, temperature and output length", "preferences", !chats.length),
    chats.length &&
      button("Export a copy first", () => saveFile(chats.map((chat) => JSON.stringify(clean(chat))))),
  ];
  await ask(`Move to ${name}?`, parts, "Move", async (fields) => {
    for (const chat of chats.filter((_, at) => boxes[at].firstChild.checked)) {
      if (!(await readLocalChat(chat.id))) continue; // Another tab has moved it meanwhile.
      await sendChat(clean(chat));
      await deleteLocalChat(chat.id);
      if (location.hash === `#local=${encodeURIComponent(chat.id)}`)
        location.replace(`#chat=${encodeURIComponent(chat.id)}`);
    }
    if (!fields.preferences?.checked) return;
    await call("PATCH", "/me/preferences", preferences);
    remember("localStorage", "settings", null);
    notify("local");
  });
  announce("chats");
}

export async function offerToMove(shown) {
  const asked = `asked.${account.slot}`;
  if (shown.local) {
    const text =
      "This chat is kept only in this browser. To go on with it, move it to your chats on the server.";
    return notify(
      "local",
      text,
      button("Move", () => openMove(shown.id), "primary"),
    );
  }
  notify("local");
  const count = (await readAll()).length;
  if (!connection.me?.key || !canStore() || recall("localStorage", asked) || !(count || oldPreferences()))
    return;
  const answered = () => {
    remember("localStorage", asked, true);
    notify("local");
  };
  const what = count ? counted(count, "chat") : "settings";
  const choose = button("Choose…", () => (answered(), openMove()));
  notify(
    "local",
    `This browser has ${what} from before. Move them to ${connection.me.name}?`,
    choose,
    button("Not now", answered),
  );
}
