// Finds out whether the server can be used, and says so until it can.

import { Failure, notHearthd, request } from "./api.js";
import { $, button } from "./dom.js";
import { notify } from "./notices.js";
import { showModels } from "./picker.js";
import { openSettings } from "./settings-dialog.js";
import { currentServer } from "./settings.js";

export const connection = { ready: false };

// On a small machine that also runs the server, the model pays for each frame.
export function paintInterval() {
  const sameMachine = /^https?:\/\/(localhost|127\.[\d.]+|\[::1\])([:/]|$)/.test(currentServer());
  return sameMachine && navigator.hardwareConcurrency <= 4 ? 400 : 80;
}

let latest = 0;
let timer;

const listModels = async () => [...(await (await request("/v1/models")).json()).data];

// The owner may have added a model since the page was opened.
function refreshModels() {
  if (connection.ready) listModels().then(showModels, () => {});
}
addEventListener("focus", refreshModels);
$("#model").onfocus = refreshModels;

export async function connect() {
  const attempt = ++latest;
  clearTimeout(timer);
  let models, failure;
  try {
    if ((await (await request("/health")).json()).status !== "ok") throw notHearthd(currentServer());
    if (attempt !== latest) return;
    models = await listModels();
  } catch (error) {
    failure = error instanceof Failure ? error : notHearthd(currentServer());
  }
  if (attempt !== latest) return;
  connection.ready = !failure;
  showModels(models ?? []);
  const fix = failure?.code === "loading" ? null : button("Open settings", () => openSettings());
  notify("connection", failure?.message, fix);
  // Retrying a wrong key would only get this address throttled.
  if (failure && failure.code !== "settings")
    timer = setTimeout(connect, failure.code === "loading" ? 1000 : 5000);
  dispatchEvent(new Event("connection"));
}
