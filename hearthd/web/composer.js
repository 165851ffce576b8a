// The box to type in. It shows the draft of the chat on show, and nothing else.

/** @import { Session } from "./session.js" */
/** @import { DraftFile } from "./types.js" */
import { canSend, isBusy, sendDraft, stop } from "./asking.js";
import { el, fitHeight, iconButton, isComposing, isTouch, submitOnEnter } from "./dom.js";
import { chip, fileView } from "./files.js";

const SECOND_TAP_MS = 600;

/** @param {Session} session */
export function showComposer(session) {
  const composer = new Composer(session);
  session.watch(() => composer.draw());
  takeFiles(session);
}

class Composer {
  #session;
  /** @type {HTMLTextAreaElement} */
  #text;
  /** @type {HTMLButtonElement} */
  #send;
  /** @type {HTMLButtonElement} */
  #stop;
  #isResting = false;
  /** @type {unknown} */
  #drawnChat = null;
  #drawnFiles = "";

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.#text = session.find("#text");
    this.#send = session.find("#send");
    this.#stop = session.find("#stop");
    this.#text.oninput = () => {
      session.drafts.change(session.chat.id, { content: this.#text.value });
      session.changed();
    };
    submitOnEnter(this.#text);
    session.find("#composer").onsubmit = (event) => {
      event.preventDefault();
      if (event.submitter) this.#rest();
      if (session.voice) session.voice.sendWhenHeard();
      else sendDraft(session);
      session.changed();
    };
    this.#stop.onclick = () => {
      this.#rest();
      stop(session);
    };
    session.listen(window, "keydown", (/** @type {KeyboardEvent} */ event) => {
      const isElsewhere =
        event.target instanceof Element && event.target.closest("dialog, nav, form:not(#composer)");
      if (event.key === "Escape" && !isElsewhere && !isComposing(event)) stop(session);
    });
  }

  draw() {
    const session = this.#session;
    const { chat } = session;
    const { content } = session.drafts.get(chat.id);
    session.find("#composer").hidden = chat.local;
    if (this.#text.value !== content) this.#text.value = content;
    fitHeight(this.#text);
    const busy = isBusy(session);
    const losesFocus = document.activeElement === (busy ? this.#send : this.#stop);
    // On a touch screen, focus would cover the answer with the keyboard.
    if ((losesFocus || this.#drawnChat !== chat) && !session.hasDialog && !isTouch()) this.#text.focus();
    this.#drawnChat = chat;
    this.#send.hidden = busy;
    this.#stop.hidden = !busy;
    this.#send.disabled = this.#isResting || !canSend(session);
    this.#stop.disabled = this.#isResting;
    this.#drawFiles();
  }

  /** Send and Stop share a place, so a second tap would undo the first. */
  #rest() {
    this.#isResting = true;
    this.#session.after(SECOND_TAP_MS, () => {
      this.#isResting = false;
      this.draw();
    });
  }

  #drawFiles() {
    const session = this.#session;
    const { attachments, chat, drafts } = session;
    const { files } = drafts.get(chat.id);
    const uploads = attachments.of(chat.id);
    const checking = files.map((file) => attachments.isChecking(file));
    const facts = JSON.stringify([chat.id, files, checking, uploads.map(({ name }) => name)]);
    if (facts === this.#drawnFiles) return;
    this.#drawnFiles = facts;
    const uploading = uploads.map((upload) => {
      const cancel = iconButton("close", `Stop sending ${upload.name}`, () => attachments.stop(upload));
      return el("li", {}, el("span", { className: "file" }, ...chip(upload.name, "Sending…")), cancel);
    });
    session.find("#attached").replaceChildren(...files.map((file) => this.#fileItem(file)), ...uploading);
  }

  /** @param {DraftFile} file */
  #fileItem(file) {
    const session = this.#session;
    const { attachments, chat } = session;
    const unread = file.unread?.length && `Not read: ${file.unread.join("; ")}.`;
    const note = attachments.isChecking(file) ? "Reading…" : file.problem || unread;
    const view = file.problem
      ? el("span", { className: "file" }, ...chip(file.name, ""))
      : fileView(session, chat.url, file);
    const remove = iconButton("close", `Remove ${file.name}`, () => attachments.remove(file));
    const className = file.problem ? "faulty" : "";
    return el("li", { className }, view, remove, note && el("small", { role: "status", dir: "auto" }, note));
  }
}

/**
 * From the two buttons, from pasting and from dropping.
 * @param {Session} session
 */
function takeFiles(session) {
  const attach = (/** @type {FileList | null} */ files) => session.attachments.add([...(files ?? [])]);
  for (const name of ["attach", "camera"]) {
    /** @type {HTMLInputElement} */
    const input = session.find(`#${name}-input`);
    session.find(`#${name}`).onclick = () => input.click();
    input.onchange = () => {
      attach(input.files);
      input.value = "";
    };
  }
  session.find("#text").onpaste = (event) => {
    const { files, types } = /** @type {DataTransfer} */ (event.clipboardData);
    // A word processor puts a picture of the text on the clipboard beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  for (const type of ["dragover", "dragleave", "drop"]) {
    session.listen(window, type, (/** @type {DragEvent} */ event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      session.find("#composer").classList.toggle("target", type === "dragover");
      if (type === "drop") attach(event.dataTransfer.files);
    });
  }
}
