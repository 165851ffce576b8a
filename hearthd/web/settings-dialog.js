// A person's settings, their devices, and their chats as a file.

/** @import { Session } from "./session.js" */
/** @import { Key } from "./types.js" */
import { exportChats } from "./backup.js";
import { ask, confirm, field, listRow } from "./dialogs.js";
import { changedFields, keysMadeBy } from "./settings-forms.js";
import { button, counted, el, sizeInWords } from "./dom.js";
import { invite, suggestedName } from "./invitation.js";
import { changePin } from "./pin.js";
import { hoursInWords } from "./words.js";

/** @param {Session} session */
export function openSettings(session) {
  const { preferences, fixed_system_prompt: isFixed } = session.me;
  const prompt = isFixed
    ? { rows: 1, disabled: true, placeholder: "Set by the server’s owner" }
    : { rows: 3, placeholder: "What should the model know, and how should it answer?" };
  const temperature = { type: "number", min: 0, max: 2, step: "any", placeholder: "Model’s own" };
  const length = { type: "number", min: 1, max: 1 << 24, placeholder: "No limit" };
  const figures = el(
    "div",
    { className: "pair" },
    field("Temperature", "temperature", preferences.temperature, temperature),
    field("Output length, tokens", "most", preferences.length, length),
  );
  const general = el("ul", { className: "list" });
  const devices = el("ul", { className: "list" });
  const room = el("span");
  const parts = [
    field("About you", "system", isFixed ? "" : preferences.system, prompt, "textarea"),
    session.voice?.languageField(),
    el("details", {}, el("summary", {}, "Advanced"), figures),
    general,
    el("h3", {}, "Your devices"),
    devices,
    ...transferParts(session, room),
  ];
  let drawn = "";
  const draw = () => {
    const { me } = session;
    const { used, limit } = me.storage;
    room.textContent = sizeInWords(used) + (limit === null ? "" : ` of ${sizeInWords(limit)}`);
    const facts = JSON.stringify([me.keys, me.pin, me.hours, me.left_today]);
    if (facts === drawn) return;
    drawn = facts;
    general.replaceChildren(...generalRows(session));
    devices.replaceChildren(...deviceRows(session));
  };
  draw();
  const closed = ask(session, "Settings", parts, "Save", (fields) => save(session, fields));
  session.watchServer(draw, closed);
  session.refresh(); // The server says nothing when only the figures change.
  general.closest("dialog")?.querySelector("h2")?.focus(); // A field would bring up the keyboard.
}

/**
 * @param {Session} session
 * @param {any} fields
 */
async function save(session, fields) {
  const { system, language, temperature, most } = changedFields(fields);
  // An empty field leaves the choice to the server.
  const number = (/** @type {string | undefined} */ text) => (text === "" ? null : text && Number(text));
  const changes = { system, language, temperature: number(temperature), length: number(most) };
  session.me.preferences = await session.api.call("PATCH", "/me/preferences", changes);
}

/** @param {Session} session */
function generalRows(session) {
  const { hours, left_today: left, pin } = session.me;
  const openLibraries = () =>
    session.load("libraries").then((module) => module.openLibraries(session), session.complain);
  const rows = [];
  if (hours.length) rows.push(listRow("Your hours", hoursInWords(hours)));
  if (left !== null)
    rows.push(listRow("Left today", `${Math.ceil(left * 100)}% of your share. It fills again at midnight.`));
  rows.push(listRow("Libraries", "Documents that answers can draw on", button("Open", openLibraries)));
  const setPin = button(pin ? "Change" : "Set a PIN", () => changePin(session));
  rows.push(listRow("PIN", pin ? "On" : "Keeps others at this browser out of your chats", setPin));
  return rows;
}

/** @param {Session} session */
function deviceRows(session) {
  const { me, api } = session;
  const row = (/** @type {Key} */ key) => {
    const since = `Added ${new Date(key.created * 1000).toLocaleDateString()}`;
    if (key.name === me.key) return listRow(key.name, `${since} · this device`);
    const revoke = () => api.call("DELETE", `/me/keys/${encodeURIComponent(key.name)}`);
    const text = `Its key stops working. Your chats are kept.${keysMadeBy(key)}`;
    const remove = button("Remove", () => confirm(session, `Remove ${key.name}?`, text, "Remove", revoke));
    return listRow(key.name, key.claimed ? since : `${since} · its link has not been opened`, remove);
  };
  const form = { title: "Add a device", label: "Its name", name: suggestedName(me.name), path: "/me/keys" };
  return [
    ...me.keys.map(row),
    listRow(
      "",
      "",
      button("Add a device", () => invite(session, form)),
    ),
  ];
}

/**
 * @param {Session} session
 * @param {HTMLElement} room
 */
function transferParts(session, room) {
  const result = el("small", { role: "status" }, "Import takes ChatGPT’s and Open WebUI’s exports too.");
  const show = (/** @type {string} */ text) => result.replaceChildren(text);
  const report = async (/** @type {() => Promise<string>} */ work) => {
    show("Working…");
    show(await work().catch((error) => error.message));
  };
  const exportAll = async () => {
    const done = await exportChats(session.api);
    const local = session.localChats?.matching("").length;
    const note = `It leaves out ${counted(local, "chat")} under “Only in this browser”: Move… there has its own export.`;
    return local ? `${done} ${note}` : done;
  };
  const accept = ".json,.zip,application/json,application/zip";
  const input = el("input", { id: "import-file", type: "file", accept, hidden: true });
  input.onchange = async () => {
    const [file] = input.files;
    if (file) await report(async () => (await session.load("import")).importChats(session.api, file, show));
    input.value = "";
    session.refresh();
  };
  const buttons = [button("Export", () => report(exportAll)), button("Import", () => input.click())];
  return [el("ul", { className: "list" }, listRow("All your chats", room, ...buttons)), input, result];
}
