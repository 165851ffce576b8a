// The box to type in. Each tab keeps its own draft for each chat, until the server has stored it.

import { account, forgetDrafts } from "./accounts.js";
import { call } from "./api.js";
import { connection } from "./connection.js";
import { $, el, fitHeight, iconButton, isComposing, isTouch, submitOnEnter } from "./dom.js";
import { MOST_FILES, chip, fileView, scaledDown, upload } from "./files.js";
import { notify, tell } from "./notices.js";
import { newId, recall, remember } from "./storage.js";

const SECOND_TAP_MS = 600;

const text = $("#text");
const drafts = new Map(); // By chat id.
let draft = null;
let handlers = null;
let resting = false;
// Typed before the scripts had loaded, or before a sign-in had ended.
let early = (recall("sessionStorage", "early") ?? "") + text.value;
if (early) remember("sessionStorage", "early", null);

const nameOf = (chat) => `draft.${account.slot}.${chat.id}`;
const newChatName = () => `draft.${account.slot}.new`;
const isReady = () => (draft.content.trim() || draft.files.length) && !draft.uploading.size;

function save(changed = draft) {
  const { chat, content, files, sent } = changed;
  // Browsers write sessionStorage to the disk.
  if (!chat.temporary) {
    const kept = (content || files.length) && { content, files, sent };
    remember("sessionStorage", nameOf(chat), kept);
    // Once Send has been pressed it must outlast the tab.
    if (sent || changed.lasting) remember("localStorage", nameOf(chat), sent && kept);
    if (sent && !chat.leaf) remember("localStorage", newChatName(), chat.id);
    changed.lasting = Boolean(sent);
  }
  if (changed !== draft) return;
  showButtons();
  fitHeight(text);
  handlers.typed(draft);
}

function showButtons() {
  $("#send").disabled = resting || !isReady();
  $("#stop").disabled = resting;
}

function showFiles() {
  const { chat, files, uploading } = draft;
  const remove = (file) => {
    draft.files = files.filter((other) => other !== file);
    call("DELETE", `${chat.url}/files/${file.id}`).catch(() => {}); // The server clears away what is left.
    showFiles();
    save();
  };
  $("#attached").replaceChildren(
    ...files.map((file) =>
      el(
        "li",
        {},
        fileView(chat.url, file),
        iconButton("close", `Remove ${file.name}`, () => remove(file)),
      ),
    ),
    ...[...uploading].map(([{ name }, running]) =>
      el(
        "li",
        {},
        el("span", { className: "file" }, ...chip(name, "Sending…")),
        iconButton("close", `Stop sending ${name}`, () => running.abort()),
      ),
    ),
  );
}

async function attach(list) {
  const target = draft;
  if (target.chat.local) return;
  const room = Math.max(0, MOST_FILES - target.files.length - target.uploading.size);
  const [files, extra] = [[...list].slice(0, room), [...list].slice(room).map(({ name }) => name)];
  const problems = extra.length
    ? [`A message holds ${MOST_FILES} files. Not attached: ${extra.join(", ")}.`]
    : [];
  tell("error", problems.join(" "));
  for (const file of files) target.uploading.set(file, new AbortController());
  showFiles();
  showButtons();
  for (const file of files) {
    const { signal } = target.uploading.get(file);
    try {
      const stored = await upload(target.chat.url, await scaledDown(file), file.name, signal);
      if (!target.files.some(({ id }) => id === stored.id)) target.files = [...target.files, stored];
    } catch (error) {
      const named = error.file ? error.message : `${file.name}: ${error.message}`;
      if (!signal.aborted) problems.push(named);
      tell("error", problems.join(" "));
    }
    target.uploading.delete(file);
    showFiles();
    save(target);
  }
}

// On a touch screen, focus would cover the answer with the keyboard.
export function focusComposer() {
  if (!isTouch()) text.focus();
}

export function showDraft(chat) {
  const kept = () => ({
    content: "",
    files: [],
    uploading: new Map(),
    ...(recall("sessionStorage", nameOf(chat)) ?? recall("localStorage", nameOf(chat))),
  });
  draft = Object.assign(drafts.get(chat.id) ?? kept(), { chat });
  drafts.set(chat.id, draft);
  draft.content += early;
  early = "";
  text.value = draft.content;
  $("#composer").hidden = chat.local;
  showFiles();
  save();
}

// The id of a new chat whose first message had not reached the server when its tab was closed.
export function unsentNewChat() {
  const id = recall("localStorage", newChatName());
  return recall("localStorage", nameOf({ id })) ? id : null;
}

export const currentDraft = () => draft;
export const dropDraft = (chat) => drafts.delete(chat.id);

export function addText(content, to = draft) {
  to.content += content;
  if (to === draft) showDraft(draft.chat);
  else save(to);
}

export function showBusy(busy) {
  if (document.activeElement === $(busy ? "#send" : "#stop")) focusComposer();
  $("#send").hidden = busy;
  $("#stop").hidden = !busy;
}

// Send and Stop share a place, so a second tap would undo the first.
function rest() {
  resting = true;
  setTimeout(showButtons); // Disabling Send at once would cancel its own submit.
  setTimeout(() => {
    resting = false;
    showButtons();
  }, SECOND_TAP_MS);
}

async function submit(event) {
  event.preventDefault();
  if (!isReady() || $("#send").hidden) return;
  if (event.submitter) rest();
  notify("error");
  const sending = draft;
  const id = newId();
  // Emptying the box while it waits takes the message back.
  const latest = () => {
    const { content, files } = sending;
    sending.sent = content.trim() || files.length ? { id, content, files } : undefined;
    save(sending);
    return sending.sent;
  };
  if (await handlers.send(latest, undefined, id)) clearSent(sending);
}

// What was typed meanwhile stays.
function clearSent(from) {
  if (!from.sent) return;
  const { content, files } = from.sent;
  from.sent = undefined;
  if (from.content.startsWith(content)) from.content = from.content.slice(content.length);
  from.files = from.files.filter((file) => !files.some(({ id }) => id === file.id));
  if (from === draft) showDraft(draft.chat);
  else save(from);
}

// The server may have stored a message although its reply never came.
export function clearIfSent() {
  if (draft.chat.has(draft.sent?.id)) clearSent(draft);
}

export function startComposer(given) {
  handlers = given;
  addEventListener("locked", () => {
    drafts.clear();
    forgetDrafts();
    showDraft(draft.chat);
  });
  addEventListener("leaving", () => {
    if (account.key || connection.me) return;
    remember("sessionStorage", "early", draft.content);
    forgetDrafts();
  });
  text.oninput = () => save(Object.assign(draft, { content: text.value }));
  submitOnEnter(text);
  $("#composer").onsubmit = submit;
  $("#stop").onclick = () => {
    if (resting) return;
    rest();
    handlers.stop();
  };
  for (const name of ["attach", "camera"]) {
    const input = $(`#${name}-input`);
    $(`#${name}`).onclick = () => input.click();
    input.onchange = () => {
      attach(input.files);
      input.value = "";
    };
  }
  // A word processor puts a picture of the text on the clipboard beside the text.
  text.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  for (const name of ["dragover", "dragleave", "drop"]) {
    addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("#composer").classList.toggle("target", name === "dragover");
      if (name === "drop") attach(event.dataTransfer.files);
    });
  }
  addEventListener("keydown", (event) => {
    const elsewhere = event.target.closest("dialog, nav, form:not(#composer)");
    if (event.key === "Escape" && !elsewhere && !isComposing(event) && $("#send").hidden) handlers.stop();
  });
}
