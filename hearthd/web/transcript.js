// The messages on show. It follows the end unless the reader has scrolled up.

import { $, setText } from "./dom.js";
import { AnswerView, QuestionView } from "./message.js";

const scroller = $("#scroller");
const log = $("#log");

let views = new Map();
let following = true;
let holding = false; // Until the reader scrolls.
let lastTop = 0;

export function showChat(chat, { busy, status }, actions) {
  const path = chat.path();
  const viewOf = (message) => {
    const known = views.get(message.id);
    return known?.chat === chat
      ? known
      : new (message.role === "user" ? QuestionView : AnswerView)(chat, actions, message);
  };
  const next = new Map(path.map((message) => [message.id, viewOf(message)]));
  for (const [id, view] of views) if (next.get(id) !== view) view.node.remove();
  views = next;
  log.append(...[...views.values()].map((view) => view.node).filter((node) => !node.isConnected));
  // From the end, so that what is in sight is rendered first.
  for (const message of [...path].reverse()) {
    views.get(message.id).update(message, {
      versions: chat.versions(message),
      busy,
      last: message === path.at(-1),
      status: message === chat.writing ? status : null,
    });
  }
  if (chat.loaded) $("main").classList.remove("waiting");
  $("main").classList.toggle("empty", !path.length && !$("main.waiting"));
  showContext(path.findLast((message) => message.used));
}

export function showProgress(message, status) {
  views.get(message.id)?.update(message, { status });
  if (status.used) showContext(status);
}

// Before switching versions: a shorter one must not pull the page down.
export function holdPosition() {
  log.style.minHeight = `${scroller.scrollTop + scroller.clientHeight}px`;
  holding = true;
  following = false;
}

function showContext({ used = 0, context = 0 } = {}) {
  const text =
    used && context ? `${used.toLocaleString()} of ${context.toLocaleString()} tokens of context` : "";
  if ($("#context span").textContent === text) return;
  setText($("#context span"), text);
  $("#context meter").value = text ? used / context : 0;
}

function setFollowing(value) {
  following = value;
  $("#latest").toggleAttribute("hidden", value);
}

export function follow() {
  setFollowing(true);
  holding = false;
  log.style.minHeight = "";
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const top = scroller.scrollTop;
  const gap = scroller.scrollHeight - scroller.clientHeight - top;
  if (holding && top === lastTop) return;
  holding = false;
  if (gap < 2 || (top > lastTop && gap < 60)) setFollowing(true);
  else if (top < lastTop) setFollowing(false);
  lastTop = top;
};

// Opening the reasoning means reading it, so it must not scroll away.
log.onclick = ({ target }) => {
  const opening = target.closest("details:not([open]) > summary");
  if (opening && !opening.closest("[aria-busy=true]") && scroller.scrollTop) setFollowing(false);
};

// It runs after the browser's own layout, so following forces none.
const observer = new ResizeObserver(() => {
  if (following) follow();
  else if (!holding && scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < 2)
    setFollowing(true);
});
observer.observe(log);
observer.observe(scroller);
$("#latest").onclick = follow;
