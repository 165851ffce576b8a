// Who has signed in on this device. A tab is one person's for its whole life: switching loads it afresh.

import { forgetAll, newId, recall, remember } from "./storage.js";

const folder = (url) => new URL(".", url).href.slice(0, -1);

// hearthd serves the scripts one folder below the page. A static host has them beside it.
export const HOME = folder(import.meta.url) === folder(location.href) ? "" : folder(location.href);

export const isLoopback = (url) => /^https?:\/\/(localhost|127\.[\d.]+|\[::1\])([:/]|$)/.test(url);

// Each has its key filed with its server's URL, so no change of server can take a key along.
const read = () => recall("localStorage", "accounts") ?? { version: 1, list: [], last: null };
const write = (changes) => remember("localStorage", "accounts", { ...read(), ...changes });

export const allAccounts = () => read().list;

// Release 1.0 kept one key for each server among its settings.
function adoptOldKeys() {
  const old = recall("localStorage", "settings");
  if (!old?.keys || !Object.keys(old.keys).length) return;
  const chosen = old.server || HOME;
  const adopted = Object.entries(old.keys)
    .filter(([server, key]) => key || server === chosen)
    .map(([server, key]) => ({ slot: newId(), server, key, name: "" }));
  write({
    list: [...allAccounts(), ...adopted],
    last: adopted.find(({ server }) => server === chosen)?.slot,
  });
  if (allAccounts().length) remember("localStorage", "settings", { ...old, keys: {} });
}
adoptOldKeys();

const slot = recall("sessionStorage", "account") ?? read().last ?? "nobody";
remember("sessionStorage", "account", slot);

// With no key, a trusted network may still let this device in.
export const account = allAccounts().find((each) => each.slot === slot) ?? { slot, server: HOME, key: "" };

export function amend(whose, changes) {
  Object.assign(whose, changes);
  write({ list: allAccounts().map((each) => (each.slot === whose.slot ? { ...each, ...changes } : each)) });
}

export function noteIdentity({ id: person, name, admin = false, locked = false, pin = locked }) {
  const facts = { person, name, admin, pin };
  if (Object.entries(facts).some(([fact, value]) => account[fact] !== value)) amend(account, facts);
}

export function forgetDrafts() {
  for (const area of ["sessionStorage", "localStorage"]) forgetAll(area, `draft.${slot}.`);
}
// A draft would be on show before the PIN is asked for.
if (account.pin && !account.unlock) forgetDrafts();

// Whenever one person is at this browser, the others must give their PINs again.
function lockAllBut(present) {
  for (const each of allAccounts()) if (each.unlock && each.slot !== present) amend(each, { unlock: "" });
}
lockAllBut(slot);
for (const name of ["focus", "pointerdown", "keydown"]) addEventListener(name, () => lockAllBut(slot));

// A person's new key takes the place of their old one.
export function signIn(server, key, { id: person, name }) {
  const same = (each) => each.server === server && (each.person === person || each.key === key);
  const fresh = { slot: allAccounts().find(same)?.slot ?? newId(), server, key, person, name };
  write({ list: [...allAccounts().filter((each) => !same(each)), fresh] });
  return fresh;
}

export function switchTo(other) {
  lockAllBut(other.slot === slot && slot);
  write({ last: other.slot });
  remember("sessionStorage", "account", other.slot);
  if (recall("sessionStorage", "account") !== other.slot) {
    Object.assign(account, other); // Storage is blocked, so a reload would forget the key.
    return dispatchEvent(new Event("account"));
  }
  startAfresh();
}

export function signOut() {
  write({ list: allAccounts().filter((each) => each.slot !== slot), last: null });
  leave();
}

function leave() {
  forgetDrafts();
  remember("sessionStorage", "account", "nobody");
  startAfresh();
}

export function startAfresh() {
  if (account.unlock && !allAccounts().some((each) => each.slot === slot && each.unlock)) forgetDrafts();
  // One sign-out is several changes to storage, and each would start the reload over again.
  if (document.body.hidden) return;
  dispatchEvent(new Event("leaving"));
  history.replaceState(null, "", location.pathname + location.search);
  reload();
}

// A reload can be slow, or be stopped. The last person's chats must not stay on show meanwhile.
function reload() {
  document.body.hidden = true;
  location.reload();
}

function followOtherTabs() {
  const stored = allAccounts().find((each) => each.slot === slot);
  if (!stored) return account.key && leave();
  if (account.unlock && !stored.unlock) return startAfresh();
  if (stored.key === account.key && stored.unlock === account.unlock) return;
  Object.assign(account, stored);
  dispatchEvent(new Event("account"));
}
addEventListener("storage", followOtherTabs);
addEventListener("pageshow", ({ persisted }) => persisted && reload());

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
