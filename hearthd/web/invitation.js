// A new key, as a link and a QR code.

import { HOME, account, isLoopback } from "./accounts.js";
import { connection } from "./connection.js";
import { ask } from "./dialogs.js";
import { copyButton, el, svg } from "./dom.js";

// The link up to its key. Another device cannot reach "localhost".
export function linkStart() {
  const server =
    isLoopback(account.server) && /^http/.test(connection.me.url) ? connection.me.url : account.server;
  if (account.server === HOME || isLoopback(location.href)) return `${server}/#key=`;
  return `${location.origin}${location.pathname}#server=${encodeURIComponent(server)}&key=`;
}

export function showInvitation({ person, key, link, qr }) {
  const squares = qr.flatMap((row, y) =>
    [...row].map((dark, x) => (dark === "1" ? `M${x} ${y}h1v1h-1z` : "")),
  );
  const size = qr.length + 8; // Scanners need four squares of margin.
  const code = svg("svg", {
    class: "qr",
    viewBox: `-4 -4 ${size} ${size}`,
    role: "img",
    "aria-label": "QR code",
  });
  code.append(svg("path", { d: squares.join("") }));
  const copyable = (label, text) =>
    el(
      "div",
      { className: "copyable" },
      el("code", { ariaLabel: label }, text),
      copyButton(`Copy ${label}`, () => text),
    );
  return ask(`A key for ${person}`, [
    el(
      "p",
      {},
      "Scan this with the other device, or send it the link. It is shown only once, and whoever has it can open these chats.",
    ),
    code,
    copyable("link", link),
    el("small", {}, "For an app, the key alone:"),
    copyable("key", key),
  ]);
}
