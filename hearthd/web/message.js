// What the views of a question and of an answer have in common.

/** @import { Session } from "./session.js" */
/** @import { Edit } from "./types.js" */
import { el } from "./dom.js";

/** @typedef {{ isBusy: boolean, isLast: boolean, edit?: Edit }} Place What a message's buttons depend on. */

export class MessageView {
  header = el("div", { className: "actions" });
  footer = el("div", { className: "actions" });
  #drawnFacts = "";
  #drawnVersions = 1;

  /**
   * @param {Session} session
   * @param {string} className
   * @param {string} label
   */
  constructor(session, className, label) {
    this.session = session;
    this.chat = session.chat;
    this.node = el("article", { className, ariaLabel: label });
  }

  /**
   * Rebuilding buttons that have not changed would take the keyboard's focus from them.
   * @param {unknown[]} facts
   */
  hasChanged(...facts) {
    const before = this.#drawnFacts;
    this.#drawnFacts = facts.join();
    return this.#drawnFacts !== before;
  }

  /**
   * @param {number} count
   * @param {() => HTMLElement} versionSwitch
   */
  drawVersions(count, versionSwitch) {
    if (count === this.#drawnVersions) return;
    this.#drawnVersions = count;
    this.header.replaceChildren(count > 1 ? versionSwitch() : "");
  }
}
