// One message on the page, with its buttons. `actions` is what those buttons do.

import {
  button,
  copyButton,
  counted,
  el,
  fitHeight,
  icon,
  iconButton,
  isComposing,
  setText,
  submitOnEnter,
} from "./dom.js";
import { account } from "./accounts.js";
import { announce, connection } from "./connection.js";
import { fileView } from "./files.js";
import { Markdown } from "./markdown.js";
import { complain } from "./notices.js";
import { setDirection } from "./sanitize.js";
import { recall, remember } from "./storage.js";
import { friendlyName, inPlainWords } from "./words.js";

const LONG_QUESTION = 1500; // Characters, with a line break counted as a line's worth.

// By the answer's code, or else by its state.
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
const LEFT_OUT = {
  context_length_exceeded: "Later answers leave this message out.",
  invalid_attachment: "Later answers leave this message out.",
  unsupported_content: "Models that cannot see leave this message out.",
};

function waitingInWords({ loading, queue_position: place, prompt_done: done, prompt_total: total }, model) {
  if (loading) return `Loading ${model ? friendlyName(model) : "the model"}…`;
  if (place) return `Waiting in the queue: number ${place}`;
  return total ? `Reading: ${Math.floor((100 * done) / total)}%` : "Waiting for the server…";
}

// It stands above its message, so that it stays under the finger when the message's height changes.
function versionSwitch(message, versions, actions) {
  if (versions.length < 2) return "";
  const at = versions.findIndex(({ id }) => id === message.id);
  const step = (name, label, other) =>
    Object.assign(
      iconButton(name, label, () => actions.choose(other, label)),
      { disabled: !other },
    );
  const [back, next] = [
    step("left", "Previous version", versions[at - 1]),
    step("right", "Next version", versions[at + 1]),
  ];
  return el("span", { className: "versions" }, back, `${at + 1}/${versions.length}`, next);
}

class View {
  header = el("div", { className: "actions" });
  footer = el("div", { className: "actions" });
  #drawn;

  constructor(chat, actions, className, label) {
    this.chat = chat;
    this.actions = actions;
    this.node = el("article", { className });
    this.node.setAttribute("aria-label", label);
  }

  // Rebuilding buttons that have not changed would take the keyboard's focus from them.
  changed(...facts) {
    const before = this.#drawn;
    this.#drawn = facts.join();
    return this.#drawn !== before;
  }
}

export class QuestionView extends View {
  #bubble = el("div", { className: "bubble plain", dir: "auto" });
  #files = el("div", { className: "files" });
  #more = button(
    "Show all",
    () => setText(this.#more, this.#bubble.classList.toggle("folded") ? "Show all" : "Show less"),
    "more",
  );
  #parts = [this.header, this.#files, this.#bubble, this.footer];

