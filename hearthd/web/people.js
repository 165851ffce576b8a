// The people on this device: switching between them, adding one, and signing out.

/** @import { Door } from "./door.js" */
/** @import { Screen } from "./screen.js" */
/** @import { Session } from "./session.js" */
/** @import { Account, Me } from "./types.js" */
import { HOME, parseServer } from "./accounts.js";
import { ask, checkbox, command, field, listRow } from "./dialogs.js";
import { button, counted, el, setText } from "./dom.js";
import { Failure } from "./failures.js";
import { readLink } from "./sign-ins.js";

const nameOf = (/** @type {Account} */ account) => account.name || "Earlier sign-in";

/**
 * @param {Screen} screen
 * @param {string} [name]
 */
export function showPerson(screen, name = "") {
  const isKnown = Boolean(screen.accounts.current.key);
  const initial = isKnown && name.match(/[\p{L}\p{N}]/u)?.[0].toUpperCase();
  setText(screen.find("#person span"), name || "Earlier sign-in");
  for (const avatar of screen.root.querySelectorAll(".avatar")) setText(avatar, initial || "?");
}

/** @param {Door | Session} screen */
export function openPeople(screen) {
  const { accounts, tab } = screen;
  const own = accounts.current;
  const note = (/** @type {Account} */ { server, slot }) => {
    const unsent = accounts.unsentMessages(slot);
    const parts = [server !== HOME && server, unsent && `${counted(unsent, "message")} to send`];
    return parts.filter(Boolean).join(" · ");
  };
  const rows = accounts.all
    .filter(({ slot }) => slot !== own.slot)
    .map((other) =>
      listRow(
        nameOf(other),
        note(other),
        button("Switch", () => tab.switchTo(other.slot)),
      ),
    );
  if (own.key) {
    const lock = own.pin && own.unlock && button("Lock", () => tab.lock());
    rows.unshift(
      listRow(
        nameOf(own),
        note(own),
        lock,
        button("Sign out", () => openSignOut(screen)),
      ),
    );
  }
  const label = rows.length ? "Someone else’s link or key" : "Your link or key";
  const server = serverField(own.server);
  const warning =
    "Anyone who uses this browser can switch to a person who has not signed out, unless they have a PIN.";
  const parts = [
    rows.length && el("ul", { className: "list" }, ...rows),
    field(label, "key", "", { autocapitalize: "off", spellcheck: false, required: Boolean(HOME) }),
    HOME ? el("details", {}, el("summary", {}, "Use another server"), server) : server,
    el("small", {}, warning),
  ];
  ask(screen, rows.length ? "People on this device" : "Sign in", parts, "Sign in", async (fields) => {
    const [pasted, fragment] = fields.key.value.trim().split("#");
    const link = readLink(fragment ?? "");
    // A static copy of the page has no server of its own, so the link's is taken.
    const fallback = link && !HOME ? pasted : "";
    const address = requireServer(link?.server ?? (fields.server.value || fallback));
    const { signIn } = await screen.load("links");
    await signIn(screen, address, link ? link.secret : pasted);
  });
  // The field would bring up the keyboard, and a stray Enter on Sign out could shut someone out.
  rows[0]?.closest("dialog")?.querySelector("h2")?.focus();
}

/** @param {Door | Session} screen */
function openSignOut(screen) {
  const account = screen.accounts.current;
  const me = "me" in screen ? screen.me : null;
  const key = me?.keys.find(({ name }) => name === me.key);
  const unsent = screen.accounts.unsentMessages(account.slot);
  const name = nameOf(account);
  const unknown = `If this is ${name}’s only device, only whoever runs this server can let them in again.`;
  const mayRevoke = key && !key.link_only;
  const parts = [
    el("p", {}, `${name}’s chats stay on the server. To sign in here again takes a new link, or a key.`),
    unsent &&
      el(
        "p",
        { className: "problem" },
        `You will lose ${counted(unsent, "message")} that could not be sent yet.`,
      ),
    mayRevoke && checkbox(`Revoke the key “${key.name}”, in apps and on every device`, "revoke", false),
    ...(me && key ? lastKeyWarning(me, key.link_only) : []),
    !me && el("p", { className: "problem" }, unknown),
  ];
  ask(screen, `Sign ${name} out?`, parts, "Sign out", async ({ revoke }) => {
    // The server ends this session as it revokes the key, so the tab's own client waits for the reply.
    if (key && revoke?.checked)
      await screen.tab.clientFor(account).call("DELETE", `/me/keys/${encodeURIComponent(key.name)}`);
    screen.tab.signOut(account);
  });
}

/**
 * @param {Me} me
 * @param {boolean} endsAnyway
 */
function lastKeyWarning(me, endsAnyway) {
  const when = endsAnyway ? "Once you have signed out" : "If you revoke it";
  if (me.last_admin) {
    const text = `No other key opens the owner’s view. ${when}, only this command on the server makes one:`;
    return [el("small", {}, text), command(me.last_admin)];
  }
  if (me.keys.filter(({ claimed }) => claimed).length > 1) return [];
  return [
    el("small", {}, `This is your only key. ${when}, only whoever runs this server can let you in again.`),
  ];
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
