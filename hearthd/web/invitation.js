// A new key: for a browser as a link and a QR code, or for an app as the key itself.

/** @import { Session } from "./session.js" */
import { HOME, isLoopback } from "./accounts.js";
import { ask, checkbox, copyable, field } from "./dialogs.js";
import { counted, el, svg } from "./dom.js";

const QR_MARGIN = 4; // Squares. Scanners need that many.

/**
 * The link up to its invitation. Another device cannot reach "localhost".
 * @param {Session} session
 */
function linkStart({ account, me }) {
  const server = isLoopback(account.server) && /^http/.test(me.url) ? me.url : account.server;
  if (account.server === HOME || isLoopback(location.href)) return `${server}/#invitation=`;
  return `${location.origin}${location.pathname}#server=${encodeURIComponent(server)}&invitation=`;
}

/** @param {string[]} rows */
function qrCode(rows) {
  const squares = rows.flatMap((row, y) =>
    [...row].map((dark, x) => (dark === "1" ? `M${x} ${y}h1v1h-1z` : "")),
  );
  const size = rows.length + 2 * QR_MARGIN;
  const viewBox = `${-QR_MARGIN} ${-QR_MARGIN} ${size} ${size}`;
  const code = svg("svg", { class: "qr", viewBox, role: "img", "aria-label": "QR code" });
  code.append(svg("path", { d: squares.join("") }));
  return /** @type {any} */ (code);
}

/**
 * @param {Session} session
 * @param {{ name: string, person: string, key: string | null, link: string, days: number, qr: string[] }} made
 */
function show(session, { name, person, key, link, days, qr }) {
  if (key) {
    const text = `Put it in the app. It is shown only once, and whoever has it can open ${person}’s chats.`;
    return ask(session, `The key “${name}”`, [el("p", {}, text), copyable("key", key)]);
  }
  const text = `Scan this with the other device, or send it the link. It works once, within ${counted(days, "day")}.`;
  return ask(session, `A link for ${person}`, [el("p", {}, text), qrCode(qr), copyable("link", link)]);
}

/**
 * @param {Session} session
 * @param {object} form
 * @param {string} form.title
 * @param {string} form.label Of the field for the name.
 * @param {string} form.name The name that is suggested.
 * @param {string} form.path The route that makes the key.
 * @param {string} [form.person] An id.
 * @param {boolean} [form.offersAdmin]
 */
export function invite(session, { title, label, name, path, person, offersAdmin }) {
  const parts = [
    field(label, "name", name, { required: true }),
    checkbox("It is an app, which needs a key in place of a link", "app", false),
    offersAdmin && checkbox("An admin, who can open this view", "admin", false),
  ];
  return ask(session, title, parts, "Add", async (fields) => {
    const body = {
      name: fields.name.value,
      person,
      admin: fields.admin?.checked,
      link_only: !fields.app.checked,
      link: linkStart(session),
    };
    show(session, await session.api.call("POST", path, body));
  });
}

/** @param {string} person */
export const suggestedName = (person, device = "phone") =>
  `${person.replace(/[()]/g, "").slice(0, 50)} ${device}`;
