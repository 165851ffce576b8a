// The two ways to change the settings: the dialog, and a link.

import { $ } from "./dom.js";
import { confirm, notify } from "./notices.js";
import { HOME, currentServer, keyFor, parseServer, saveSettings, settings } from "./settings.js";

const dialog = $("#settings");
const form = dialog.querySelector("form");
const field = (name) => form.elements.namedItem(name);
const number = (name) => (field(name).value === "" ? null : field(name).valueAsNumber);
const announce = () => dispatchEvent(new Event("settings"));

let keyIsNew = false;

export function openSettings(newKey = "") {
  keyIsNew = Boolean(newKey);
  field("server").value = currentServer();
  field("server").placeholder = HOME || "http://192.168.1.20:8080";
  field("server").setCustomValidity("");
  field("key").value = newKey || keyFor(currentServer());
  for (const name of ["system", "temperature", "length"]) field(name).value = settings[name] ?? "";
  $("#backup-result").textContent = "";
  dialog.showModal();
}

field("key").oninput = () => (keyIsNew = true);

field("server").oninput = ({ target }) => {
  const server = parseServer(target.value);
  target.setCustomValidity(server === null ? "Give an address like http://192.168.1.20:8080" : "");
  if (!keyIsNew) field("key").value = keyFor(server);
};

form.onsubmit = () => {
  const server = parseServer(field("server").value);
  saveSettings(server, keyIsNew ? field("key").value.trim() : keyFor(server), {
    system: field("system").value,
    temperature: number("temperature"),
    length: number("length"),
  });
  announce();
};

$("#open-settings").onclick = () => openSettings();
$("#close-settings").onclick = () => dialog.close();

// Takes #key=... and #server=... Anyone can write such a link, so it replaces nothing without asking.
export async function acceptLink() {
  const link = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  if (!link.has("key") && !link.has("server")) return;
  history.replaceState(null, "", location.pathname + location.search);
  const key = link.get("key")?.trim() ?? "";
  const server = parseServer(link.get("server") ?? "");
  const broken = server === null || /[^ -~]/.test(key);
  notify("link", broken ? "That link is damaged. Ask for a new one, or fill in Settings." : "");
  if (broken) return;
  if (!server) return openSettings(key); // On a static host, nothing says whose key this is.

  if (server !== currentServer()) {
    const text = `This link sends your chats to ${server} from now on. Go on only if you trust that server.`;
    if (!(await confirm("Use another server?", text, "Connect"))) return;
  }
  if (key && keyFor(server) && key !== keyFor(server)) {
    const text = `This browser already has a different key for ${server}.`;
    if (!(await confirm("Replace your key?", text, "Replace"))) return;
  }
  saveSettings(server, key || keyFor(server));
  announce();
}
