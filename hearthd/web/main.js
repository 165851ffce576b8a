// Wires the parts together, and holds what is on show.

import { account } from "./accounts.js";
import { call, persist } from "./api.js";
import { Chat, newChatId } from "./chat.js";
import {
  addText,
  clearIfSent,
  currentDraft,
  dropDraft,
  focusComposer,
  showBusy,
  showDraft,
  startComposer,
  unsentNewChat,
} from "./composer.js";
import { announce, canStore, connection, paintInterval, watch } from "./connection.js";
import { $, button, setText } from "./dom.js";
import { offerToMove, readLocalChat } from "./local-chats.js";
import { complain, notify, tell } from "./notices.js";
import { currentModel, followChat, warnIfBlind } from "./picker.js";
import { askForPin } from "./pin.js";
import { checkRules } from "./rules.js";
import { readAhead, stopReading } from "./read-ahead.js";
import { searchIn, showSearchIn } from "./search-in.js";
import { deliver } from "./sending.js";
import "./settings-dialog.js";
import { openSearch, showList } from "./sidebar.js";
import { acceptLink } from "./sign-in.js";
import { newId, recall, remember } from "./storage.js";
import { showThink, thinkSetting } from "./think.js";
import { follow, holdPosition, showChat, showProgress } from "./transcript.js";

const sending = new Map(); // By chat id: an answer that has been asked for, and has not appeared yet.
let chat = null;
let status = null; // Of the answer being written.
let painter = 0;
let isTalking = () => false; // Until the speech code has been loaded.

const isGuest = () => connection.me?.key === null;
const isBusy = () => Boolean(chat.writing) || sending.has(chat.id);

// `latest` gives the question's text and files as they are now, for when sending has to wait.
async function ask(body, latest = () => ({})) {
  if (isBusy()) return false;
  if ($("main.waiting")) {
    tell("send", "Not sent, because this chat has not loaded yet. Send it again when it has.");
    return false;
  }
  const asked = chat;
  const attempt = { id: body.id ?? newId(), abort: new AbortController() };
  sending.set(asked.id, attempt);
  stopReading({ handOver: true });
  show();
  follow();
  focusComposer();
  const model = currentModel()?.id;
  const stored = await deliver(
    asked,
    { ...searchIn(), think: thinkSetting(chat), spoken: isTalking(), ...body, id: attempt.id, model },
    latest,
    attempt.abort.signal,
  );
  attempt.stored = stored;
  if (!stored || asked !== chat || chat.has(attempt.id)) sending.delete(asked.id);
  if (stored) noLongerBlank(asked);
  if (stored && asked === chat) announce("asked", { url: asked.url, id: attempt.id });
  show();
  return stored;
}

const actions = {
  ask: (latest, parent = chat.leaf, question = newId()) =>
    ask({ question, parent }, () => {
      const now = latest();
      return now && { content: now.content, files: now.files.map(({ id }) => id) };
    }),
  regenerate: ({ parent, search }, whole = search?.whole) => ask({ parent, whole }),
  resume: ({ id }) => ask({ id, resume: true }),
  answerNow: ({ id }) => call("POST", `${chat.url}/answer-now`, { id }).catch(complain),

  choose(message, label) {
    holdPosition();
    chat.choose(message);
    if (!chat.local) call("PATCH", chat.url, { leaf: chat.leaf }).catch(() => {});
    show();
    const article = $("#log").children[chat.path().findIndex(({ id }) => id === message.id)];
    const buttons = [...article.querySelectorAll(".versions button:enabled")];
    (buttons.find(({ title }) => title === label) ?? buttons[0])?.focus({ preventScroll: true });
  },
};

function stop() {
  const attempt = sending.get(chat.id);
  attempt?.abort.abort();
  // A request that was cut short may have arrived all the same.
  const [{ url }, answer] = [chat, attempt?.id ?? chat.writing?.id];
  persist(() => call("POST", `${url}/stop`, { id: answer })).catch((error) => attempt || complain(error));
}

function typed({ content, files }) {
  if (!connection.ready || !chat.loaded || chat.local || isBusy()) return;
  readAhead(chat, {
    parent: chat.leaf,
    model: currentModel()?.id,
    think: thinkSetting(chat),
    spoken: isTalking(),
    files: files.map(({ id }) => id),
    names: files.map(({ name }) => name),
    content,
  });
}

function show() {
  const busy = isBusy();
  showChat(chat, { busy, status }, actions);
  showBusy(busy);
  warnIfBlind();
  showSearchIn(chat);
  showThink(chat);
  // The tab's own title never changes: the browser's history would show it to the next person.
  setText($("#title"), chat.temporary ? "Temporary chat" : chat.title || "New chat");
  document.body.classList.toggle("temporary", chat.temporary);
  notify("unsaved", chat.unsaved && `The last answer is not saved yet. ${chat.unsaved}`);
}

function receive(news) {
  status = news.status ?? status;
  if (chat.local) return;
  if ("chat" in news) return takeChat(news.chat);
  if (!news.status || !chat.writing) return;
  const first = !chat.writing.content && !chat.writing.reasoning;
  chat.writing.content += news.content;
  chat.writing.reasoning += news.reasoning;
  // Tokens only change the message, however fast they come. The first word does not wait for the timer.
  if (first) paint();
  else painter ||= setTimeout(paint, paintInterval());
}

