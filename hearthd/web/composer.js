// The box to type in. Each tab keeps its own draft for each chat.

import { $, fitHeight, isComposing, isTouch, submitOnEnter } from "./dom.js";
import { recall, remember } from "./settings.js";

const text = $("#text");
let draftName = "";

function changed() {
  $("#send").disabled = !text.value.trim();
  fitHeight(text);
  remember("sessionStorage", draftName, text.value);
}

// On a touch screen, focus would cover the answer with the keyboard.
export function focusComposer() {
  if (!isTouch()) text.focus();
}

export function showDraft(name) {
  draftName = `draft.${name}`;
  text.value = recall("sessionStorage", draftName) ?? "";
  changed();
}

export function showBusy(busy) {
  if (document.activeElement === $(busy ? "#send" : "#stop")) focusComposer();
  $("#send").hidden = busy;
  $("#stop").hidden = !busy;
}

export function startComposer({ send, stop }) {
  text.oninput = changed;
  submitOnEnter(text);
  $("#composer").onsubmit = (event) => {
    event.preventDefault();
    const message = text.value;
    if (!message.trim() || $("#send").hidden) return;
    text.value = "";
    changed();
    send(message);
  };
  $("#stop").onclick = stop;
  addEventListener("keydown", (event) => {
    const elsewhere = event.target.closest("dialog, nav, form:not(#composer)");
    if (event.key === "Escape" && !elsewhere && !isComposing(event)) stop();
  });
}
