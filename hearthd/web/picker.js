// Which model answers. A chat goes on with its last model, and a new chat takes the one picked last.

import { account } from "./accounts.js";
import { call } from "./api.js";
import { announce, connection, refreshModels } from "./connection.js";
import { $, el } from "./dom.js";
import { notify } from "./notices.js";
import { recall, remember } from "./storage.js";
import { friendlyName } from "./words.js";

const select = $("#model");

let chat = null;
let ofChat = "";

const sees = (model) => model.features?.includes("vision");
// Two sizes of one model may differ only in what a friendly name leaves out.
const nameOf = ({ id }) =>
  connection.models.some((other) => other.id !== id && friendlyName(other.id) === friendlyName(id))
    ? id.replace(/^.*\//, "")
    : friendlyName(id);
// A pick holds until the chat's next answer, which may be asked for on another device.
const pickName = () => `draft.${account.slot}.model.${chat.id}.${chat.leaf}`;

// The server lists its default first.
export function currentModel() {
  const named = (name) => connection.models.find(({ id }) => id === name);
  return named(ofChat) ?? named(connection.me?.preferences.model) ?? connection.models[0];
}

function showModels() {
  const { models } = connection;
  const labels = models.map((model) =>
    [
      nameOf(model),
      sees(model) && "sees pictures",
      model.thinking_switch ? "can think" : model.thinks_first && "thinks first",
    ]
      .filter(Boolean)
      .join(" · "),
  );
  // Replacing the options would close a list that is open.
  if (labels.join("\n") !== [...select.options].map(({ textContent }) => textContent).join("\n")) {
    select.replaceChildren(...models.map(({ id }, at) => el("option", { value: id }, labels[at])));
  }
  select.hidden = !models.length;
  select.disabled = models.length < 2;
  select.value = currentModel()?.id ?? "";
  warnIfBlind();
}

// Otherwise the model would make up what the picture shows.
export function warnIfBlind() {
  const model = currentModel();
  const hasPicture = chat?.path().some(({ files }) => files.some(({ picture }) => picture));
  const seeing = connection.models.find(sees);
  const fix = seeing ? ` Pick ${nameOf(seeing)} at the top to ask about them.` : "";
  notify(
    "blind",
    hasPicture && model && !sees(model) && `${nameOf(model)} cannot see this chat’s pictures.${fix}`,
  );
}

export function followChat(shown) {
  chat = shown;
  ofChat = recall("sessionStorage", pickName()) ?? chat.path().findLast(({ model }) => model)?.model ?? "";
  showModels();
}

select.onfocus = refreshModels; // The owner may have added one since the page was opened.
select.onchange = () => {
  ofChat = connection.me.preferences.model = select.value;
  if (connection.me.key) call("PATCH", "/me/preferences", { model: ofChat }).catch(() => {});
  if (chat.leaf && !chat.temporary) remember("sessionStorage", pickName(), ofChat);
  warnIfBlind();
  announce("model");
};
addEventListener("models", showModels);
addEventListener("me", showModels);
