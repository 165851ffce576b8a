// What the page tells and asks outside the transcript.

import { $, button, el } from "./dom.js";

// Each topic has at most one notice. No text removes it.
export function notify(topic, text, ...buttons) {
  const id = `notice-${topic}`;
  const old = document.getElementById(id);
  if (old?.firstChild.textContent === text) return;
  old?.remove();
  if (text) $("#notices").append(el("div", { id, className: "notice" }, el("p", {}, text), ...buttons));
}

export function storageFailed(error) {
  const text =
    error?.name === "VersionError"
      ? "These chats were saved by a newer version of this page. Reload, or update hearthd."
      : "This browser cannot save. Allow site data for this page, or delete old chats to make room.";
  notify(
    "storage",
    text,
    button("Dismiss", () => notify("storage")),
  );
}

export function confirm(title, text, verb) {
  const cancel = el("button", { autofocus: true }, "Cancel");
  const accept = el("button", { value: "yes", className: "primary" }, verb);
  const buttons = el("div", { className: "buttons" }, cancel, accept);
  const form = el("form", { method: "dialog" }, el("h2", {}, title), el("p", {}, text), buttons);
  const dialog = el("dialog", {}, form);
  dialog.setAttribute("aria-label", title);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
