// The controls for a chat's choices: the model, Think, libraries and the web.

/** @import { Session } from "./session.js" */
/** @import { Model } from "./types.js" */
import { choicesOf, pick, pickModel } from "./choices.js";
import { el, setText } from "./dom.js";
import { friendlyName } from "./words.js";

export const canSee = (/** @type {Model} */ model) => model.features.includes("vision");

/**
 * Two sizes of one model may differ only in what a friendly name leaves out.
 * @param {Session} session
 * @param {Model} model
 * @returns {string}
 */
export function nameAmong(session, { id }) {
  const hasTwin = session.models.some(
    (other) => other.id !== id && friendlyName(other.id) === friendlyName(id),
  );
  return hasTwin ? id.replace(/^.*\//, "") : friendlyName(id);
}

/** @param {Session} session */
function isThinking(session) {
  const { model, think } = choicesOf(session);
  return think ?? Boolean(model?.thinks_first);
}

/** @param {Session} session */
export function showSwitches(session) {
  /** @type {HTMLSelectElement} */
  const select = session.find("#model");
  select.onchange = () => pickModel(session, select.value);
  session.find("#think").onclick = () => pick(session, { think: !isThinking(session) });
  session.find("#search-web").onclick = () => pick(session, { web: !choicesOf(session).web });
  session.find("#pick-libraries").onclick = () =>
    session
      .load("libraries")
      .then(({ pickLibraries }) => pickLibraries(session))
      .catch(session.complain);
  session.watch(() => {
    drawModels(session, select);
    drawSwitches(session);
  });
}

/**
 * @param {Session} session
 * @param {HTMLSelectElement} select
 */
function drawModels(session, select) {
  const models = session.modelsOf("chat");
  const options = models.map((model) => {
    const thinking = model.thinking_switch ? "can think" : model.thinks_first && "thinks first";
    const label = [nameAmong(session, model), canSee(model) && "sees pictures", thinking].filter(Boolean);
    return el("option", { value: model.id }, label.join(" · "));
  });
  // Replacing the options would close a list that is open.
  const areSame =
    options.length === select.length && options.every((option, at) => option.isEqualNode(select.item(at)));
  if (!areSame) select.replaceChildren(...options);
  select.hidden = !models.length;
  select.disabled = models.length < 2;
  const chosen = choicesOf(session).model?.id ?? "";
  if (select.value !== chosen) select.value = chosen;
}

/** @param {Session} session */
function drawSwitches(session) {
  const { chat, me } = session;
  const { model, libraries, web } = choicesOf(session);
  const think = session.find("#think");
  think.hidden = chat.local || !model?.thinking_switch;
  think.ariaPressed = String(isThinking(session));

  session.find("#search-in").hidden = chat.local || !(me.libraries.length || me.web_search);
  const names = me.libraries.filter(({ id }) => libraries.includes(id)).map(({ name }) => name);
  const picker = session.find("#pick-libraries");
  picker.hidden = !me.libraries.length;
  picker.classList.toggle("on", names.length > 0);
  setText(session.find("#pick-libraries span"), names.join(", ") || "Libraries");
  const webSwitch = session.find("#search-web");
  webSwitch.hidden = !me.web_search;
  webSwitch.ariaPressed = String(web);
}
