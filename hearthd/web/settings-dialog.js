// A person's settings, their devices, and their chats as a file.

import { call } from "./api.js";
import { exportChats } from "./backup.js";
import { announce, connection, refreshMe } from "./connection.js";
import { ask, changedFields, confirm, field, keysMadeBy, listRow } from "./dialogs.js";
import { $, button, counted, el, sizeInWords } from "./dom.js";
import { linkStart, showInvitation } from "./invitation.js";
import { listLocalChats } from "./local-chats.js";
import { complain } from "./notices.js";
import { changePin } from "./pin.js";
import { ruleRows } from "./rules.js";

function devices() {
  const list = el("ul", { className: "list" });
  const draw = () =>
    list.replaceChildren(...connection.me.keys.map(row), listRow("", "", button("Add a device", add)));
  const redraw = () => refreshMe().then(draw, () => {});

  function row({ name, created, made }) {
    const since = `Added ${new Date(created * 1000).toLocaleDateString()}`;
    if (name === connection.me.key) return listRow(name, `${since} · this device`);
    const revoke = () => call("DELETE", `/me/keys/${encodeURIComponent(name)}`).then(redraw);
    const text = `Its key stops working. Your chats are kept.${keysMadeBy({ made })}`;
    return listRow(
      name,
      since,
      button("Remove", () => confirm(`Remove ${name}?`, text, "Remove", revoke)),
    );
  }

  function add() {
    const usual = `${connection.me.name.replace(/[()]/g, "").slice(0, 50)} phone`;
    ask(
      "Add a device",
      [field("Its name", "device", usual, { required: true })],
      "Make a QR code",
      async (fields) => {
        showInvitation(await call("POST", "/me/keys", { name: fields.device.value, link: linkStart() }));
        redraw();
      },
    );
  }

  draw();
  return list;
}

async function exportAll() {
  const [result, { length }] = [await exportChats(), await listLocalChats("")];
  const note = ` It leaves out ${counted(length, "chat")} under “Only in this browser”: Move… there has its own export.`;
  return length ? result + note : result;
}

function backup() {
  const { used, limit } = connection.me.storage;
  const result = el("small", { role: "status" }, "Import takes ChatGPT’s and Open WebUI’s exports too.");
  const report = async (work) => {
    result.textContent = "Working…";
    result.textContent = await work.catch((error) => error.message);
  };
  const input = el("input", {
    id: "import-file",
    type: "file",
    accept: ".json,.zip,application/json,application/zip",
    hidden: true,
  });
  input.onchange = async () => {
    const [[file], showProgress] = [input.files, (text) => (result.textContent = text)];
    if (file) await report(import("./import.js").then(({ importChats }) => importChats(file, showProgress)));
    input.value = "";
  };
  const room = sizeInWords(used) + (limit === null ? "" : ` of ${sizeInWords(limit)}`);
  const buttons = [button("Export", () => report(exportAll())), button("Import", () => input.click())];
  return [el("ul", { className: "list" }, listRow("All your chats", room, ...buttons)), input, result];
}

async function openSettings() {
  await refreshMe().catch(() => {});
  if (!connection.me?.key) return announce("sign-in");
  const { preferences: own, fixed_system_prompt: fixed } = connection.me;
  const prompt = fixed
    ? { rows: 1, disabled: true, placeholder: "Set by the server’s owner" }
    : { rows: 3, placeholder: "What should the model know, and how should it answer?" };
  const figures = [
    field("Temperature", "temperature", own.temperature, {
      type: "number",
      min: 0,
      max: 2,
      step: "any",
      placeholder: "Model’s own",
    }),
    field("Output length, tokens", "most", own.length, {
      type: "number",
      min: 1,
      max: 1 << 24,
      placeholder: "No limit",
    }),
  ];
  const pinRow = () =>
    listRow(
      "PIN",
      connection.me.pin ? "On" : "Keeps others at this browser out of your chats",
      button(connection.me.pin ? "Change" : "Set a PIN", () =>
        changePin().then(() => list.lastChild.replaceWith(pinRow())),
      ),
    );
  const libraries = listRow(
    "Libraries",
    "Documents that answers can draw on",
    button("Open", () => import("./libraries.js").then(({ openLibraries }) => openLibraries(), complain)),
  );
  const list = el("ul", { className: "list" }, ...ruleRows(), libraries, pinRow());
  const parts = [
    field("About you", "system", fixed ? "" : own.system, prompt, "textarea"),
    connection.listener && (await import("./voice.js")).languageField(),
    el("details", {}, el("summary", {}, "Advanced"), el("div", { className: "pair" }, ...figures)),
    list,
    el("h3", {}, "Your devices"),
    devices(),
    ...backup(),
  ];
  ask("Settings", parts, "Save", async (fields) => {
    const { system, language, temperature, most } = changedFields(fields);
    const number = (text) => text && Number(text);
    const changes = {
      system,
      language,
      temperature: temperature === "" ? null : number(temperature),
      length: most === "" ? null : number(most),
    };
    connection.me.preferences = await call("PATCH", "/me/preferences", changes);
  });
  $("dialog:last-of-type h2").tabIndex = -1;
  $("dialog:last-of-type h2").focus(); // A field would bring up the keyboard.
}

$("#open-settings").onclick = openSettings;
