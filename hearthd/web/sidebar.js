// The list of chats: search, rename and delete. On a narrow screen it is a drawer.

import { call } from "./api.js";
import { canStore, connection } from "./connection.js";
import { confirm } from "./dialogs.js";
import { $, button, el, iconButton, isComposing } from "./dom.js";
import { deleteLocalChat, listLocalChats, openMove } from "./local-chats.js";
import { complain } from "./notices.js";

const PAGE = 200;

const narrow = matchMedia("(max-width: 800px)");
const search = $("#search");

let current = null;
let stored = [];
let most = PAGE;
let drawn = "";
let fetching = false;
let again = false;
let answered = ""; // The search that `stored` is the result of.

function period(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / 86_400_000);
  if (days <= 0) return "Today";
  if (days === 1) return "Yesterday";
  if (days <= 7) return "Previous 7 days";
  return new Date(time).toLocaleDateString(undefined, { month: "long", year: "numeric" });
}

// With a chat, it only marks that one. Without, it asks the server, one request at a time.
export async function showList(chat) {
  if (chat) return draw((current = chat));
  again = true;
  if (fetching) return;
  fetching = true;
  while (again) {
    again = false;
    if (connection.ready && connection.me.key) {
      const query = search.value;
      const reply = await call("GET", `/chats?q=${encodeURIComponent(query)}`).catch(() => null);
      if (reply?.chats) [stored, answered] = [reply.chats, query];
    }
    await draw();
  }
  fetching = false;
}

async function draw() {
  const local = (await listLocalChats(search.value)).map(({ id, title }) => ({ id, title, local: true }));
  const offline = Boolean(connection.me?.key) && answered !== search.value && !again;
  const found = offline
    ? []
    : [...stored.filter(({ pinned }) => pinned), ...stored.filter(({ pinned }) => !pinned)];
  const chats = [
    ...found
      .slice(0, most)
      .map(({ id, title, updated, pinned }) => ({
        id,
        title,
        pinned,
        heading: pinned ? "Pinned" : period(updated),
      })),
    ...local,
  ];
  // Every answer announces itself, and must not undo a rename or move the focus.
  const facts = JSON.stringify([
    current?.id,
    current?.local,
    search.value,
    chats,
    canStore(),
    offline,
    found.length,
  ]);
  if (facts === drawn || $("#chats input")) return;
  drawn = facts;
  const showMore = button("Show older chats", () => draw((most += 5 * PAGE)), "row");
  const rows = chats.flatMap((chat, at) => [
    at && chat.heading === chats[at - 1].heading ? "" : heading(chat),
    row(chat),
    at === most - 1 && found.length > most ? showMore : "",
  ]);
  const usual = canStore() ? "Your chats will appear here." : "Chats are not kept for you.";
  const focused = $("#chats a:focus")?.hash;
  const none = search.value.trim() ? "No chat matches." : usual;
  const note = offline
    ? "Your chats cannot be searched while the server is out of reach."
    : !rows.length && none;
  $("#chats").replaceChildren(note ? el("p", {}, note) : "", ...rows);
  if (focused) $(`#chats a[href="${focused}"]`)?.focus();
}

const heading = (chat) =>
  chat.local
    ? el(
        "h2",
        {},
        "Only in this browser",
        button("Move…", () => openMove()),
      )
    : el("h2", {}, chat.heading);

function row(chat) {
  const href = `#${chat.local ? "local" : "chat"}=${encodeURIComponent(chat.id)}`;
  const link = el("a", { href, title: chat.title, dir: "auto" }, chat.title);
  if (chat.id === current?.id && Boolean(chat.local) === current.local)
    link.setAttribute("aria-current", "page");
  const tools = [
    !chat.local && iconButton("edit", "Rename", () => rename(chat, link)),
    !chat.local &&
      iconButton("more", "Pin or share", () =>
        import("./share.js").then(({ openShare }) => openShare(chat), complain),
      ),
    iconButton("delete", "Delete", () => remove(chat, href)),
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
    if (input.value !== chat.title)
      await call("PATCH", `/chats/${chat.id}`, { title: input.value }).catch(complain);
    input.remove();
    drawn = "";
    showList();
  };
  link.before(input);
  input.focus();
  input.select();
}

function remove(chat, href) {
  const where = chat.local ? "" : ", on all your devices";
  confirm("Delete this chat?", `“${chat.title}” will be gone for good${where}.`, "Delete", async () => {
    await (chat.local
      ? deleteLocalChat(chat.id)
      : call("DELETE", `/chats/${chat.id}`, undefined, { seconds: 120 }));
    if (location.hash === href) location.replace("#");
    showList();
  });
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
$("#sidebar").addEventListener("click", ({ target }) => target.closest("a, button.row[id]") && closeDrawer());
$("#sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
let searching;
search.oninput = () => (searching = Promise.all([searching, showList()]));
search.onkeydown = async (event) => {
  if (event.key !== "Enter" || isComposing(event)) return;
  await searching;
  $("#chats a")?.click();
};
addEventListener("locked-out", () => draw((stored = [])));
addEventListener("local-chats", () => draw());
narrow.onchange = () => setOpen(!narrow.matches);
setOpen(!narrow.matches);
