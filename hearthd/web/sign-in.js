// Signing in with a link or a key, switching between people, and signing out.

import { HOME, account, allAccounts, parseServer, signIn, signOut, switchTo } from "./accounts.js";
import { call, notHearthd } from "./api.js";
import { connection } from "./connection.js";
import { ask, checkbox, confirm, field, listRow } from "./dialogs.js";
import { $, button, el, setText } from "./dom.js";
import { notify, tell } from "./notices.js";
import { lock } from "./pin.js";

const readLink = (hash) => new URLSearchParams(hash.replaceAll("+", "%2B"));
const nameOf = (each) => each.name || "Earlier sign-in";

// Nothing is stored until the key is known to work.
async function tryKey(server, key) {
  const refused =
    "That link or key does not work. It may have been cut short, or revoked. Ask for a new one.";
  if (/[^ -~]/.test(key)) throw new Error(refused);
  const me = await call("GET", "/me", undefined, { as: { server, key } }).catch((error) => {
    throw error.keyRefused ? new Error(refused) : error;
  });
  if (typeof me?.id !== "string") throw notHearthd(server);
  return me;
}

const works = ({ server, key }) => tryKey(server, key).then(Boolean, () => false);

const lastKeyWarning = ({ name, admin }) =>
  "It is your only key. If you revoke it, " +
  (admin
    ? `only this command on the server lets you in again: key add NAME --person "${name}" --admin`
    : "you will have to ask whoever runs this server for a new link.");

function openSignOut() {
  const text =
    "Your chats stay on the server. If you came by a link, it is still in this browser’s history, " +
    "and works until its key is revoked.";
  const key = connection.me?.key;
  const parts = [
    el("p", {}, text),
    key && checkbox(`Revoke the key “${key}”, on every device`, "revoke", false),
    key && connection.me.keys.length === 1 && el("small", {}, lastKeyWarning(connection.me)),
  ];
  ask("Sign out?", parts.filter(Boolean), "Sign out", async ({ revoke }) => {
    if (revoke?.checked) await call("DELETE", `/me/keys/${encodeURIComponent(key)}`);
    signOut();
  });
}

function openSignIn(newKey = "") {
  const others = allAccounts().filter(({ slot }) => slot !== account.slot);
  const where = ({ server }) => (server === HOME ? "" : server);
  const rows = [
    account.key &&
      listRow(
        nameOf(account),
        where(account) || "Signed in",
        account.unlock && button("Lock", lock),
        button("Sign out", openSignOut),
      ),
    ...others.map((each) =>
      listRow(
        nameOf(each),
        where(each),
        button("Switch", () => switchTo(each)),
      ),
    ),
  ].filter(Boolean);
  const plain = { autocapitalize: "off", spellcheck: false };
  const server = field("Server URL", "server", account.server, {
    ...plain,
    inputMode: "url",
    placeholder: HOME || "http://192.168.1.20:8080",
  });
  const parts = [
    rows.length && el("ul", { className: "list" }, ...rows),
    field(rows.length ? "Someone else’s link or key" : "Your link or key", "key", newKey, plain),
    HOME ? el("details", {}, el("summary", {}, "Use another server"), server) : server,
    el(
      "small",
      {},
      "Anyone who uses this browser can switch to a person who has not signed out, unless they have a PIN.",
    ),
  ];
  ask(rows.length ? "People on this device" : "Sign in", parts, "Sign in", async (fields) => {
    const [pasted, hash] = fields.key.value.trim().split("#");
    const link = hash === undefined ? null : readLink(hash);
    const address = parseServer(
      link?.get("server") ?? (HOME || !link ? fields.server.value : fields.server.value || pasted),
    );
    if (!address) throw new Error("Give the server’s address, like http://192.168.1.20:8080");
    const key = (link ? link.get("key") : pasted)?.trim() ?? "";
    switchTo(signIn(address, key, await tryKey(address, key)));
  });
  if (rows.length) $("dialog:last-of-type .list button").focus(); // A field would bring up the keyboard.
}

// Takes #key=... and #server=... Anyone can write such a link, so it changes nobody's sign-in without asking.
export async function acceptLink() {
  const link = readLink(location.hash.slice(1));
  if (!link.has("key") && !link.has("server")) return;
  history.replaceState(null, "", location.pathname + location.search);
  const key = link.get("key")?.trim() ?? "";
  const server = parseServer(link.get("server") ?? "");
  if (server === null) return tell("link", "That link is damaged. Ask for a new one.");
  if (!server) return openSignIn(key); // On a static host, nothing says whose key this is.
  if (server !== (account.server || null) && server !== HOME) {
    const text = `This link sends your chats to ${server}. Go on only if you trust that server.`;
    if (!(await confirm("Use another server?", text, "Connect"))) return;
  }
  useLink(server, key);
}

async function useLink(server, key) {
  notify("link");
  document.body.classList.add("signing-in");
  try {
    const me = await tryKey(server, key);
    if (account.key === key && account.server === server) return;
    const someoneElse = account.key && account.server === server && account.person !== me.id;
    const text = `This link is ${me.name}’s. What you write will be kept in their chats.`;
    if (someoneElse && !(await confirm(`Sign in as ${me.name}?`, text, "Sign in"))) return;
    // Most likely it is the link that this person has just made for another device.
    const stillWorks = account.key && account.server === server && !someoneElse && (await works(account));
    const swap = "This device is signed in as you already. The link’s key would take the place of its own.";
    if (stillWorks && !(await confirm("Use this link here?", swap, "Use it"))) return;
    switchTo(signIn(server, key, me));
    await new Promise((resolve) => setTimeout(resolve, 3000)); // The page is loading afresh.
  } catch (error) {
    if (error.code === "network")
      notify(
        "link",
        error.message,
        button("Try again", () => useLink(server, key)),
      );
    else tell("link", error.message);
  } finally {
    document.body.classList.remove("signing-in");
  }
}

function showPerson() {
  const name = connection.me && !connection.me.key ? "Guest" : account.key ? nameOf(account) : "Sign in";
  setText($("#person span"), name);
  for (const avatar of document.querySelectorAll(".avatar"))
    setText(avatar, account.key ? (name.match(/[\p{L}\p{N}]/u)?.[0].toUpperCase() ?? "?") : "?");
  $("#who").title = $("#who").ariaLabel = account.key ? `Signed in as ${name}` : name;
}

$("#person").onclick = $("#who").onclick = () => openSignIn();
addEventListener("sign-in", () => openSignIn());
addEventListener("me", showPerson);
showPerson();
