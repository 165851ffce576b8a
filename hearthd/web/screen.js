// All that a tab shows at one time: either the door, or one person's session.

/** @import { Tab } from "./tab.js" */
import { button, el } from "./dom.js";
import { Failure } from "./failures.js";

/**
 * The modules that are loaded only when they are needed.
 * @typedef {object} Modules
 * @property {typeof import("./admin.js")} admin
 * @property {typeof import("./answer.js")} answer
 * @property {typeof import("./import.js")} import
 * @property {typeof import("./libraries.js")} libraries
 * @property {typeof import("./links.js")} links
 * @property {typeof import("./local-chats.js")} local-chats
 * @property {typeof import("./remember.js")} remember
 * @property {typeof import("./settings-dialog.js")} settings-dialog
 * @property {typeof import("./sources.js")} sources
 * @property {typeof import("./voice.js")} voice
 */

/**
 * Every element, dialog, listener, timer and request belongs to a screen, and goes when it ends. Nothing
 * of a person's is kept anywhere else, so there is nothing else to clear.
 */
export class Screen {
  #life = new AbortController();
  signal = this.#life.signal;

  /**
   * @param {Tab} tab
   * @param {string} template The id of its markup.
   */
  constructor(tab, template) {
    this.tab = tab;
    this.accounts = tab.accounts;
    this.slot = tab.accounts.current.slot;
    const { content } = /** @type {HTMLTemplateElement} */ (document.getElementById(template));
    /** @type {HTMLElement} */
    this.root = el("div", { className: "screen" }, document.importNode(content, true));
    document.body.append(this.root);
  }

  end() {
    this.#life.abort();
    this.root.remove();
  }

  /**
   * @template {HTMLElement} [T=HTMLElement]
   * @param {string} selector Of something that the template has.
   */
  find(selector) {
    return /** @type {T} */ (this.root.querySelector(selector));
  }

  get hasDialog() {
    return Boolean(this.root.querySelector("dialog[open]"));
  }

  /**
   * @param {EventTarget} target The window, the document, or anything else that outlives the screen.
   * @param {string} type
   * @param {(event: any) => unknown} listener
   */
  listen(target, type, listener) {
    target.addEventListener(type, listener, { signal: this.signal });
  }

  /**
   * @param {number} milliseconds
   * @param {() => unknown} work
   */
  after(milliseconds, work) {
    return setTimeout(() => this.signal.aborted || work(), milliseconds);
  }

  /**
   * An address that stops working when the screen ends, so that the history cannot open it.
   * @param {Blob} blob
   */
  addressOf(blob) {
    const address = URL.createObjectURL(blob);
    this.signal.addEventListener("abort", () => URL.revokeObjectURL(address));
    return address;
  }

  /**
   * @template {keyof Modules} Name
   * @param {Name} name
   * @returns {Promise<Modules[Name]>}
   */
  async load(name) {
    // Browsers remember a failed import until the page is loaded afresh, so a second try needs a new address.
    const loading = import(`./${name}.js`).catch(() => import(`./${name}.js?${Date.now()}`));
    const module = await loading.catch(() => null);
    if (this.signal.aborted) await new Promise(() => {});
    if (!module)
      throw new Failure(
        "This needs the server, which is out of reach. If it is back, reload the page.",
        "network",
      );
    return module;
  }

  /**
   * Each topic has at most one notice. No text removes it.
   * @param {string} topic
   * @param {string | false | null} [text]
   * @param {HTMLElement[]} buttons
   */
  notify(topic, text, ...buttons) {
    const old = this.root.querySelector(`#notice-${topic}`);
    const fresh =
      text && el("div", { id: `notice-${topic}`, className: "notice" }, el("p", {}, text), ...buttons);
    if (old && fresh && old.textContent === fresh.textContent) return;
    old?.remove();
    if (fresh) this.find("#notices").append(fresh);
  }

  /**
   * A notice that stays until it is dismissed.
   * @param {string} topic
   * @param {string} text
   */
  tell(topic, text) {
    const dismiss = button("Dismiss", () => this.notify(topic));
    this.notify(topic, text, dismiss);
  }

  complain = (/** @type {Error} */ error) => this.tell("error", error.message);
}
