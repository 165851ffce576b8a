// A link holds an invitation that works once. The browser trades it for a sign-in: a secret of its own.

/** @import { Tab } from "./tab.js" */
/** @import { Account } from "./types.js" */
import { Client } from "./api.js";
import { asFailure } from "./failures.js";
import { newId } from "./storage.js";

/**
 * @typedef {object} Link
 * @property {string} secret An invitation or a key.
 * @property {string | null} server
 * @property {boolean} isHandover This browser made it for itself, on its way to HTTPS.
 */

const SIGN_IN = "hs-";
const ATTEMPTS = 3;

/**
 * @param {string} fragment
 * @returns {Link | null}
 */
export function readLink(fragment) {
  const fields = new URLSearchParams(fragment.replaceAll("+", "%2B"));
  if (!["invitation", "key", "server"].some((name) => fields.has(name))) return null;
  const secret = (fields.get("invitation") ?? fields.get("key") ?? "").trim();
  return { secret, server: fields.get("server"), isHandover: fields.has("handover") };
}

/** Takes a link out of the address bar. */
export function takeLink() {
  const link = readLink(location.hash.slice(1));
  const chat = new URLSearchParams(location.hash.slice(1)).get("chat");
  const rest = link?.isHandover && chat ? `#chat=${encodeURIComponent(chat)}&handover` : "";
  if (link) history.replaceState(null, "", location.pathname + location.search + rest);
  return link;
}

/**
 * A browser never keeps a key, which would work in apps with no PIN, and would outlast a sign-out.
 * If the trade fails, the key serves until the next try.
 * @param {Tab} tab
 * @param {Account} account
 */
export async function tradeKey(tab, account) {
  if (!account.key || account.key.startsWith(SIGN_IN)) return;
  const api = tab.clientFor(account);
  try {
    const { invitation } = await api.call("POST", "/me/invitation", {});
    const traded = await accept(api, invitation);
    if (tab.accounts.inSlot(account.slot)?.key === account.key) tab.accounts.amend(account.slot, traded);
  } catch (error) {
    asFailure(error);
  }
}

/** @param {Tab} tab */
export function tellOfSignOuts(tab) {
  for (const signOut of tab.accounts.signOuts) {
    const telling = clientOf(tab, signOut.server).call("POST", "/sign-out", signOut, { keepalive: true });
    telling.then(() => tab.accounts.forgetSignOut(signOut), asFailure);
  }
}

/**
 * @param {{ signal: AbortSignal }} owner
 * @param {string} server
 */
export const clientOf = ({ signal }, server, key = "", unlock = "") =>
  new Client(() => ({ server, key, unlock }), signal);

/**
 * @param {Client} api
 * @param {string} invitation
 */
export async function accept(api, invitation) {
  const secret = SIGN_IN + newId(24);
  // The server takes the same secret again, so a lost reply does not use the invitation up.
  for (let attempt = 1; ; attempt++) {
    try {
      const { browser } = await api.call("POST", "/sign-in", { invitation, secret });
      return { key: secret, browser };
    } catch (error) {
      if (asFailure(error).code !== "network" || attempt === ATTEMPTS) throw error;
      await api.pause(1);
    }
  }
}
