// Imports an export of hearthd, ChatGPT or Open WebUI, a chat at a time. It is loaded only when one is picked.

import { DAMAGED, FORMAT, VERSION, clean, sendChat } from "./backup.js";
import { counted } from "./dom.js";
import { itemsOf, unzip } from "./import-files.js";
import { fromChatGpt, fromOpenWebUi } from "./import-others.js";

const UNKNOWN =
  "That is not an export of hearthd, ChatGPT or Open WebUI, or it holds no chats. Choose the file that one of them made.";
const NEWER = "That file is from a newer version of this page. Ask whoever runs this server to update it.";
const ONE_CHATS_FAULTS = ["invalid_request", "invalid_json", "invalid_attachment", "too_large"];
const NAMED = 5;

class Refusal extends Error {}

function checked(source) {
  const chat = clean(source);
  const files = chat.messages.flatMap((message) => message.files ?? []);
  if (files.some(({ data }) => typeof data !== "string" || /[^A-Za-z0-9+/=\s]/.test(data)))
    throw new Error(DAMAGED);
  return chat;
}

async function* ownChats(file, ends) {
  if (Number(ends.match(/"version":\s*(\d+)/)?.[1]) > VERSION) throw new Refusal(NEWER);
  const items = itemsOf(file.stream(), 2);
  let next;
  while (!(next = await items.next()).done) yield checked(next.value);
  if (next.value.format !== FORMAT || !(next.value.version >= 1) || next.value.chats?.length !== 0)
    throw new Error(DAMAGED);
}

async function* chatsIn(file, miss) {
  const [members, start] = [await unzip(file), (await file.slice(0, 200).text()).trim()];
  const ends = start + (await file.slice(-200).text()); // A tool that sorts the fields puts `format` last.
  if (!members && start.startsWith("{") && ends.includes(`"${FORMAT}"`)) return yield* ownChats(file, ends);
  // A large export of ChatGPT's has several lists. A file's name begins with its id.
  const lists = members?.filter(({ name }) => /(^|\/)conversations(-\d+)?\.json$/.test(name));
  if (members ? !lists.length : !/^[[{]/.test(start)) throw new Refusal(UNKNOWN);
  const assets = new Map(
    members?.map((each) => [each.name.match(/(?:^|\/)(file[-_][A-Za-z0-9]+)[^/]*$/)?.[1], each]),
  );
  let recognised = false;
  for (const { open } of lists ?? [{ open: () => file.stream() }]) {
    for await (const source of itemsOf(await open(), start.startsWith("{") ? 0 : 1)) {
      recognised ||= Boolean(source.mapping ?? source.chat ?? source.history ?? source.messages);
      try {
        yield clean(source.mapping ? fromChatGpt(source, assets, miss) : fromOpenWebUi(source, miss));
      } catch {
        miss("chat that could not be read", source.title);
      }
    }
  }
  if (!recognised) throw new Refusal(UNKNOWN);
}

function inWords(missed) {
  const kinds = [...missed].map(([kind, { count, names }]) => {
    const number = kind.replace(/^\w+/, (noun) => counted(count, noun)).replace(/s that is/, "s that are");
    return `${number} (${[...names].slice(0, NAMED).join(", ")}${names.size > NAMED ? ", …" : ""})`;
  });
  return kinds.length ? ` Left out: ${kinds.join("; ")}.` : "";
}

// It reads the file twice, so that a damaged one imports nothing.
export async function importChats(api, file, showProgress) {
  let [total, done, gained] = [0, 0, 0];
  try {
    for await (const _ of chatsIn(file, () => {}))
      if (++total % 50 === 0) showProgress(`Checking chat ${total}…`);
  } catch (error) {
    throw error instanceof Refusal ? error : new Error(DAMAGED);
  }
  const missed = new Map();
  const miss = (kind, name) => {
    const { count = 0, names = new Set() } = missed.get(kind) ?? {};
    missed.set(kind, { count: count + 1, names: names.size > NAMED ? names : names.add(name || "Untitled") });
  };
  for await (const chat of chatsIn(file, miss)) {
    showProgress(`Importing chat ${++done} of ${total}…`);
    try {
      if (chat.messages.length) gained += await sendChat(api, chat);
      else miss("chat with no messages", chat.title);
    } catch (error) {
      if (!ONE_CHATS_FAULTS.includes(error.code))
        throw new Error(
          `Imported ${counted(gained, "chat")}, then stopped at “${chat.title}”. ${error.message}`,
        );
      miss("chat that the server could not take", chat.title);
    }
  }
  const nothing = missed.size ? "Nothing new was imported." : "Everything in that file is already here.";
  return (gained ? `Imported ${counted(gained, "chat")}.` : nothing) + inWords(missed);
}
