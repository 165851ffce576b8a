// Signing in with a link or a key, and telling the server of a sign-out.
// A link holds an invitation that works once. The browser trades it for a sign-in: a secret of its own.

/** @import { Screen } from "./screen.js" */
/** @import { Tab } from "./tab.js" */
/** @import { Account, Named } from "./types.js" */
import { HOME, parseServer } from "./accounts.js";
import { Client } from "./api.js";
import { ask, confirm, field } from "./dialogs.js";
import { asFailure, Failure, notHearthd } from "./failures.js";
import { newId } from "./storage.js";

/**
 * @typedef {object} Link
 * @property {string} secret An invitation or a key.
 * @property {string | null} server
 * @property {boolean} isHandover This browser made it for itself, on its way to HTTPS.
 */

const INVITATION = "hi-";
const SIGN_IN = "hs-";
const REFUSED = "That link or key does not work. It may have been cut short, or revoked. Ask for a new one.";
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

/** @param {string} example */
export const serverField = (example) =>
  field("Server URL", "server", example, {
    autocapitalize: "off",
    spellcheck: false,
    inputMode: "url",
    placeholder: HOME || "http://192.168.1.20:8080",
  });

/** @param {string} text */
export function requireServer(text) {
  const server = parseServer(text);
  if (!server) throw new Failure("Give the server’s address, like http://192.168.1.20:8080", "address");
  return server;
}

/**
 * Anyone can write a link, so it changes nobody's server or sign-in without asking.
 * @param {Screen} screen
 * @param {Link} link
 */
export async function followLink(screen, { secret, server: address, isHandover }) {
  const used = screen.accounts.all.find(({ invitation }) => invitation === secret);
  if (used) return; // The browser has suggested it from its history, and is still signed in.
  const current = screen.accounts.current;
  const server = parseServer(address ?? "");
  if (server === null) throw new Failure("That link is damaged. Ask for a new one.", "address");
  if (!server) {
    // On a static host, nothing says which server the link is for.
    const save = (/** @type {any} */ fields) => signIn(screen, requireServer(fields.server.value), secret);
    return void (await ask(screen, "Sign in", [serverField(current.server)], "Sign in", save));
  }
  if (server !== current.server && server !== HOME) {
    const text = `This link sends your chats to ${server}. Go on only if you trust that server.`;
    if (!(await confirm(screen, "Use another server?", text, "Connect"))) return;
  }
  const person = await whose(screen, server, secret);
  const isSignedInThere = Boolean(current.key) && current.server === server;
  if (isSignedInThere && current.person !== person.id) {
    const text = `This link is ${person.name}’s. What you write will be kept in their chats.`;
    if (!(await confirm(screen, `Sign in as ${person.name}?`, text, "Sign in"))) return;
  } else if (isSignedInThere && !isHandover && (await works(screen, current))) {
    if (!secret.startsWith(INVITATION) && (await isSameKey(screen, current, secret))) return;
    // Most likely it is the link that this person has just made for another device.
    const text = "This device is signed in as you already. The link would take the place of that sign-in.";
    if (!(await confirm(screen, "Use this link here?", text, "Use it"))) return;
  }
  await signIn(screen, server, secret);
}

/**
 * Nothing is stored until the secret is known to work.
 * @param {Screen} screen
 * @param {string} server
 * @param {string} secret
 */
export async function signIn(screen, server, secret) {
  const { id: person, name } = await whose(screen, server, secret);
  const credentials = secret.startsWith(INVITATION)
    ? { ...(await accept(clientOf(screen, server), secret)), invitation: secret }
    : { key: secret };
  screen.tab.switchTo(screen.accounts.add({ server, person, name, ...credentials }));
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
const clientOf = ({ signal }, server, key = "", unlock = "") =>
  new Client(() => ({ server, key, unlock }), signal);

/**
 * @param {Screen} screen
 * @param {string} server
 * @param {string} secret
 * @returns {Promise<Named>}
 */
async function whose(screen, server, secret) {
  if (/[^ -~]/.test(secret)) throw new Failure(REFUSED, "key");
  const asking = secret.startsWith(INVITATION)
    ? clientOf(screen, server).call("POST", "/sign-in", { invitation: secret })
    : clientOf(screen, server, secret).call("GET", "/me");
  const person = await asking.catch((error) => {
    throw error.code === "key" ? new Failure(REFUSED, "key") : error;
  });
  if (typeof person?.id !== "string") throw notHearthd(server);
  return person;
}

/**
 * @param {Screen} screen
 * @param {Account} account
 */
const works = (screen, { server, key }) => whose(screen, server, key).then(Boolean, () => false);

/**
 * Whether the account's sign-in came from this key, as when an old link is kept as a bookmark.
 * @param {Screen} screen
 * @param {Account} account
 * @param {string} key
 */
async function isSameKey(screen, { server, key: own, unlock }, key) {
  const describe = (/** @type {string} */ secret) =>
    clientOf(screen, server, secret, unlock).call("GET", "/me");
  return (await describe(own)).key === (await describe(key)).key;
}

/**
 * @param {Client} api
 * @param {string} invitation
 */
async function accept(api, invitation) {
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
