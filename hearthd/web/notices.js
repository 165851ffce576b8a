// What the page tells outside the transcript.

import { $, button, el } from "./dom.js";

// Each topic has at most one notice. No text removes it.
export function notify(topic, text, ...buttons) {
  const id = `notice-${topic}`;
  const old = document.getElementById(id);
  if (old && old.firstChild.textContent === text) return;
  old?.remove();
  if (text) $("#notices").append(el("div", { id, className: "notice" }, el("p", {}, text), ...buttons));
}

export const tell = (topic, text) =>
  notify(
    topic,
    text,
    button("Dismiss", () => notify(topic)),
  );

// The connection takes its own notice away when it is back.
export const complain = (error) => tell(error.code === "network" ? "connection" : "error", error.message);

export const storageFailed = () =>
  tell("storage", "This browser cannot save, so a reload may lose your draft or sign you out.");
