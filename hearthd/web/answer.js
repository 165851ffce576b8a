// A model's answer on the page, with its reasoning, sources and buttons.

/** @import { Place } from "./message.js" */
/** @import { Session } from "./session.js" */
/** @import { Message, Status } from "./types.js" */
import { regenerate, resume } from "./asking.js";
import { button, copyButton, counted, el, icon, iconButton, setText } from "./dom.js";
import { fileView } from "./files.js";
import { MessageView } from "./message.js";
import { friendlyName, inPlainWords } from "./words.js";

const RATE_MS = 2000; // How often the speed is shown afresh.

/** @type {Record<string, string>} By the answer's code, or else by its state. */
const ENDINGS = {
  stopped: "You stopped this answer.",
  unwatched: "This answer was stopped, because no device had shown it for half an hour.",
  writing: "This answer is unfinished.",
  length: "This answer reached a limit on its length.",
  own_length: "This answer reached the length that you chose in Settings.",
  server_length: "This answer reached the longest that the server allows.",
  context: "The model’s memory is full. Going on leaves out the oldest messages.",
  full: "This question and its answer fill the model’s memory, so it cannot go on.",
};
/** @type {Record<string, string>} */
const LEFT_OUT = {
  context_length_exceeded: "Later answers leave this message out.",
  invalid_attachment: "Later answers leave this message out.",
  unsupported_content: "Models that cannot see leave this message out.",
};

/**
 * @param {Status} status
 * @param {string} [model]
 */
function waitingInWords(status, model) {
  const { loading, queue_position: place, prompt_done: done, prompt_total: total } = status;
  const { scans_done: scans = 0, parts_done: parts = 0 } = status;
  if (status.scans_total) return `Reading scanned page ${scans + 1} of ${status.scans_total}`;
  if (status.parts_total) return `Reading all of it: part ${parts + 1} of ${status.parts_total}`;
  if (loading) return `Loading ${model ? friendlyName(model) : "the model"}…`;
  if (place) return `Waiting in the queue: number ${place}`;
  return total ? `Reading: ${Math.floor((100 * done) / total)}%` : "Waiting for the server…";
}

export class AnswerView extends MessageView {
  #dropped = el("p", { className: "dropped" });
  #label = el("span");
  #thoughts = el("div", { className: "plain", dir: "auto" });
  #reasoning = el("details", { hidden: true }, el("summary", {}, this.#label, icon("right")), this.#thoughts);
  #wholeThought = "";
  #isThoughtRendered = false;
  #markdown;
  #sources = el("div", { className: "sources" });
  #ending = el("div");
  #status = el("span", { className: "status" });
  #progress = el("progress");
  #answerNow;
  /** @type {{ time: number, tokens: number, shownAt: number } | null} When this tab saw the first token. */
  #since = null;
  isBlank = true;

