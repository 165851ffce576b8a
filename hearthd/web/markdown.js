// Shows Markdown, which the server renders. While an answer arrives, plain words are appended here,
// and only the unfinished block goes to the server, when it has gained some markup.

import { request } from "./api.js";
import { connection, paintInterval } from "./connection.js";
import { el, setText } from "./dom.js";
import { sanitize } from "./sanitize.js";
import { saveMessage } from "./store.js";

const MARKUP = /[\n*_`~[\])<>|#\\&]|$/;
const PATIENCE_MS = 1500; // Then text is shown raw, not held back for the server.

const unixLines = (text) => text.replace(/\r\n?/g, "\n"); // As the server counts lines.

const wholes = new WeakMap();
let queue = Promise.resolve();

async function render(text) {
  if (!connection.ready) return null;
  try {
    const reply = await (await request("/markdown", { text })).json();
    return typeof reply.settled === "string" ? reply : null;
  } catch {
    return null;
  }
}

// A finished message's HTML, or null. One at a time, so that a long chat does not flood the server.
export function renderWhole(message) {
  if (!wholes.has(message)) {
    queue = queue.then(async () => {
      const reply = await render(message.content);
      if (!reply && !connection.ready) wholes.delete(message);
      if (!reply) return null;
      const html = reply.settled + reply.rest;
      // Stored, so that opening the chat again needs no server. But another tab may still be writing it.
      if (message.state !== "writing") saveMessage(Object.assign(message, { html }));
      return html;
    });
    wholes.set(message, queue);
  }
  return wholes.get(message);
}

export class Markdown {
  node = el("div", { className: "markdown" });
  #pending = el("span", { className: "plain" }); // The text after #rendered.
  #rest = []; // The nodes of the unfinished block.
  #text = "";
  #settled = 0; // Offsets in #text.
  #rendered = 0;
  #inCode = false;
  #askedAt = 0;
  #asking = false;
  #failed = false;
  #finished = null; // The message, once it is no longer streaming here.
  #shown = null; // The HTML that it was given.

  constructor() {
    this.#showRest([]);
  }

  stream(text) {
    this.#text = unixLines(text);
    const pending = this.#text.slice(this.#rendered).trimEnd();
    const plain = this.#plainLength(pending);
    const waited = performance.now() - this.#askedAt;
    const raw = this.#failed || (this.#asking && waited > PATIENCE_MS);
    setText(this.#pending, raw ? pending : pending.slice(0, plain));

    // Colours can wait longer than held-back text, and a long block is asked for less often.
    const pause =
      (plain < pending.length ? 1 : 4) * (200 + paintInterval()) + (this.#rendered - this.#settled) / 5;
    const wanted = plain < pending.length || pending.includes("\n");
    if (wanted && waited > pause && !this.#asking && !this.#failed) this.#ask();
  }

  async finish(message) {
    if (this.#shown && this.#finished.content === message.content) return;
    this.#finished = message;
    setText(this.#pending, unixLines(message.content).slice(this.#rendered).trimEnd());
    const html = message.html || (message.content && (await renderWhole(message)));
    if (this.#finished !== message || (html && html === this.#shown)) return;
    this.#shown = html;
    if (!html) {
      if (!this.node.contains(this.#pending))
        this.node.replaceChildren(el("p", { className: "plain" }, message.content));
      return;
    }
    // Keeping the blocks that are already right keeps the reader's selection.
    const nodes = sanitize(html);
    const old = [...this.node.children];
    const same = nodes.findIndex((node, at) => !node.isEqualNode(old[at] ?? null));
    const keep = same < 0 ? nodes.length : same;
    for (const node of old.slice(keep)) node.remove();
    this.node.append(...nodes.slice(keep));
  }

  // How much of the pending text looks the same rendered or not.
  #plainLength(pending) {
    if (this.#inCode) return pending.search(/\s*(`|~)|$/);
    const line = this.#text.slice(this.#text.lastIndexOf("\n", this.#rendered - 1) + 1, this.#rendered);
    // A line without a word yet may be turning into a list item, a heading or a fence.
    const undecided = this.#rendered
      ? !/\p{L}/u.test(line) || /^\s*(```|~~~)/.test(line)
      : !/^\p{L}/u.test(pending);
    return undecided ? 0 : pending.search(MARKUP);
  }

  async #ask() {
    const text = this.#text.slice(this.#settled).trimEnd();
    this.#asking = true;
    this.#askedAt = performance.now();
    const reply = await render(text);
    this.#asking = false;
    this.#failed = !reply;
    if (!reply || this.#finished) return;
    const lines = text.split("\n");
    this.#rendered = this.#settled + text.length;
    this.#settled += lines.slice(0, reply.lines).reduce((sum, line) => sum + line.length + 1, 0);
    this.#rest[0].before(...sanitize(reply.settled));
    this.#showRest(sanitize(reply.rest));
    this.#inCode = this.#pending.parentNode.matches("pre code") && !/^\s*(```|~~~)/.test(lines.at(-1));
    this.stream(this.#text);
  }

  #showRest(nodes) {
    for (const node of this.#rest) node.remove();
    this.#rest = nodes.length ? nodes : [el("p", { dir: "auto" })];
    this.node.append(...this.#rest);
    const last = this.#rest.at(-1);
    const hosts = [last, ...last.querySelectorAll("p, li, th, td:not(:empty), pre code")];
    hosts.at(-1).append(this.#pending);
  }
}
