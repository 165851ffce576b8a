// Which model answers. A chat goes on with its last model, and a new chat takes the one picked last.

import { $, el } from "./dom.js";
import { currentServer, recall, remember } from "./settings.js";

const select = $("#model");

let models = [];
let ofChat = "";

const picked = () => recall("localStorage", "model")?.byServer?.[currentServer()];

// The server lists its default first.
export function currentModel() {
  const named = (name) => models.find(({ id }) => id === name);
  return named(ofChat) ?? named(picked()) ?? models[0];
}

export function showModels(listed) {
  const names = (list) => list.map(({ id }) => id).join("\n");
  const before = names(models);
  models = listed.filter(({ kind = "chat" }) => kind === "chat");
  // Replacing the options would close a list that is open.
  if (names(models) !== before) select.replaceChildren(...models.map(({ id }) => el("option", { value: id }, id)));
  select.hidden = !models.length;
  select.disabled = models.length < 2;
  select.value = currentModel()?.id ?? "";
}

export function followChat(chat) {
  ofChat = chat.path().findLast(({ model }) => model)?.model ?? "";
  select.value = currentModel()?.id ?? "";
}

select.onchange = () => {
  ofChat = select.value;
  const byServer = { ...recall("localStorage", "model")?.byServer, [currentServer()]: select.value };
  remember("localStorage", "model", { version: 1, byServer });
};
