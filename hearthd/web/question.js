// A person's own message on the page, and the form that edits it.

/** @import { Place } from "./message.js" */
/** @import { Session } from "./session.js" */
/** @import { Edit, Entry, Message, StoredFile } from "./types.js" */
import { sendEdit } from "./asking.js";
import { button, copyButton, el, fitHeight, iconButton, isComposing, setText, submitOnEnter } from "./dom.js";
import { fileView } from "./files.js";
import { MessageView } from "./message.js";
import { setDirection } from "./sanitize.js";

const LONG_QUESTION = 1500; // Characters.
const LINE_CHARACTERS = 60; // What a line break counts as.

const isLong = (/** @type {string} */ text) =>
  text.length + LINE_CHARACTERS * text.split("\n").length >= LONG_QUESTION;

/** @param {string} content */
function bubbleOf(content) {
  const bubble = el("div", { className: "bubble plain", hidden: !content }, content);
  bubble.classList.toggle("folded", isLong(content));
  setDirection(bubble);
  return bubble;
}

/**
 * @param {Session} session
 * @param {StoredFile[]} files
 */
const filesOf = (session, files) =>
  el("div", { className: "files" }, ...files.map((file) => fileView(session, session.chat.url, file)));

/**
 * What is in the outbox. It is paler than a message that the server has.
 * @param {Session} session
 * @param {Entry} entry
 */
export function pendingView(session, { body, files = [] }) {
  const parts = body.question ? [filesOf(session, files), bubbleOf(body.content)] : [];
  const note = el("div", { className: "actions" }, el("span", {}, "Sending…"));
  return el("article", { className: "user pending", ariaLabel: "Not sent yet" }, ...parts, note);
}

export class QuestionView extends MessageView {
  #parts;
  #more;
  /** @type {{ text: HTMLTextAreaElement, files: HTMLElement, submit: HTMLButtonElement } | null} */
  #form = null;

  /**
   * @param {Session} session
   * @param {Message} message
   */
  constructor(session, { content, files }) {
    super(session, "user", "You");
    const bubble = bubbleOf(content);
    const unfold = () => setText(this.#more, bubble.classList.toggle("folded") ? "Show all" : "Show less");
    this.#more = button("Show all", unfold, "more");
    this.#more.hidden = !isLong(content);
    this.#parts = [this.header, filesOf(session, files), bubble, this.footer];
    this.node.append(...this.#parts);
  }

  /**
   * @param {Message} message
   * @param {Place} place
   */
  draw(message, { isBusy, edit }) {
    const { session } = this;
    const hasAboutYou = Boolean(session.me.key) && !session.me.fixed_system_prompt;
    // A chat has one edit at a time, and a second must not take the first one's text.
    const mayEdit = !isBusy && !this.chat.local && !edit;
    if (this.hasChanged(mayEdit, hasAboutYou)) {
      const remember = () =>
        session
          .load("remember")
          .then(({ offerToRemember }) => offerToRemember(session, message.content), session.complain);
      const beginEdit = () =>
        this.#setEdit({ id: message.id, content: message.content, files: message.files });
      const tools = [
        this.#more,
        copyButton("Copy", () => message.content),
        hasAboutYou && message.content && iconButton("remember", "Remember", remember),
        mayEdit && iconButton("edit", "Edit", beginEdit),
      ];
      this.footer.replaceChildren(...tools.filter(Boolean));
    }
    if (edit?.id === message.id) this.#drawForm(message, edit, isBusy);
    else if (this.#form) this.#closeForm();
  }

  /** @param {Edit | undefined} edit */
  #setEdit(edit) {
    this.session.drafts.change(this.chat.id, { edit });
    this.session.changed();
  }

  /** @param {Partial<Edit>} changes */
  #changeEdit(changes) {
    const { edit } = this.session.drafts.get(this.chat.id);
    if (edit) this.#setEdit({ ...edit, ...changes });
  }

  /**
   * @param {Message} message
   * @param {Edit} edit
   * @param {boolean} isBusy
   */
  #drawForm(message, { content, files = message.files }, isBusy) {
    const form = this.#form ?? this.#openForm(message);
    if (form.text.value !== content) form.text.value = content;
    fitHeight(form.text);
    form.submit.disabled = isBusy;
    if (form.files.children.length === files.length) return;
    const items = files.map((file) => {
      const remove = () => {
        this.#changeEdit({ files: files.filter((other) => other !== file) });
        form.text.focus();
      };
      return el(
        "li",
        {},
        fileView(this.session, this.chat.url, file),
        iconButton("close", `Remove ${file.name}`, remove),
      );
    });
    form.files.replaceChildren(...items);
  }

  /** @param {Message} message */
  #openForm(message) {
    const text = el("textarea", { dir: "auto", ariaLabel: "Your text" });
    const files = el("ul", { className: "attached" });
    const submit = el("button", { className: "primary" }, "Submit");
    const cancel = () => this.#setEdit(undefined);
    const form = el("form", {}, text, el("div", { className: "buttons" }, button("Cancel", cancel), submit));
    text.oninput = () => this.#changeEdit({ content: text.value });
    form.onkeydown = (/** @type {KeyboardEvent} */ event) => {
      if (event.key === "Escape" && !isComposing(event)) cancel();
    };
    form.onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      sendEdit(this.session, message);
    };
    submitOnEnter(text);
    this.node.replaceChildren(files, form);
    text.focus();
    this.#form = { text, files, submit };
    return this.#form;
  }

  #closeForm() {
    const hadFocus = this.node.contains(document.activeElement);
    this.#form = null;
    this.node.replaceChildren(...this.#parts);
    if (hadFocus) this.footer.querySelector("[title=Edit]")?.focus();
  }
}
