// Exports and imports chats as one JSON file, with their attachments. It holds no settings, keys or HTML.

import { call } from "./api.js";
import { counted, download } from "./dom.js";
import { fileData, upload } from "./files.js";

const FORMAT = "hearthd-chats";
const VERSION = 2; // Version 1 had no files.
const OPENING = `{"format": "${FORMAT}", "version": ${VERSION}, "chats": [\n`;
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
  const [url, uploaded] = [`/chats/${chat.id}`, []];
  try {
    for (const { files = [] } of chat.messages) {
      for (const [at, { name, picture, data }] of files.entries()) {
        const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
        files[at] = await upload(url, new Blob([bytes], { type: picture ? "image/*" : "" }), name);
        uploaded.push(files[at].id);
      }
    }
    return (await call("POST", "/chats", chat)).gained;
  } catch (error) {
    // They would fill the person's storage unseen. The server keeps any that a message holds.
    for (const id of uploaded) await call("DELETE", `${url}/files/${id}`).catch(() => {});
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
    OPENING,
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

async function* linesOf(file) {
  const reader = file.stream().pipeThrough(new TextDecoderStream()).getReader();
  let begun = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = begun + lines[0];
    begun = lines.pop();
    yield* lines;
  }
  yield begun;
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

// Export writes a chat on each line, so such a file is never held whole. Any other layout has to be.
async function* chatsIn(file) {
  const start = await file.slice(0, 200).text();
  if (start.startsWith(`${OPENING}{"`)) {
    let [opened, closed] = [false, false];
    for await (const line of linesOf(file)) {
      if (line === "]}") closed = true;
      else if (opened && line) yield parse(line.replace(/,$/, ""));
      opened = true;
    }
    if (!closed) throw new Error(DAMAGED);
    return;
  }
  const data = parse(await file.text());
  if (!data && start.includes(`"${FORMAT}"`)) throw new Error(DAMAGED);
  if (data?.format === FORMAT && data.version > VERSION) {
    throw new Error("That file is from a newer version of this page. Update hearthd, then import it.");
  }
  if (data?.format !== FORMAT || !(data.version >= 1) || !Array.isArray(data.chats)) {
    throw new Error("That is not a hearthd export. Choose a file that the Export button made.");
  }
  yield* data.chats;
}

// It reads the file twice, so that a damaged one imports nothing.
export async function importChats(file, showProgress) {
  let [total, done, gained] = [0, 0, 0];
  for await (const source of chatsIn(file)) {
    const files = clean(source).messages.flatMap((message) => message.files ?? []);
    if (files.some(({ data }) => typeof data !== "string" || /[^A-Za-z0-9+/=\s]/.test(data)))
      throw new Error(DAMAGED);
    total++;
  }
  for await (const source of chatsIn(file)) {
    const chat = clean(source);
    showProgress(`Importing chat ${++done} of ${total}…`);
    gained += await sendChat(chat).catch((error) => {
      throw new Error(
        `Imported ${counted(gained, "chat")}, then stopped at “${chat.title}”. ${error.message}`,
      );
    });
  }
  return gained ? `Imported ${counted(gained, "chat")}.` : "Everything in that file is already here.";
}