  constructor(chat, actions, { content, files }) {
    super(chat, actions, "user", "You");
    this.#more.hidden = content.length + 60 * content.split("\n").length < LONG_QUESTION;
    this.#bubble.classList.toggle("folded", !this.#more.hidden);
    this.#bubble.append(content);
    setDirection(this.#bubble);
    this.#bubble.hidden = !content;
    this.#files.append(...files.map((file) => fileView(chat.url, file)));
    this.node.append(...this.#parts);
  }

  update(message, { versions, busy }) {
    const hasAboutYou = Boolean(connection.me?.key) && !connection.me.fixed_system_prompt;
    if (!this.changed(versions.length, busy, hasAboutYou)) return;
    const rememberIt = () =>
      import("./remember.js").then(({ offerToRemember }) => offerToRemember(message.content), complain);
    this.header.replaceChildren(versionSwitch(message, versions, this.actions));
    const tools = [
      this.#more,
      copyButton("Copy", () => message.content),
      hasAboutYou && message.content && iconButton("remember", "Remember", rememberIt),
      !busy && !this.chat.local && iconButton("edit", "Edit", () => this.#edit(message)),
    ];
    this.footer.replaceChildren(...tools.filter(Boolean));
    const unsent = !busy && this.footer.isConnected && recall("localStorage", this.#editName(message));
    if (unsent) this.#edit(message, unsent);
  }

  #editName({ id }) {
    return `draft.${account.slot}.edit.${this.chat.id}.${id}`;
  }

  #edit(message, value = message.content) {
    const keep = (content) =>
      this.chat.temporary || remember("localStorage", this.#editName(message), content);
    const close = () => {
      keep(null);
      this.node.replaceChildren(...this.#parts);
      this.footer.querySelector("[title=Edit]")?.focus();
    };
    let { files } = message;
    const removable = (file) => {
      const remove = () => {
        files = files.filter((other) => other !== file);
        item.remove();
        text.focus();
      };
      const item = el(
        "li",
        {},
        fileView(this.chat.url, file),
        iconButton("close", `Remove ${file.name}`, remove),
      );
      return item;
    };
    const text = el("textarea", { value, dir: "auto", oninput: () => (keep(text.value), fitHeight(text)) });
    text.setAttribute("aria-label", "Your text");
    const submit = el("button", { className: "primary" }, "Submit");
    const form = el("form", {}, text, el("div", { className: "buttons" }, button("Cancel", close), submit));
    form.addEventListener("keydown", (event) => event.key === "Escape" && !isComposing(event) && close());
    form.onsubmit = async (event) => {
      event.preventDefault();
      const latest = () =>
        form.isConnected && (text.value.trim() || files.length) && { content: text.value, files };
      if (latest() && (await this.actions.ask(latest, message.parent))) close();
    };
    submitOnEnter(text);
    this.node.replaceChildren(el("ul", { className: "attached" }, ...files.map(removable)), form);
    fitHeight(text);
    text.focus();
  }
}

export class AnswerView extends View {
  #dropped = el("p", { className: "dropped" });
  #label = el("span");
  #thoughts = el("div", { className: "plain", dir: "auto" });
  #reasoning = el("details", { hidden: true }, el("summary", {}, this.#label, icon("right")), this.#thoughts);
  #thought = ""; // Once it is whole.
  #rendered = null;
  #markdown = new Markdown();
  #sources = el("div", { className: "sources" });
  #ending = el("div");
  #status = el("span", { className: "status" });
  #progress = el("progress");
  #answerNow = button("Answer now", null, "answer-now");
  #since = null; // When this tab saw its first token, and how many there were then.

  constructor(chat, actions, { files }) {
    super(chat, actions, "assistant", "Answer");
    this.#reasoning.ontoggle = () => this.#renderThoughts();
    this.node.append(
      this.header,
      this.#dropped,
      this.#reasoning,
      this.#markdown.node,
      el("div", { className: "files" }, ...files.map((file) => fileView(chat.url, file))), // Only imports have any.
      this.#sources,
      this.#ending,
      this.footer,
    );
  }

  // `status` is given while the server is writing the message.
  update(message, { versions, busy, last, status }) {
    const { content, reasoning, state, search } = message;
    const dropped = (status ?? message).dropped;
    const count = dropped === 1 ? "message was" : `${dropped} messages were`;
    setText(this.#dropped, dropped ? `The oldest ${count} left out to fit the model’s memory.` : "");
    if (reasoning) {
      if (this.#reasoning.hidden) this.#reasoning.hidden = false;
      setText(this.#label, status && !content ? "Thinking…" : "Reasoning");
      this.#thought = status ? "" : reasoning.trim();
      if (status || !this.#rendered) setText(this.#thoughts, reasoning.trim());
      if (status) this.#rendered = null;
      this.#renderThoughts();
    }
    if (status) this.#stream(message, status);
    else this.#markdown.finish(message);
    const speaks = Boolean(connection.voice) && !this.chat.local;
    const facts = [busy, last, !status, state, search?.done, speaks, status ? "" : content.length];
    if (!versions || !this.changed(versions.length, ...facts)) return;
    this.header.replaceChildren(versionSwitch(message, versions, this.actions));
    this.node.setAttribute("aria-busy", Boolean(status)); // Screen readers wait for the whole answer.
    const open = last && !busy && !this.chat.local;
    const readWhole = open && (() => this.actions.regenerate(message, true));
    if (search)
      import("./sources.js").then(
        ({ sourceViews }) => this.#sources.replaceChildren(...sourceViews(this.chat, search, readWhole)),
        () => setText(this.#sources, "Reload the page to see this answer’s sources."),
      );
    this.#ending.replaceChildren(status || state === "done" ? "" : this.#explain(message, open));
    if (status) return this.footer.replaceChildren(this.#answerNow, this.#progress, this.#status);

    this.#since = null;
    const figures = [
      message.tokens && counted(message.tokens, "token"),
      message.rate && `${Number(message.rate).toFixed(1)} tokens/s`,
    ];
    this.#status.classList.add("detail");
    setText(this.#status, figures.filter(Boolean).join(" · "));
    const tools = [
      content && copyButton("Copy", () => content),
      content &&
        speaks &&
        iconButton("speaker", "Read aloud", () =>
          announce("read-aloud", { url: this.chat.url, id: message.id }),
        ),
      open && message.parent && iconButton("again", "Regenerate", () => this.actions.regenerate(message)),
      this.#status.textContent &&
        iconButton("info", "Details", () => document.body.classList.toggle("details")),
      message.model && el("span", { className: "model" }, friendlyName(message.model)),
      this.#status,
    ];
    this.footer.replaceChildren(...tools.filter(Boolean));
  }

  // Most reasoning is never opened, so it is rendered only then.
  #renderThoughts() {
    if (!this.#reasoning.open || !this.#thought || this.#rendered) return;
    this.#thoughts.replaceChildren((this.#rendered = new Markdown()).node);
    this.#rendered.finish({ content: this.#thought });
  }

  #stream(message, status) {
    if (this.#markdown.isFinished) this.#markdown.node.replaceWith((this.#markdown = new Markdown()).node);
    this.#markdown.stream(message.content);
    this.#answerNow.toggleAttribute("hidden", !message.reasoning || Boolean(message.content));
    this.#answerNow.onclick = () => this.actions.answerNow(message);
    const { prompt_done: done, prompt_total: total, tokens } = status;
    const writing = total && done === total && tokens;
    this.#progress.hidden = writing || !total || status.queue_position;
    if (!this.#progress.hidden) this.#progress.value = done / total;
    this.#status.classList.toggle("detail", Boolean(writing));
    if (!writing) return setText(this.#status, waitingInWords(status, message.model));
    const now = performance.now();
    this.#since ??= (setText(this.#status, ""), { time: now, tokens, shown: now });
    if (now - this.#since.shown < 2000) return;
    this.#since.shown = now;
    setText(
      this.#status,
      `${Math.round(((tokens - this.#since.tokens) * 1000) / (now - this.#since.time))} tokens/s`,
    );
  }

  #explain(message, open) {
    const { state, code, content, reasoning } = message;
    const failed = state === "failed";
    const refused = failed && Object.hasOwn(LEFT_OUT, code) && !content;
    const text = failed
      ? inPlainWords({ message: message.error ?? "", code }) + (refused ? ` ${LEFT_OUT[code]}` : "")
      : (ENDINGS[code] ?? ENDINGS[state]);
    const canGoOn =
      open && message.parent && code !== "full" && !(failed && code === "context_length_exceeded");
    const node = el(
      "div",
      { className: failed ? "notice error" : "ending" },
      el("p", {}, text),
      canGoOn && button(content || reasoning ? "Continue" : "Try again", () => this.actions.resume(message)),
    );
    if (failed && open) node.setAttribute("role", "alert");
    return node;
  }
}
