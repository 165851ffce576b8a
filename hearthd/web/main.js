// Wires the parts together, and holds what is on show.

import { Answer } from "./answer.js";
import "./backup.js";
import { Chat } from "./chat.js";
import { focusComposer, showBusy, showDraft, startComposer } from "./composer.js";
import { connect, connection } from "./connection.js";
import { $, setText } from "./dom.js";
import { followChat } from "./picker.js";
import { acceptLink } from "./settings-dialog.js";
import { loadSettings, recall, remember } from "./settings.js";
import { openSearch, showList } from "./sidebar.js";
import * as store from "./store.js";
import { follow, showChat, showProgress } from "./transcript.js";

const answers = new Map(); // Those being written in this tab, by chat id.
const latest = new Map(); // The last answer begun in each, finished or not.
let chat = new Chat();

const actions = {
  ask(content, parent = chat.leaf) {
    if (answers.has(chat.id)) return false;
    actions.answer(chat.add(parent, { role: "user", content }).id);
    return true;
  },

  async answer(parent, start) {
    const answer = new Answer(chat, parent, start);
    answers.set(chat.id, answer);
    latest.set(chat.id, answer.message);
    history.replaceState(null, "", `#chat=${encodeURIComponent(chat.id)}`);
    show();
    follow();
    focusComposer();
    await answer.run(() => answer.chat === chat && showProgress(answer));
    answers.delete(answer.chat.id);
    show();
    if (!connection.ready && answer.message.state !== "failed") connect();
  },

  choose(message, label) {
    chat.choose(message);
    show();
    const article = $("#log").children[chat.path().indexOf(message)];
    const buttons = [...article.querySelectorAll(".versions button:enabled")];
    (buttons.find(({ title }) => title === label) ?? buttons[0])?.focus();
  },
};

function show() {
  showChat(chat, answers.get(chat.id), actions);
  showBusy(answers.has(chat.id));
  showList(chat.id);
  setText($("#title"), chat.title || "New chat");
  document.title = chat.title ? `${chat.title} · hearthd` : "hearthd";
}

async function navigate() {
  acceptLink();
  const { hash } = location;
  const id = new URLSearchParams(hash.slice(1)).get("chat");
  showDraft(id ?? "new");
  const wanted = id && (answers.get(id)?.chat ?? new Chat(id));
  const found = wanted && (await wanted.refresh());
  if (location.hash !== hash) return;
  if (!found) history.replaceState(null, "", location.pathname + location.search);
  chat = found ? wanted : new Chat();
  if (!found) showDraft("new");
  followChat(chat);
  show();
  follow();
  if (!$("dialog[open]")) focusComposer();
}

// The stored chats changed, here or in another tab.
async function refresh() {
  for (const answer of answers.values()) {
    if ((await store.readChat(answer.chat.id)) === null) answer.stop();
  }
  if (chat.leaf && !(await chat.refresh())) await navigate();
  else show();
}

// A closing page may not finish an IndexedDB write, so the latest text also waits in sessionStorage.
// That includes answers that have ended: leaving can cut a stream just before the page is told.
function saveUnfinished() {
  remember(
    "sessionStorage",
    "unfinished",
    [...latest.values()].filter((message) => !message.html),
  );
  for (const { message } of answers.values()) store.saveMessage(message);
}

async function restoreUnfinished() {
  for (const message of recall("sessionStorage", "unfinished") ?? []) {
    const stored = (await store.readChat(message.chat))?.messages.find(({ id }) => id === message.id);
    const length = ({ content, reasoning }) => content.length + reasoning.length;
    if (message.code === "network") message.state = "writing"; // It was the reload that cut it.
    if (!stored || length(stored) < length(message)) await store.saveMessage(message);
  }
  remember("sessionStorage", "unfinished", null);
}

startComposer({
  send(text) {
    actions.ask(text);
    showDraft(chat.id);
  },
  stop: () => answers.get(chat.id)?.stop(),
});
store.otherTabs.onmessage = refresh;
addEventListener("chats", refresh);
addEventListener("hashchange", navigate);
addEventListener("connection", show);
addEventListener("settings", connect);
addEventListener("pagehide", saveUnfinished);
document.addEventListener("visibilitychange", () => document.hidden && saveUnfinished());
addEventListener("storage", ({ key }) => {
  if (key !== "hearthd.settings") return;
  loadSettings();
  connect();
});
addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey) || $("dialog[open]")) return;
  const key = event.key.toLowerCase();
  if (key === "k") openSearch();
  else if (key === "o" && event.shiftKey) location.hash = "";
  else return;
  event.preventDefault();
});

acceptLink();
connect();
restoreUnfinished().then(navigate);
