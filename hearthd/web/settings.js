// The settings, and the other small values that must be written at once.

import { storageFailed } from "./notices.js";

const folder = (url) => new URL(".", url).href.slice(0, -1);

// hearthd serves the scripts one folder below the page. A static host has them beside it.
export const HOME = folder(import.meta.url) === folder(location.href) ? "" : folder(location.href);

// `area` is "localStorage" or "sessionStorage". Merely naming one throws where site data is blocked.
export function recall(area, name) {
  try {
    return JSON.parse(window[area].getItem(`hearthd.${name}`));
  } catch {
    return null;
  }
}

export function remember(area, name, value) {
  try {
    if (value) window[area].setItem(`hearthd.${name}`, JSON.stringify(value));
    else window[area].removeItem(`hearthd.${name}`);
  } catch (error) {
    storageFailed(error);
  }
}

// Keys are filed under their server's URL, so no change of server can take one along.
export const settings = { version: 1, server: "", keys: {}, system: "", temperature: null, length: null };

export const loadSettings = () => Object.assign(settings, recall("localStorage", "settings"));
export const currentServer = () => settings.server || HOME;
export const keyFor = (server) => settings.keys[server] ?? "";

export function saveSettings(server, key, others = {}) {
  loadSettings();
  Object.assign(settings, others, { server: server === HOME ? "" : server });
  if (server) settings.keys[server] = key;
  remember("localStorage", "settings", settings);
}

// The base URL in whatever was pasted, or null. Empty means this page's own server.
export function parseServer(text) {
  text = text.trim();
  if (!text) return HOME;
  try {
    const url = new URL(text.includes("://") ? text : `http://${text}`);
    if (!/^https?:$/.test(url.protocol) || url.username || url.password || url.host.includes("%"))
      return null;
    return url.origin + url.pathname.replace(/(\/v1)?(\/chat\/completions)?\/*$/, "");
  } catch {
    return null;
  }
}

loadSettings();
