// Dialogs, and the fields and lists in them.

/** @import { Screen } from "./screen.js" */
import { button, copyButton, el } from "./dom.js";

/** @typedef {HTMLElement | string | number | false | null | undefined} Part What is empty or false is left out. */

/**
 * Gives whether the dialog was saved, once it has closed.
 * @param {Screen} screen
 * @param {string} title
 * @param {Part[]} parts
 * @param {string} [verb] The name of the button that saves. Without one, the dialog only shows something.
 * @param {(fields: any) => unknown} [save] If it throws, the dialog stays and shows why.
 * @returns {Promise<boolean>}
 */
export function ask(screen, title, parts, verb, save) {
  const open = [...screen.root.querySelectorAll("dialog[open]")];
  const isSecondTap = open.some(({ ariaLabel }) => ariaLabel === title);
  if (isSecondTap || screen.signal.aborted) return Promise.resolve(false);
  const problem = el("p", { className: "problem", role: "alert" });
  const cancel = button(verb ? "Cancel" : "Done", () => dialog.close());
  const accept = verb && el("button", { className: "primary" }, verb);
  const buttons = el("div", { className: "buttons" }, cancel, accept);
  const form = el("form", {}, el("h2", { dir: "auto", tabIndex: -1 }, title), ...parts, problem, buttons);
  const dialog = el("dialog", { ariaLabel: title }, form);
  (form.querySelector("input:not([hidden]), textarea") ?? cancel).autofocus = true;
  form.onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    if (!accept) return;
    accept.disabled = true;
    problem.textContent = "";
    try {
      await save?.(form.elements);
      dialog.close("saved");
    } catch (error) {
      showProblem(form, problem, /** @type {Error} */ (error));
    }
    accept.disabled = false;
  };
  screen.root.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "saved");
    };
  });
}

/**
 * The message goes under the field that the server names, so it takes the `reason`, which lacks that name.
 * @param {HTMLFormElement} form
 * @param {HTMLElement} problem
 * @param {Error & { param?: string, reason?: string }} error
 */
function showProblem(form, problem, { message, param, reason }) {
  const culprit = form.elements.namedItem(param?.split(".")[0] ?? "");
  const label = culprit instanceof Element ? culprit.closest("label") : null;
  problem.textContent = reason ? reason[0].toUpperCase() + reason.slice(1) : message;
  if (label) (label.closest(".pair") ?? label).after(problem);
  else form.lastChild?.before(problem);
  problem.scrollIntoView({ block: "nearest" });
}

/**
 * @param {Screen} screen
 * @param {string} title
 * @param {string} text
 * @param {string} [verb]
 * @param {() => unknown} [act]
 */
export const confirm = (screen, title, text, verb, act) => ask(screen, title, [el("p", {}, text)], verb, act);

/**
 * @param {string} label
 * @param {string} name
 * @param {unknown} value
 */
export function field(label, name, value, properties = {}, tag = "input") {
  const input = el(tag, { name, defaultValue: value ?? "", autocomplete: "off", dir: "auto", ...properties });
  return el("label", {}, label, input);
}

/**
 * @param {Part} label
 * @param {string} name
 * @param {boolean} checked
 */
export function checkbox(label, name, checked, value = "on") {
  const input = el("input", { type: "checkbox", name, value, defaultChecked: checked });
  return el("label", { className: "check" }, input, label);
}

/**
 * A name with a note under it, and its buttons.
 * @param {Part} name
 * @param {Part} note
 * @param {Part[]} buttons
 * @returns {HTMLElement}
 */
export const listRow = (name, note, ...buttons) =>
  el("li", {}, el("div", {}, el("span", { dir: "auto" }, name), note && el("small", {}, note)), ...buttons);

/**
 * @param {string} label
 * @param {string} text
 */
export function copyable(label, text) {
  const copy = copyButton(`Copy ${label}`, () => text);
  return el("div", { className: "copyable" }, el("code", { ariaLabel: label }, text), copy);
}

export const command = (/** @type {string} */ text) => copyable("command", text);

export const FORGOTTEN_PIN =
  "If you forget it, whoever runs this server can take it off, in the owner’s view or on the server.";

/**
 * @param {string} label
 * @param {string} name
 */
export const pinField = (label, name, required = true) =>
  field(label, name, "", { type: "password", inputMode: "numeric", required, dir: "ltr" });
