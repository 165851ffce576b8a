// Exports chats as one JSON file, with their attachments, and sends such a chat back. It holds no settings, keys or HTML.

import { counted, download } from "./dom.js";
import { fileData, upload } from "./files.js";

export const FORMAT = "hearthd-chats";
export const VERSION = 2; // Version 1 had no files.
export const DAMAGED = "That file is damaged, so nothing was imported. Export it again.";

// Each field with its default, which also gives its type.
const CHAT = { id: "", title: "Untitled", updated: 0, leaf: "", pinned: false };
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
    if (raw.search) message.search = raw.search; // The server checks it.
    for (const name of ["think", "spoken"]) if (typeof raw[name] === "boolean") message[name] = raw[name];
    const files = raw.files ?? [];
    if (!Array.isArray(files) || !files.every((file) => typeof file?.name === "string")) throw damaged;
    return files.length ? { ...message, files: [...files] } : message;
  });
  return chat;
}

function fromBase64(data) {
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

// A file's `data` is base64, or a function that fetches it. Gives whether the server gained anything.
export async function sendChat(api, chat) {
  const [url, uploaded] = [`/chats/${chat.id}`, []];
  try {
    for (const { files = [] } of chat.messages) {
      for (const [at, { name, picture, data }] of files.entries()) {
        const content = typeof data === "string" ? fromBase64(data) : await data();
        files[at] = await upload(api, url, new Blob([content], { type: picture ? "image/*" : "" }), name);
        uploaded.push(files[at].id);
      }
    }
    return (await api.call("POST", "/chats", chat)).gained;
  } catch (error) {
    // They would fill the person's storage unseen. The server keeps any that a message holds.
    for (const id of uploaded) await api.call("DELETE", `${url}/files/${id}`).catch(() => {});
    throw error;
  }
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

export async function exportChats(api) {
  const pieces = [];
  for (const { id } of (await api.call("GET", "/chats")).chats) {
    const chat = clean(await api.call("GET", `/chats/${id}`));
    for (const file of chat.messages.flatMap(({ files }) => files ?? [])) {
      file.data = await api.guard(base64(await fileData(api, `/chats/${id}`, file)));
    }
    pieces.push(new Blob([JSON.stringify(chat)]));
  }
  return saveFile(pieces);
}