function paint() {
  painter = 0;
  if (chat.writing) showProgress(chat.writing, status);
}

function takeChat(stored) {
  const [fresh, named] = [!chat.loaded, location.hash.startsWith("#chat=")];
  if (!stored && named && (!fresh || !chat.temporary) && !sending.has(chat.id)) return leaveLostChat();
  if (chat.writing && !stored?.writing) checkRules();
  chat.take(stored, { keepBranch: Boolean($("#log form")) && !sending.has(chat.id) });
  clearIfSent();
  const attempt = sending.get(chat.id);
  if (attempt?.stored && chat.has(attempt.id)) sending.delete(chat.id);
  if (stored && !named) history.replaceState(null, "", `#chat=${chat.id}`);
  if (stored) noLongerBlank(chat);
  if (fresh) followChat(chat);
  show();
  showList(chat);
  if (fresh) follow();
  typed(currentDraft());
}

function leaveLostChat() {
  const [{ temporary }, { content }] = [chat, currentDraft()];
  goTo(temporary ? "#temporary" : "");
  addText(content);
  if (temporary) tell("gone", "That temporary chat has ended. This is a new one.");
  else if (content) tell("gone", "That chat has been deleted. What you typed is kept for a new one.");
}

function endIfTemporary() {
  if (!chat?.temporary) return;
  dropDraft(chat);
  call("DELETE", chat.url, undefined, { keepalive: true }).catch(() => {});
}

// A new chat has its id from the start, so that its draft and files survive a reload.
const blankName = () => `draft.${account.slot}.new`;

function blankId() {
  const id = recall("sessionStorage", blankName()) ?? unsentNewChat() ?? newChatId();
  remember("sessionStorage", blankName(), id);
  return id;
}

function noLongerBlank({ id }) {
  if (id === recall("sessionStorage", blankName())) remember("sessionStorage", blankName(), null);
}

function goTo(hash) {
  history.replaceState(null, "", location.pathname + location.search + hash);
  navigate();
}

async function navigate() {
  acceptLink();
  const wanted = new URLSearchParams(location.hash.slice(1));
  const [id, local] = [wanted.get("chat"), wanted.get("local")];
  if (id && !/^[\w-]{1,64}$/.test(id)) return goTo("");
  if (id && !id.startsWith("temp-") && isGuest()) return goTo("");
  if (chat?.id !== id) endIfTemporary();
  for (const topic of ["gone", "error"]) notify(topic);
  if (!sending.size) notify("send");
  if (sending.get(chat?.id)?.stored) sending.delete(chat.id);
  stopReading();
  const temporary = wanted.has("temporary") || !canStore();
  const shown = (chat = new Chat(local ?? id ?? (temporary ? newChatId(true) : blankId()), local !== null));
  $("main").classList.toggle("waiting", Boolean(id || local));
  showDraft(chat);
  followChat(chat);
  show();
  showList(chat);
  offerToMove(chat);
  watch(chat.local ? newChatId(true) : chat.id, receive);
  if (!$("dialog[open]")) focusComposer();
  if (!chat.local) return;
  const stored = await readLocalChat(local);
  if (shown !== chat) return;
  if (!stored) return goTo("");
  chat.take(stored);
  show();
  follow();
}

startComposer({ send: actions.ask, stop, typed });
addEventListener("hashchange", navigate);
addEventListener("leaving", endIfTemporary);
addEventListener("chats", () => showList());
addEventListener("connection", show);
addEventListener("locked-out", () => chat.local || !chat.loaded || chat.take(null));
addEventListener("locked", () => {
  document.body.classList.add("locked");
  for (const dialog of document.querySelectorAll("dialog[open]:not(:has([name=pin], [name=key]))"))
    dialog.close();
  notify("connection", "Enter your PIN to go on.", button("Unlock", askForPin));
  askForPin();
});
addEventListener("local-chats", () => chat.local && navigate());
addEventListener("model", () => {
  showThink(chat);
  typed(currentDraft());
});
addEventListener("models", () => {
  show();
  if (!connection.listener && !connection.voice) return;
  const forVoice = {
    stop: () => isBusy() && stop(),
    readAhead: () => typed({ ...currentDraft(), content: currentDraft().content || "…" }),
  };
  import("./voice.js").then(
    ({ startVoice, isConversation }) => {
      isTalking = isConversation;
      startVoice(forVoice);
    },
    () => tell("error", "Reload the page to use speech."),
  );
});
addEventListener("me", () => {
  document.body.classList.remove("locked");
  $("dialog:has([name=pin]):not(:has([name=new]))")?.close(); // Another tab has been unlocked.
  $("#open-admin").hidden = !connection.me.admin;
  const unusable = isGuest() || (!canStore() && !location.hash.startsWith("#chat="));
  if (unusable && !chat.temporary && !chat.local) goTo("");
  else offerToMove(chat);
  show();
});
$("#open-admin").onclick = () => import("./admin.js").then(({ openAdmin }) => openAdmin(), complain);
addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey) || $("dialog[open]")) return;
  const key = event.key.toLowerCase();
  if (key === "k") openSearch();
  else if (key === "o" && event.shiftKey) location.hash = "";
  else return;
  event.preventDefault();
});

navigate();
