// Dialogs that are made when they are needed.

import { button, el } from "./dom.js";

// `save` gets the form's fields. If it throws, the dialog stays and shows why. Gives whether it was saved.
export function ask(title, parts, verb, save = () => {}) {
  // A second tap, while the first was waiting for the server.
  if ([...document.querySelectorAll("dialog[open]")].some(({ ariaLabel }) => ariaLabel === title))
    return Promise.resolve(false);
  const problem = el("p", { className: "problem", role: "alert" });
  const cancel = button(verb ? "Cancel" : "Done", () => dialog.close());
  const accept = verb && el("button", { className: "primary" }, verb);
  const form = el(
    "form",
    {},
    el("h2", {}, title),
    ...parts,
    problem,
    el("div", { className: "buttons" }, cancel, accept),
  );
  const dialog = el("dialog", { ariaLabel: title }, form);
  cancel.autofocus = !form.querySelector("input, textarea");
  form.onsubmit = async (event) => {
    event.preventDefault();
    accept.disabled = true;
    problem.textContent = "";
    try {
      await save(form.elements);
      dialog.close("saved");
    } catch (error) {
      // The message goes under the field that the server names, so `reason` leaves that name out.
      const culprit = form.elements.namedItem(error.param?.split(".")[0] ?? "")?.closest?.("label");
      const text = error.reason ?? error.message;
      problem.textContent = error.reason ? text[0].toUpperCase() + text.slice(1) : text;
      if (culprit) (culprit.closest(".pair") ?? culprit).after(problem);
      else form.lastChild.before(problem);
      problem.scrollIntoView({ block: "nearest" });
    }
    accept.disabled = false;
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "saved");
    };
  });
}

export const confirm = (title, text, verb, act) => ask(title, [el("p", {}, text)], verb, act);

// For a dialog that revokes a key.
export const keysMadeBy = ({ made }) =>
  made?.length ? ` It added these keys, which will still work: ${made.join(", ")}.` : "";

export const field = (label, name, value, properties = {}, tag = "input") =>
  el(
    "label",
    {},
    label,
    el(tag, { name, defaultValue: value ?? "", autocomplete: "off", dir: "auto", ...properties }),
  );

export const checkbox = (label, name, checked, value = "on") =>
  el(
    "label",
    { className: "check" },
    el("input", { type: "checkbox", name, value, defaultChecked: checked }),
    label,
  );

// What the user has changed, and nothing else, so that another device's changes stand.
export function changedFields(fields) {
  const isBox = (each) => each.type === "checkbox";
  const changed = [...fields].filter(
    (each) =>
      each.name && (isBox(each) ? each.checked !== each.defaultChecked : each.value !== each.defaultValue),
  );
  return Object.fromEntries(changed.map((each) => [each.name, isBox(each) ? each.checked : each.value]));
}

// A name with a note under it, and its buttons.
export const listRow = (name, note, ...buttons) =>
  el("li", {}, el("div", {}, el("span", { dir: "auto" }, name), note && el("small", {}, note)), ...buttons);
