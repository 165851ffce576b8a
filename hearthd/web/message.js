// One message on the page, with its buttons. `actions` is what those buttons do.

import {
  button,
  copyButton,
  el,
  fitHeight,
  icon,
  iconButton,
  isComposing,
  setText,
  submitOnEnter,
} from "./dom.js";
import { Markdown } from "./markdown.js";
import { openSettings } from "./settings-dialog.js";

const ENDINGS = {
  stopped: "You stopped this answer.",
  writing: "This answer is unfinished.",
  length: "This answer reached the output length in Settings, or filled the context.",
};

function versionSwitch(message, versions, actions) {
  if (versions.length < 2) return null;
  const at = versions.indexOf(message);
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
  footer = el("div", { className: "actions" });
  #drawn;

  constructor(actions, className, label) {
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

  constructor(actions) {
    super(actions, "user", "You");
    this.node.append(this.#bubble, this.footer);
  }

  update(message, { versions, busy }) {
    if (!this.changed(versions.length, busy)) return;
    setText(this.#bubble, message.content);
    const tools = [
      copyButton("Copy", () => message.content),
      !busy && iconButton("edit", "Edit", () => this.#edit(message)),
      !busy && versionSwitch(message, versions, this.actions),
    ];
    this.footer.replaceChildren(...tools.filter(Boolean));
  }

  #edit(message) {
    const close = () => {
      this.node.replaceChildren(this.#bubble, this.footer);
      this.footer.querySelector("[title=Edit]")?.focus();
    };
    const text = el("textarea", { value: message.content, dir: "auto", oninput: () => fitHeight(text) });
    text.setAttribute("aria-label", "Your text");
    const submit = el("button", { className: "primary" }, "Submit");
    const form = el("form", {}, text, el("div", { className: "buttons" }, button("Cancel", close), submit));
    form.addEventListener("keydown", (event) => event.key === "Escape" && !isComposing(event) && close());
    form.onsubmit = (event) => {
      event.preventDefault();
      if (text.value.trim() && this.actions.ask(text.value, message.parent)) close();
    };
    submitOnEnter(text);
    this.node.replaceChildren(form);
    fitHeight(text);
    text.focus();
  }
}

export class AnswerView extends View {
  #dropped = el("p", { className: "dropped" });
  #label = el("span");
  #thoughts = el("div", { className: "plain", dir: "auto" });
  #reasoning = el("details", { hidden: true }, el("summary", {}, this.#label, icon("right")), this.#thoughts);
  #markdown = new Markdown();
  #ending = el("div");
  #status = el("span", { className: "status" });
  #progress = el("progress");

  constructor(actions) {
    super(actions, "assistant", "Answer");
    this.node.append(this.#dropped, this.#reasoning, this.#markdown.node, this.#ending, this.footer);
  }

  // `answer` is given while this tab is writing the message.
  update(message, { versions, busy, last, answer }) {
    const { content, reasoning, dropped, state } = message;
    const count = dropped === 1 ? "message was" : `${dropped} messages were`;
    setText(this.#dropped, dropped ? `The oldest ${count} left out to fit the context.` : "");
    if (reasoning) {
      if (this.#reasoning.hidden) this.#reasoning.hidden = false;
      setText(this.#label, answer && !content ? "Thinking…" : "Reasoning");
      setText(this.#thoughts, reasoning.trim());
    }
    if (answer) {
      this.#markdown.stream(content);
      setText(this.#status, answer.status);
      this.#progress.toggleAttribute("hidden", answer.progress === null);
      if (answer.progress !== null) this.#progress.value = answer.progress;
    } else {
      this.#markdown.finish(message);
    }
    if (!this.changed(versions.length, busy, last, !answer, state, answer ? "" : content.length)) return;
    this.node.setAttribute("aria-busy", Boolean(answer)); // Screen readers wait for the whole answer.
    if (answer) return this.footer.replaceChildren(this.#progress, this.#status);

    const open = last && !busy;
    this.#ending.replaceChildren(state === "done" ? "" : this.#explain(message, open));
    const figures = [
      message.tokens && `${message.tokens} token${message.tokens === 1 ? "" : "s"}`,
      message.rate && `${Number(message.rate).toFixed(1)} tokens/s`,
    ];
    setText(this.#status, figures.filter(Boolean).join(" · "));
    const tools = [
      content && copyButton("Copy", () => content),
      open && iconButton("again", "Regenerate", () => this.actions.answer(message.parent)),
      !busy && versionSwitch(message, versions, this.actions),
      this.#status,
    ];
    this.footer.replaceChildren(...tools.filter(Boolean));
  }

  #explain(message, open) {
    const failed = message.state === "failed";
    const retry = () => this.actions.answer(message.parent, message.content ? message : null);
    const node = el(
      "div",
      { className: failed ? "notice error" : "ending" },
      el("p", {}, failed ? message.error : ENDINGS[message.state]),
      open && message.code === "settings" && button("Open settings", () => openSettings()),
      open && button(message.content ? "Continue" : "Try again", retry),
    );
    if (failed && open) node.setAttribute("role", "alert");
    return node;
  }
}
