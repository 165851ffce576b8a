// The list of chats: search, rename and delete. On a narrow screen it is a drawer.

import { $, el, iconButton, isComposing } from "./dom.js";
import { confirm } from "./notices.js";
import * as store from "./store.js";

const narrow = matchMedia("(max-width: 800px)");
const search = $("#search");

let currentId = null;
let latest = 0;
let drawn = "";

const announce = () => dispatchEvent(new Event("chats"));
const fold = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

function period(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / 86_400_000);
  if (days <= 0) return "Today";
  if (days === 1) return "Yesterday";
  if (days <= 7) return "Previous 7 days";
  return new Date(time).toLocaleDateString(undefined, { month: "long", year: "numeric" });
}

async function matches(chat, words) {
  const messages = (await store.readChat(chat.id))?.messages ?? [];
  const text = fold([chat.title, ...messages.map((message) => message.content)].join("\n"));
  return words.every((word) => text.includes(word));
}

export async function showList(id = currentId) {
  currentId = id;
  const attempt = ++latest;
  const words = fold(search.value).split(/\s+/).filter(Boolean);
  const chats = [];
  for (const chat of await store.listChats()) {
    if (attempt === latest && (!words.length || (await matches(chat, words)))) chats.push(chat);
  }
  // Another tab's answer announces itself often, and must not undo a rename or move the focus.
  const facts = JSON.stringify([id, words, chats.map((chat) => [chat.id, chat.title, period(chat.updated)])]);
  if (attempt !== latest || facts === drawn || $("#chats input")) return;
  drawn = facts;
  const rows = chats.flatMap((chat, at) => {
    const heading = period(chat.updated);
    return at && heading === period(chats[at - 1].updated) ? row(chat) : [el("h2", {}, heading), row(chat)];
  });
  const nothing = el("p", {}, words.length ? "No chat matches." : "Your chats will appear here.");
  const focused = $("#chats a:focus")?.hash;
  $("#chats").replaceChildren(...(rows.length ? rows : [nothing]));
  if (focused) $(`#chats a[href="${focused}"]`)?.focus();
}

function row(chat) {
  const link = el(
    "a",
    { href: `#chat=${encodeURIComponent(chat.id)}`, title: chat.title, dir: "auto" },
    chat.title,
  );
  if (chat.id === currentId) link.setAttribute("aria-current", "page");
  const tools = [
    iconButton("edit", "Rename", () => rename(chat, link)),
    iconButton("delete", "Delete", () => remove(chat)),
  ];
  return el("div", { className: "chat" }, link, ...tools);
}

function rename(chat, link) {
  const input = el("input", { value: chat.title, maxLength: 200 });
  input.setAttribute("aria-label", "Chat name");
  input.onkeydown = (event) => {
    if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
    event.stopPropagation();
    event.preventDefault();
    if (event.key === "Escape") input.value = chat.title;
    link.focus();
  };
  input.onblur = async () => {
    await store.changeChat(chat.id, { title: input.value.trim() || chat.title });
    input.remove();
    drawn = "";
    announce();
  };
  link.before(input);
  input.focus();
  input.select();
}

async function remove(chat) {
  if (!(await confirm("Delete this chat?", `“${chat.title}” will be gone for good.`, "Delete"))) return;
  await store.deleteChat(chat.id);
  announce();
}

function setOpen(open) {
  document.body.classList.toggle("drawer", open && narrow.matches);
  document.body.classList.toggle("collapsed", !open && !narrow.matches);
  $("main").inert = open && narrow.matches;
  $("#menu").setAttribute("aria-expanded", open);
}

function closeDrawer() {
  if (!$("main").inert) return;
  setOpen(false);
  $("#menu").focus();
}

export function openSearch() {
  setOpen(true);
  search.focus();
}

$("#menu").onclick = () => {
  setOpen($("#menu").getAttribute("aria-expanded") !== "true");
  if (narrow.matches) $("#sidebar a").focus();
};
$("#scrim").onclick = closeDrawer;
$("#sidebar").addEventListener("click", ({ target }) => target.closest("a, #open-settings") && closeDrawer());
$("#sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
search.oninput = () => showList();
narrow.onchange = () => setOpen(!narrow.matches);
setOpen(!narrow.matches);