  /**
   * @param {Session} session
   * @param {Message} message
   */
  constructor(session, { id, files }) {
    super(session, "assistant", "Answer");
    const { url } = this.chat;
    const answerNow = () => session.api.call("POST", `${url}/answer-now`, { id }).catch(session.complain);
    this.#answerNow = button("Answer now", answerNow, "answer-now");
    this.#markdown = session.renderer.newView();
    this.#reasoning.ontoggle = () => this.#renderThought();
    const imported = el("div", { className: "files" }, ...files.map((file) => fileView(session, url, file)));
    this.node.append(this.header, this.#dropped, this.#reasoning, this.#markdown.node, imported);
    this.node.append(this.#sources, this.#ending, this.footer);
  }

  /**
   * @param {Message} message
   * @param {Place} place
   */
  draw(message, { isBusy, isLast }) {
    const isWriting = message === this.chat.writing;
    const isOpen = isLast && !isBusy && !this.chat.local; // It can be asked for again, or carried on.
    const canSpeak = Boolean(this.session.voice?.canSpeak) && !this.chat.local;
    const length = isWriting ? 0 : message.content.length + message.reasoning.length;
    const hasChanged = this.hasChanged(
      isWriting,
      isOpen,
      canSpeak,
      message.state,
      message.search?.done,
      length,
    );
    if (hasChanged || isWriting) this.drawText(message);
    if (!hasChanged) return;
    this.node.ariaBusy = String(isWriting); // Screen readers wait for the whole answer.
    this.#drawSources(message, isOpen);
    this.#ending.replaceChildren(isWriting || message.state === "done" ? "" : this.#explain(message, isOpen));
    if (isWriting) this.footer.replaceChildren(this.#answerNow, this.#progress, this.#status);
    else this.#drawTools(message, isOpen, canSpeak);
  }

  /** @param {Message} message */
  drawText(message) {
    const { content, reasoning } = message;
    const status = message === this.chat.writing ? this.chat.status : null;
    const { dropped } = status ?? message;
    const count = dropped === 1 ? "message was" : `${dropped} messages were`;
    setText(this.#dropped, dropped ? `The oldest ${count} left out to fit the model’s memory.` : "");
    this.isBlank = !content && !reasoning;
    if (reasoning) {
      if (this.#reasoning.hidden) this.#reasoning.hidden = false;
      setText(this.#label, status && !content ? "Thinking…" : "Reasoning");
      this.#wholeThought = status ? "" : reasoning.trim();
      if (status) this.#isThoughtRendered = false;
      if (!this.#isThoughtRendered) setText(this.#thoughts, reasoning.trim());
      this.#renderThought();
    }
    if (status) this.#stream(message, status);
    else this.#markdown.finish(message);
  }

  /** Most reasoning is never opened, so it is rendered only then. */
  #renderThought() {
    if (!this.#reasoning.open || !this.#wholeThought || this.#isThoughtRendered) return;
    const markdown = this.session.renderer.newView();
    this.#isThoughtRendered = true;
    this.#thoughts.replaceChildren(markdown.node);
    markdown.finish({ content: this.#wholeThought });
  }

  /**
   * @param {Message} message
   * @param {Status} status
   */
  #stream(message, status) {
    if (this.#markdown.isFinished) {
      const finished = this.#markdown;
      this.#markdown = this.session.renderer.newView();
      finished.node.replaceWith(this.#markdown.node);
    }
    this.#markdown.stream(message.content);
    this.#answerNow.toggleAttribute("hidden", !message.reasoning || Boolean(message.content));
    const { prompt_done: done, prompt_total: total, tokens } = status;
    const hasBegun = Boolean(total && done === total && tokens);
    this.#progress.hidden = Boolean(hasBegun || !total || status.queue_position);
    if (!this.#progress.hidden) this.#progress.value = done / total;
    this.#status.classList.toggle("detail", hasBegun);
    if (hasBegun) this.#drawRate(tokens);
    else setText(this.#status, waitingInWords(status, message.model));
  }

  /** @param {number} tokens */
  #drawRate(tokens) {
    const now = performance.now();
    if (!this.#since) setText(this.#status, "");
    this.#since ??= { time: now, tokens, shownAt: now };
    if (now - this.#since.shownAt < RATE_MS) return;
    this.#since.shownAt = now;
    const rate = (1000 * (tokens - this.#since.tokens)) / (now - this.#since.time);
    setText(this.#status, `${Math.round(rate)} tokens/s`);
  }

  /**
   * @param {Message} message
   * @param {boolean} isOpen
   */
  async #drawSources(message, isOpen) {
    const { session } = this;
    if (!message.search) return this.#sources.replaceChildren();
    const readWhole = isOpen && (() => regenerate(session, message, true));
    const module = await session.load("sources").catch(() => null);
    const views = module?.sourceViews(session, message.search, readWhole);
    this.#sources.replaceChildren(...(views ?? ["Reload the page to see this answer’s sources."]));
  }

  /**
   * @param {Message} message
   * @param {boolean} isOpen
   * @param {boolean} canSpeak
   */
  #drawTools(message, isOpen, canSpeak) {
    const { session } = this;
    const { id, content, model, tokens, rate } = message;
    this.#since = null;
    this.#status.classList.add("detail");
    const figures = [tokens && counted(tokens, "token"), rate && `${Number(rate).toFixed(1)} tokens/s`];
    setText(this.#status, figures.filter(Boolean).join(" · "));
    const tools = [
      content && copyButton("Copy", () => content),
      content && canSpeak && iconButton("speaker", "Read aloud", () => session.voice?.toggleReading(id)),
      isOpen && message.parent && iconButton("again", "Regenerate", () => regenerate(session, message)),
      this.#status.textContent &&
        iconButton("info", "Details", () => session.root.classList.toggle("details")),
      model && el("span", { className: "model" }, friendlyName(model)),
      this.#status,
    ];
    this.footer.replaceChildren(...tools.filter(Boolean));
  }

  /**
   * @param {Message} message
   * @param {boolean} isOpen
   */
  #explain(message, isOpen) {
    const { state, code = "", content, reasoning } = message;
    const hasFailed = state === "failed";
    const sentences = hasFailed
      ? [
          inPlainWords({ message: message.error ?? "", code }, this.session.me.admin),
          !content && LEFT_OUT[code],
        ]
      : [ENDINGS[code] ?? ENDINGS[state]];
    const cannotFit = code === "full" || (hasFailed && code === "context_length_exceeded");
    const goOn = button(content || reasoning ? "Continue" : "Try again", () => resume(this.session, message));
    const text = el("p", {}, sentences.filter((sentence) => typeof sentence === "string").join(" "));
    const node = el("div", { className: hasFailed ? "notice error" : "ending" }, text);
    if (isOpen && message.parent && !cannotFit) node.append(goOn);
    if (hasFailed && isOpen) node.role = "alert";
    return node;
  }
}
