// Small values in this browser's storage.

import { storageFailed } from "./notices.js";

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
  } catch {
    storageFailed();
  }
}

export function forgetAll(area, prefix) {
  for (const name of Object.keys(window[area])) {
    if (name.startsWith(`hearthd.${prefix}`)) window[area].removeItem(name);
  }
}

// crypto.randomUUID is missing over plain HTTP.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join(
    "",
  );
