// Shows Markdown, which the server renders. While an answer arrives, plain words are appended here,
// and only the unfinished block goes to the server, when it has gained some markup.

import { request } from "./api.js";
import { connection } from "./connection.js";
import { el, setText } from "./dom.js";
import { sanitize } from "./sanitize.js";

const MARKUP = /[\n*_`~[\])<>|#\\&]|$/;
const PATIENCE_MS = 1500; // Then text is shown raw, not held back for the server.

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
      return reply && reply.settled + reply.rest;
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
  #finished = null;

  constructor() {
    this.#showRest([]);
  }

  stream(text) {
    this.#text = text.replace(/\r\n?/g, "\n");
    const pending = this.#text.slice(this.#rendered).trimEnd();
    const plain = this.#plainLength(pending);
    const waited = performance.now() - this.#askedAt;
    const raw = this.#failed || (this.#asking && waited > PATIENCE_MS);
    setText(this.#pending, raw ? pending : pending.slice(0, plain));

    // Colours can wait longer than held-back text, and a long block is asked for less often.
    const pause = (plain < pending.length ? 350 : 2000) + (this.#rendered - this.#settled) / 5;
    const wanted = plain < pending.length || pending.includes("\n");
    if (wanted && waited > pause && !this.#asking && !this.#failed) this.#ask();
  }

  async finish(message) {
    if (this.#finished === message.content) return;
    this.#finished = message.content;
    let html = message.html;
    if (!html && message.content) {
      const text = message.content.replace(/\r\n?/g, "\n");
      setText(this.#pending, text.slice(this.#rendered));
      html = await renderWhole(message);
    }
    if (this.#finished !== message.content) return;
    if (!html) return void (this.#finished = null);
    // Keeping the blocks that are already right keeps the reader's selection.
    const nodes = sanitize(html).filter((node) => node.localName);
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
    const undecided = this.#rendered ? !/\p{L}/u.test(line) || /^\s*(```|~~~)/.test(line) : !/^\p{L}/u.test(pending);
    return undecided ? 0 : pending.search(MARKUP);
  }

  async #ask() {
    const text = this.#text.slice(this.#settled).trimEnd();
    this.#asking = true;
    this.#askedAt = performance.now();
    const reply = await render(text);
    this.#asking = false;
    this.#failed = !reply;
    if (!reply || this.#finished !== null) return;
    const lines = text.split("\n");
    this.#rendered = this.#settled + text.length;
    this.#settled += lines.slice(0, reply.lines).reduce((sum, line) => sum + line.length + 1, 0);
    const blocks = (html) => sanitize(html).filter((node) => node.localName);
    this.#rest[0].before(...blocks(reply.settled));
    this.#showRest(blocks(reply.rest));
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
