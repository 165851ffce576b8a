// Signs in with a link or a key. It is loaded only when one is opened or pasted.

/** @import { Screen } from "./screen.js" */
/** @import { Link } from "./sign-ins.js" */
/** @import { Account, Named } from "./types.js" */
import { HOME, parseServer } from "./accounts.js";
import { ask, confirm } from "./dialogs.js";
import { Failure, notHearthd } from "./failures.js";
import { requireServer, serverField } from "./people.js";
import { accept, clientOf } from "./sign-ins.js";

const INVITATION = "hi-";
const REFUSED = "That link or key does not work. It may have been cut short, or revoked. Ask for a new one.";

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
  }
  await signIn(screen, server, secret, isHandover);
}

/**
 * Nothing is stored until the secret is known to work.
 * @param {Screen} screen
 * @param {string} server
 * @param {string} secret
 */
export async function signIn(screen, server, secret, isHandover = false) {
  const { id: person, name } = await whose(screen, server, secret);
  const known = screen.accounts.all.find((account) => account.server === server && account.person === person);
  if (known && !isHandover && (await works(screen, known))) {
    const isBookmark = !secret.startsWith(INVITATION) && (await isSameKey(screen, known, secret));
    if (isBookmark) return screen.tab.switchTo(known.slot);
    // Most likely it is the link that this person has just made for another device.
    const text = "This device is signed in as you already. The link would take the place of that sign-in.";
    if (!(await confirm(screen, "Use this link here?", text, "Use it"))) return;
  }
  const credentials = secret.startsWith(INVITATION)
    ? { ...(await accept(clientOf(screen, server), secret)), invitation: secret }
    : { key: secret };
  screen.tab.switchTo(screen.accounts.add({ server, person, name, ...credentials }));
}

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
