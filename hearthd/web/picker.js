// Which model answers. A chat goes on with its last model, and a new chat takes the one picked last.

import { call } from "./api.js";
import { announce, connection, refreshModels } from "./connection.js";
import { $, el } from "./dom.js";

const select = $("#model");

let ofChat = "";

// The server lists its default first.
export function currentModel() {
  const named = (name) => connection.models.find(({ id }) => id === name);
  return named(ofChat) ?? named(connection.me?.preferences.model) ?? connection.models[0];
}

function showModels() {
  const names = connection.models.map(({ id }) => id);
  // Replacing the options would close a list that is open.
  if (names.join("\n") !== [...select.options].map(({ value }) => value).join("\n")) {
    select.replaceChildren(...names.map((value) => el("option", { value }, value)));
  }
  select.hidden = !names.length;
  select.disabled = names.length < 2;
  select.value = currentModel()?.id ?? "";
}

export function followChat(chat) {
  ofChat = chat.path().findLast(({ model }) => model)?.model ?? "";
  showModels();
}

select.onfocus = refreshModels; // The owner may have added one since the page was opened.
select.onchange = () => {
  ofChat = connection.me.preferences.model = select.value;
  if (connection.me.key) call("PATCH", "/me/preferences", { model: ofChat }).catch(() => {});
  announce("model");
};
addEventListener("models", showModels);
addEventListener("me", showModels);
