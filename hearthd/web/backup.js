// Exports and imports every chat as one JSON file. It holds no settings, keys or HTML.

import { $, el } from "./dom.js";
import * as store from "./store.js";

const FORMAT = "hearthd-chats";
const VERSION = 1;

// Each field with its default, which also gives its type.
const CHAT = { id: "", title: "Untitled", updated: 0, leaf: "" };
const QUESTION = { id: "", role: "", content: "", created: 0 };
const ANSWER = {
  ...QUESTION,
  reasoning: "",
  model: "",
  state: "done",
  error: "",
  tokens: 0,
  rate: 0,
  used: 0,
  context: 0,
  dropped: 0,
};

function pick(source, fields) {
  const valueOf = (name, usual) => (typeof source?.[name] === typeof usual ? source[name] : usual);
  return Object.fromEntries(Object.entries(fields).map(([name, usual]) => [name, valueOf(name, usual)]));
}

function clean(source) {
  const damaged = new Error("That file is damaged, so nothing was imported. Export it again.");
  const chat = pick(source, CHAT);
  if (!chat.id || !Array.isArray(source.messages)) throw damaged;
  const earlier = new Map([[null, -1]]); // A parent comes first, which rules out loops.
  chat.messages = source.messages.map((raw) => {
    const message = { ...pick(raw, raw?.role === "user" ? QUESTION : ANSWER), parent: raw?.parent ?? null };
    const known = ["user", "assistant"].includes(message.role) && typeof raw.content === "string";
    if (!known || !message.id || earlier.has(message.id) || !earlier.has(message.parent)) throw damaged;
    // Stored messages are sorted by time, so a child must be later than its parent.
    message.created = Math.max(message.created, earlier.get(message.parent) + 1);
    earlier.set(message.id, message.created);
    return message;
  });
  return chat;
}

// A message that could not be saved leaves its children without a parent. That must not block a backup.
function mended(chat) {
  const earlier = new Set();
  for (const message of chat.messages) {
    if (!earlier.has(message.parent)) message.parent = null;
    earlier.add(message.id);
  }
  return chat;
}

async function exportChats() {
  const stored = await Promise.all((await store.listChats()).map(({ id }) => store.readChat(id)));
  const chats = stored.filter(Boolean).map(mended).map(clean);
  const text = JSON.stringify({ format: FORMAT, version: VERSION, chats }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  el("a", { href, download: `${FORMAT}-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return `Exported ${counted(chats.length)}.`;
}

async function importChats(file) {
  const data = await file
    .text()
    .then(JSON.parse)
    .catch(() => null);
  if (data?.format === FORMAT && data.version > VERSION) {
    throw new Error("That file is from a newer version of this page. Update hearthd, then import it.");
  }
  if (data?.format !== FORMAT || data.version !== VERSION || !Array.isArray(data.chats)) {
    throw new Error("That is not a hearthd export. Choose a file that the Export button made.");
  }
  const gained = await store.addChats(data.chats.map(clean));
  if (gained === undefined)
    throw new Error("This browser could not save the chats. Make room and try again.");
  dispatchEvent(new Event("chats"));
  return gained ? `Imported ${counted(gained)}.` : "Everything in that file is already here.";
}

const counted = (count) => `${count} chat${count === 1 ? "" : "s"}`;

async function report(work) {
  $("#backup-result").textContent = await work.catch((error) => error.message);
}

$("#export").onclick = () => report(exportChats());
$("#import").onclick = () => $("#import-file").click();
$("#import-file").onchange = async ({ target }) => {
  if (target.files.length) await report(importChats(target.files[0]));
  target.value = "";
};
