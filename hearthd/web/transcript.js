// The messages on show. It follows the end unless the reader has scrolled up.

import { $, setText } from "./dom.js";
import { AnswerView, QuestionView } from "./message.js";

const scroller = $("#scroller");
const log = $("#log");

let views = new Map();
let following = true;
let lastTop = 0;

export function showChat(chat, answer, actions) {
  const path = chat.path();
  const viewOf = ({ id, role }) =>
    views.get(id) ?? new (role === "user" ? QuestionView : AnswerView)(actions);
  const next = new Map(path.map((message) => [message.id, viewOf(message)]));
  for (const [id, view] of views) if (!next.has(id)) view.node.remove();
  views = next;
  // From the end, so that what is in sight is rendered first.
  for (const message of [...path].reverse()) {
    views.get(message.id).update(message, {
      versions: chat.versions(message),
      busy: Boolean(answer),
      last: message === path.at(-1),
      answer: answer?.message === message ? answer : null,
    });
  }
  log.append(...[...views.values()].map((view) => view.node).filter((node) => !node.isConnected));
  $("main").classList.toggle("empty", !path.length);
  showContext(path.findLast((message) => message.used));
}

export function showProgress(answer) {
  views.get(answer.message.id)?.update(answer.message, { versions: [], busy: true, last: true, answer });
  if (answer.message.used) showContext(answer.message);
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
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const top = scroller.scrollTop;
  const gap = scroller.scrollHeight - scroller.clientHeight - top;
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
  else if (scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < 2) setFollowing(true);
});
observer.observe(log);
observer.observe(scroller);
$("#latest").onclick = follow;
