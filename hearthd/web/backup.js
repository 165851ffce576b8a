// Exports and imports chats as one JSON file, with their attachments. It holds no settings, keys or HTML.

import { call } from "./api.js";
import { counted, download } from "./dom.js";
import { fileData, upload } from "./files.js";

const FORMAT = "hearthd-chats";
const VERSION = 2; // Version 1 had no files.
const DAMAGED = "That file is damaged, so nothing was imported. Export it again.";

// Each field with its default, which also gives its type.
const CHAT = { id: "", title: "Untitled", updated: 0, leaf: "" };
const QUESTION = { id: "", role: "", content: "", created: 0 };
const FIGURES = { tokens: 0, rate: 0, used: 0, context: 0, dropped: 0 };
const ANSWER = { ...QUESTION, ...FIGURES, reasoning: "", model: "", state: "done", error: "", code: "" };

function pick(source, fields) {
  const valueOf = (name, usual) => (typeof source?.[name] === typeof usual ? source[name] : usual);
  return Object.fromEntries(Object.entries(fields).map(([name, usual]) => [name, valueOf(name, usual)]));
}

export function clean(source) {
  const damaged = new Error(DAMAGED);
  const chat = pick(source, CHAT);
  if (!chat.id || !Array.isArray(source.messages)) throw damaged;
  const earlier = new Set([null]); // A parent comes first, which rules out loops.
  chat.messages = source.messages.map((raw) => {
    const message = { ...pick(raw, raw?.role === "user" ? QUESTION : ANSWER), parent: raw?.parent ?? null };
    const known = ["user", "assistant"].includes(message.role) && typeof (raw.content ?? "") === "string";
    if (!known || !message.id || earlier.has(message.id) || !earlier.has(message.parent)) throw damaged;
    earlier.add(message.id);
    const files = raw.files ?? [];
    if (!Array.isArray(files) || !files.every((file) => typeof file?.name === "string")) throw damaged;
    return files.length ? { ...message, files } : message;
  });
  return chat;
}

// Gives whether the server gained anything.
export async function sendChat(chat) {
  for (const message of chat.messages.filter(({ files }) => files)) {
    const stored = [];
    for (const { name, picture, data } of message.files) {
      const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
      stored.push(
        await upload(`/chats/${chat.id}`, new Blob([bytes], { type: picture ? "image/*" : "" }), name),
      );
    }
    message.files = stored;
  }
  return (await call("POST", "/chats", chat)).gained;
}

const base64 = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.readAsDataURL(blob);
  });

// In pieces, because one string could not hold a large collection.
export function saveFile(pieces) {
  const parts = [
    `{"format": "${FORMAT}", "version": ${VERSION}, "chats": [\n`,
    ...pieces.flatMap((piece, at) => (at ? [",\n", piece] : [piece])),
    "\n]}\n",
  ];
  download(
    new Blob(parts, { type: "application/json" }),
    `${FORMAT}-${new Date().toISOString().slice(0, 10)}.json`,
  );
  return `Exported ${counted(pieces.length, "chat")}.`;
}

export async function exportChats() {
  const pieces = [];
  for (const { id } of (await call("GET", "/chats")).chats) {
    const chat = clean(await call("GET", `/chats/${id}`));
    for (const file of chat.messages.flatMap(({ files }) => files ?? [])) {
      file.data = await base64(await fileData(`/chats/${id}`, file));
    }
    pieces.push(new Blob([JSON.stringify(chat)]));
  }
  return saveFile(pieces);
}

export async function importChats(file) {
  const data = await file
    .text()
    .then(JSON.parse)
    .catch(() => null);
  if (data?.format === FORMAT && data.version > VERSION) {
    throw new Error("That file is from a newer version of this page. Update hearthd, then import it.");
  }
  if (data?.format !== FORMAT || !(data.version >= 1) || !Array.isArray(data.chats)) {
    throw new Error("That is not a hearthd export. Choose a file that the Export button made.");
  }
  let gained = 0;
  const chats = data.chats.map(clean);
  const files = chats.flatMap(({ messages }) => messages.flatMap((message) => message.files ?? []));
  if (files.some((file) => typeof file.data !== "string" || /[^A-Za-z0-9+/=\s]/.test(file.data)))
    throw new Error(DAMAGED);
  for (const chat of chats) {
    gained += await sendChat(chat).catch((error) => {
      throw new Error(
        `Imported ${counted(gained, "chat")}, then stopped at “${chat.title}”. ${error.message}`,
      );
    });
  }
  return gained ? `Imported ${counted(gained, "chat")}.` : "Everything in that file is already here.";
}
