// Counts and names what an import left out, and what it kept without understanding it.

import { counted } from "./dom.js";

const LONGEST_NAME = 60;

class Tally {
  /** @type {Map<string, { count: number, names: Set<string> }>} */
  #kinds = new Map();
  #heading;
  #mostNames;

  /**
   * @param {string} heading
   * @param {number} mostNames Of one kind.
   */
  constructor(heading, mostNames) {
    this.#heading = heading;
    this.#mostNames = mostNames;
  }

  /**
   * @param {string} kind
   * @param {unknown} name
   */
  add(kind, name) {
    const entry = this.#kinds.get(kind) ?? { count: 0, names: new Set() };
    const text = String(name || "Untitled");
    entry.count += 1;
    entry.names.add(text.length > LONGEST_NAME ? `${text.slice(0, LONGEST_NAME)}…` : text);
    this.#kinds.set(kind, entry);
  }

  inWords() {
    const phrases = [...this.#kinds].map(([kind, { count, names }]) => {
      const number = kind.replace(/^\w+/, (noun) => counted(count, noun)).replace("s that is", "s that are");
      const shown = [...names].slice(0, this.#mostNames);
      if (names.size > shown.length) shown.push("…");
      return `${number} (${shown.join(", ")})`;
    });
    return phrases.length ? ` ${this.#heading}: ${phrases.join("; ")}.` : "";
  }
}

/** A kind begins with a noun whose plural takes an s, as in "file that is too large". */
export class Report {
  #leftOut = new Tally("Left out", 8);
  #keptAsText = new Tally("Kept as plain text", 20);

  /**
   * @param {string} kind
   * @param {unknown} name
   */
  leftOut(kind, name) {
    this.#leftOut.add(kind, name);
  }

  /**
   * @param {string} kind
   * @param {unknown} name
   */
  keptAsText(kind, name) {
    this.#keptAsText.add(kind, name);
  }

  /** Empty, or sentences that each begin with a space. */
  inWords() {
    return this.#leftOut.inWords() + this.#keptAsText.inWords();
  }
}
