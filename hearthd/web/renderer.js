// Has the server turn Markdown into HTML, and remembers what it got.

/** @import { Session } from "./session.js" */
import { isLoopback } from "./accounts.js";
import { asFailure } from "./failures.js";
import { Markdown } from "./markdown.js";

const REMEMBERED = 500;
const LANES = 3; // Requests at once. A browser allows six to a server, and other work needs some.

export class Renderer {
  #session;
  /** @type {Map<string, string | false>} HTML by text. */
  wholes = new Map();
  /** @type {Promise<unknown>[]} */
  #lanes = Array.from({ length: LANES }, () => Promise.resolve());

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    // On a small machine that also runs the server, the model pays for each frame.
    const sharesMachine = isLoopback(session.account.server) && navigator.hardwareConcurrency <= 4;
    this.paintInterval = sharesMachine ? 400 : 80;
  }

  newView() {
    return new Markdown(this);
  }

  /**
   * Gives null if trying again may help, and false if the server will never render this.
   * @param {string} text
   * @returns {Promise<{ settled: string, rest: string, lines: number } | false | null>}
   */
  async render(text) {
    if (!navigator.onLine) return null;
    try {
      const reply = await this.#session.api.call("POST", "/markdown", { text });
      return typeof reply.settled === "string" && reply;
    } catch (error) {
      return ["too_large", "too_complex"].includes(asFailure(error).code) ? false : null;
    }
  }

  /**
   * Gives undefined if trying again may help.
   * @param {string} text
   * @param {() => boolean} isWanted Asked when the text's turn has come.
   */
  renderWhole(text, isWanted) {
    const turn = this.#lanes.shift() ?? Promise.resolve();
    const rendering = turn.then(async () => {
      if (!isWanted() || this.wholes.has(text)) return this.wholes.get(text);
      const reply = await this.render(text);
      if (reply === null) return undefined;
      const [oldest] = this.wholes.keys();
      if (this.wholes.size >= REMEMBERED) this.wholes.delete(oldest);
      this.wholes.set(text, reply && reply.settled + reply.rest);
      return this.wholes.get(text);
    });
    this.#lanes.push(rendering);
    return rendering;
  }
}
