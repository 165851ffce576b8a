// Shows Markdown, which the server renders. While an answer arrives, plain words are appended here,
// and only the unfinished block goes to the server, when it has gained some markup.

import { el, setText } from "./dom.js";
import { sanitize } from "./sanitize.js";

const MARKUP = /[\n*_`~[\])<>|#\\$]|$/;
const PATIENCE_MS = 1500; // Then text is shown raw, not held back for the server.
const RETRY_MS = 2000;

const unixLines = (text) => text.replace(/\r\n?/g, "\n"); // As the server counts lines.

// Code and tables are replaced as they grow, and must stay where the reader has scrolled them.
function keepingScroll(node, change) {
  const boxes = () => [...node.querySelectorAll("pre, .table")];
  const before = boxes().map((box) => box.scrollLeft);
  change();
  if (before.some(Boolean)) boxes().forEach((box, at) => before[at] && (box.scrollLeft = before[at]));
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
  #finished = null; // The whole text, once it is no longer streaming.
  #renderer;

  constructor(renderer) {
    this.#renderer = renderer;
    this.#showRest([]);
  }

  get isFinished() {
    return this.#finished !== null;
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
      (plain < pending.length ? 1 : 4) * (200 + this.#renderer.paintInterval) +
      (this.#rendered - this.#settled) / 5;
    const wanted = plain < pending.length || pending.includes("\n");
    if (wanted && waited > (this.#failed ? RETRY_MS : pause) && !this.#asking) this.#ask();
  }

  async finish(message) {
    if (this.#finished === message.content) return;
    const text = (this.#finished = message.content);
    setText(this.#pending, unixLines(text).slice(this.#rendered).trimEnd());
    const known = this.#renderer.wholes.get(text);
    if (known || !text) return this.#showWhole(known || "");
    if (!this.node.contains(this.#pending)) this.node.replaceChildren(el("p", { className: "plain" }, text));
    const isWanted = () => this.#finished === text && this.node.isConnected;
    for (let failures = 0; text; failures++) {
      const html = await this.#renderer.renderWhole(text, isWanted);
      if (html && isWanted()) this.#showWhole(html);
      if (html !== undefined || !isWanted()) return;
      await new Promise((resolve) =>
        setTimeout(resolve, navigator.onLine ? RETRY_MS * Math.min(failures + 1, 15) : RETRY_MS),
      );
    }
  }

  // Keeping the blocks that are already right keeps the reader's selection.
  #showWhole(html) {
    const nodes = sanitize(html);
    const old = [...this.node.children];
    const same = nodes.findIndex((node, at) => !node.isEqualNode(old[at] ?? null));
    const keep = same < 0 ? nodes.length : same;
    keepingScroll(this.node, () => {
      for (const node of old.slice(keep)) node.remove();
      this.node.append(...nodes.slice(keep));
    });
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
    const reply = await this.#renderer.render(text);
    this.#asking = false;
    this.#failed = !reply;
    if (!reply || this.isFinished) return;
    const lines = text.split("\n");
    this.#rendered = this.#settled + text.length;
    this.#settled += lines.slice(0, reply.lines).reduce((sum, line) => sum + line.length + 1, 0);
    keepingScroll(this.node, () => {
      this.#rest[0].before(...sanitize(reply.settled));
      this.#showRest(sanitize(reply.rest));
    });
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
