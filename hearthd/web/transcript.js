// The messages on show. It follows the end unless the reader has scrolled up.

/** @import { AnswerView } from "./answer.js" */
/** @import { Chat } from "./chat.js" */
/** @import { Session } from "./session.js" */
/** @import { Entry, Message } from "./types.js" */
import { chooseVersion, pendingIn } from "./asking.js";
import { button, el, iconButton, setText } from "./dom.js";
import { pendingView, QuestionView } from "./question.js";

const FIRST_MESSAGES = 60; // A long chat opens with only its last ones.
const MORE_MESSAGES = 400;
const NEAR_END_PIXELS = 60;

export class Transcript {
  #session;
  #scroller;
  #log;
  #earlier = button("Show earlier messages", () => this.#showEarlier(), "earlier");
  /** @type {Chat | null} */
  #chat = null;
  /** @type {Map<string, QuestionView | AnswerView>} */
  #views = new Map();
  /** @type {{ name: string, node: HTMLElement } | null} */
  #pending = null;
  /** @type {number | null} How many messages are left out at the start. */
  #skipped = null;
  #isFollowing = true;
  #isHolding = false; // Until the reader scrolls.
  #lastTop = 0;
  #painter = 0;
  /** @type {typeof AnswerView | null} */
  #answerClass = null;
  #isLoading = false;

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.#scroller = session.find("#scroller");
    this.#log = session.find("#log");
    this.#log.before(this.#earlier);
    session.connection.onProgress = () => this.#paintSoon();
    session.find("#latest").onclick = () => this.#follow();
    this.#scroller.onscroll = () => this.#scrolled();
    // Opening the reasoning means reading it, so it must not scroll away.
    this.#log.onclick = ({ target }) => {
      const opening = target instanceof Element && target.closest("details:not([open]) > summary");
      if (opening && !opening.closest("[aria-busy=true]") && this.#scroller.scrollTop)
        this.#setFollowing(false);
    };
    // It runs after the browser's own layout, so following forces none.
    const observer = new ResizeObserver(() => {
      if (this.#isFollowing) this.#follow();
      else if (!this.#isHolding && this.#gap < 2) this.#setFollowing(true);
    });
    observer.observe(this.#log);
    observer.observe(this.#scroller);
    session.signal.addEventListener("abort", () => observer.disconnect());
  }

  draw() {
    const session = this.#session;
    const { chat } = session;
    if (chat !== this.#chat) this.#clear(chat);
    const pending = pendingIn(session);
    if (pending || !chat.isNew || !chat.isEmpty) this.#loadAnswerView();
    const end = pending?.body.question ? pending.body.parent : chat.leaf;
    const path = this.#answerClass ? chat.path(end) : [];
    const { edit } = session.drafts.get(chat.id);
    const shown = path.slice(this.#skip(path, edit?.id));
    this.#place(shown);
    this.#drawPending(pending);
    const isBusy = Boolean(chat.writing || pending);
    // From the end, so that what is in sight is rendered first.
    for (const message of shown.toReversed()) {
      const versions = chat.versions(message);
      const view = this.#views.get(message.id);
      view?.drawVersions(versions.length, () => this.#versionSwitch(message, versions));
      view?.draw(message, { isBusy, isLast: message === path.at(-1), edit });
    }
    session.find("main").classList.toggle("empty", chat.loaded && chat.isEmpty && !pending);
    this.#drawContext(path.findLast(({ used }) => used));
  }

  /** An empty chat needs none of the code for answers. It comes while the first answer is on its way. */
  async #loadAnswerView() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    const session = this.#session;
    this.#answerClass = (await session.api.persist(() => session.load("answer"))).AnswerView;
    this.draw();
  }

  /** @param {Chat} chat */
  #clear(chat) {
    this.#chat = chat;
    this.#views.clear();
    this.#pending = null;
    this.#skipped = null;
    this.#log.replaceChildren();
    this.#follow();
  }

  /**
   * @param {Message[]} path
   * @param {string} [edited] The id of a message that must be in sight.
   */
  #skip(path, edited) {
    const most = Math.max(0, path.length - FIRST_MESSAGES);
    const editedAt = path.findIndex(({ id }) => id === edited);
    if (path.length) this.#skipped = Math.min(this.#skipped ?? most, most, editedAt < 0 ? most : editedAt);
    this.#earlier.hidden = !this.#skipped || !path.length;
    return this.#skipped ?? 0;
  }

  /** @param {Message[]} messages */
  #place(messages) {
    const wanted = new Set(messages.map(({ id }) => id));
    for (const [id, view] of this.#views) {
      if (wanted.has(id)) continue;
      view.node.remove();
      this.#views.delete(id);
    }
    let next = this.#pending?.node ?? null;
    for (const message of messages.toReversed()) {
      let view = this.#views.get(message.id);
      if (!view) {
        const View = message.role === "assistant" && this.#answerClass ? this.#answerClass : QuestionView;
        view = new View(this.#session, message);
        this.#views.set(message.id, view);
        this.#log.insertBefore(view.node, next);
      }
      next = view.node;
    }
  }

  /** @param {Entry | null} entry */
  #drawPending(entry) {
    if (entry?.name === this.#pending?.name) return;
    this.#pending?.node.remove();
    this.#pending = entry && { name: entry.name, node: pendingView(this.#session, entry) };
    if (!this.#pending) return;
    this.#log.append(this.#pending.node);
    this.#follow();
  }

  /**
   * It stands above its message, so that it stays under the finger when the message's height changes.
   * @param {Message} message
   * @param {Message[]} versions
   */
  #versionSwitch(message, versions) {
    const at = versions.findIndex(({ id }) => id === message.id);
    /**
     * @param {string} icon
     * @param {string} label
     * @param {Message} [other]
     */
    const step = (icon, label, other) => {
      const node = iconButton(icon, label, () => other && this.#choose(other, label));
      node.disabled = !other;
      return node;
    };
    const back = step("left", "Previous version", versions[at - 1]);
    const next = step("right", "Next version", versions[at + 1]);
    return el("span", { className: "versions" }, back, `${at + 1}/${versions.length}`, next);
  }

  /**
   * @param {Message} version
   * @param {string} label Of the button that should keep the focus.
   */
  #choose(version, label) {
    // A shorter version must not pull the page down.
    this.#log.style.minHeight = `${this.#scroller.scrollTop + this.#scroller.clientHeight}px`;
    this.#isHolding = true;
    this.#isFollowing = false;
    chooseVersion(this.#session, version);
    /** @type {HTMLElement[]} */
    const buttons = [
      ...(this.#views.get(version.id)?.node.querySelectorAll(".versions button:enabled") ?? []),
    ];
    (buttons.find(({ title }) => title === label) ?? buttons[0])?.focus({ preventScroll: true });
  }

  #showEarlier() {
    const first = this.#log.firstElementChild;
    this.#skipped = Math.max(0, (this.#skipped ?? 0) - MORE_MESSAGES);
    this.#setFollowing(false);
    this.draw();
    first?.scrollIntoView({ block: "center" });
  }

  /** Tokens only change the message, however fast they come. The first word does not wait for the timer. */
  #paintSoon() {
    const { chat, renderer } = this.#session;
    const view = this.#views.get(chat.writing?.id ?? "");
    if (view && "drawText" in view && view.isBlank) this.#paint();
    else this.#painter ||= this.#session.after(renderer.paintInterval, () => this.#paint());
  }

  #paint() {
    const { writing, status } = this.#session.chat;
    const view = this.#views.get(writing?.id ?? "");
    this.#painter = 0;
    if (writing && view && "drawText" in view) view.drawText(writing);
    if (writing && status?.used) this.#drawContext(status);
  }

  /** @param {{ used?: number, context?: number }} figures */
  #drawContext({ used = 0, context = 0 } = {}) {
    const text =
      used && context ? `${used.toLocaleString()} of ${context.toLocaleString()} tokens of context` : "";
    const label = this.#session.find("#context span");
    if (label.textContent === text) return;
    setText(label, text);
    /** @type {HTMLMeterElement} */
    const meter = this.#session.find("#context meter");
    meter.value = text ? used / context : 0;
  }

  get #gap() {
    const { scrollHeight, clientHeight, scrollTop } = this.#scroller;
    return scrollHeight - clientHeight - scrollTop;
  }

  #scrolled() {
    const top = this.#scroller.scrollTop;
    if (this.#isHolding && top === this.#lastTop) return;
    this.#isHolding = false;
    if (this.#gap < 2 || (top > this.#lastTop && this.#gap < NEAR_END_PIXELS)) this.#setFollowing(true);
    else if (top < this.#lastTop) this.#setFollowing(false);
    this.#lastTop = top;
  }

  /** @param {boolean} isFollowing */
  #setFollowing(isFollowing) {
    this.#isFollowing = isFollowing;
    this.#session.find("#latest").toggleAttribute("hidden", isFollowing);
  }

  #follow() {
    this.#setFollowing(true);
    this.#isHolding = false;
    this.#log.style.minHeight = "";
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
  }
}
