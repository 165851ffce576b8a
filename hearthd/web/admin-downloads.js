// Downloads models, and shows the recommended ones as cards.

/** @import { Session } from "./session.js" */
import { ask, confirm, listRow } from "./dialogs.js";
import { button, el, sizeInWords } from "./dom.js";
import { asFailure, lostConnection } from "./failures.js";

/**
 * A row of `model suggest --json`.
 * @typedef {object} Suggestion
 * @property {string} name
 * @property {string} source
 * @property {string} kind
 * @property {string} note
 * @property {string} language
 * @property {number} download
 * @property {number} memory
 * @property {boolean} fits
 * @property {number | null} reading
 * @property {number | null} writing
 * @property {boolean} suits
 * @property {string | null} added_as
 * @property {boolean} default
 */

/** @typedef {{ suggestions: Suggestion[], was_quiet: boolean, has_gpu: boolean }} Advice */

const WORDS_A_TOKEN = 0.75;

/** @type {WeakMap<Session, Set<string>>} */
const refusals = new WeakMap();

/**
 * The names of the models that the hub has refused.
 * @param {Session} session
 */
export function refusedIn(session) {
  const refused = refusals.get(session) ?? new Set();
  refusals.set(session, refused);
  return refused;
}

/** A bar and a line of text, which follow a download. */
export class Progress {
  #bar = el("progress", { hidden: true });
  #stage = el("small", { role: "status" });
  #abort = new AbortController();
  parts = [this.#bar, this.#stage];

  /**
   * @param {Session} session
   * @param {{ model: string, save_as?: string }} body
   */
  async pull({ api }, body) {
    this.#stage.textContent = "Keep this open. A download that is cut short goes on from there next time.";
    let status = "";
    try {
      const response = await api.request("POST", "/api/pull", body, { signal: this.#abort.signal });
      for await (const { total, completed, ...event } of api.events(response)) {
        status = event.status;
        this.#bar.hidden = !total;
        if (total) this.#bar.value = completed / total;
        this.#stage.textContent = total
          ? `${status}: ${sizeInWords(completed)} of ${sizeInWords(total)}`
          : status;
      }
    } finally {
      this.#bar.hidden = true;
      this.#stage.textContent = "";
    }
    if (status !== "success") throw lostConnection();
  }

  stop() {
    this.#abort.abort();
  }
}

/**
 * @param {Session} session
 * @param {string} model
 */
export const makeDefault = (session, model) => session.api.call("POST", "/admin/models/default", { model });

/**
 * Adds the models that are missing, in a dialog that closes by itself unless something fails.
 * @param {Session} session
 * @param {Suggestion[]} models
 * @param {{ asDefaults: boolean }} options
 */
export async function install(session, models, { asDefaults }) {
  const progress = new Progress();
  const title = `Adding ${models.map(({ name }) => name).join(" and ")}`;
  const problem = el("p", { className: "problem", role: "alert" });
  const closed = ask(session, title, [...progress.parts, problem]).then(() => progress.stop());
  const dialog = problem.closest("dialog");
  if (!dialog) return; // A second tap.
  const close = dialog.querySelector("button");
  close.textContent = "Cancel";
  for (const model of models) {
    try {
      if (!model.added_as) await progress.pull(session, { model: model.source, save_as: model.name });
      if (asDefaults) await makeDefault(session, model.added_as ?? model.name);
    } catch (error) {
      const failure = asFailure(error);
      const isRefused = failure.code === "model_not_found";
      if (isRefused) refusedIn(session).add(model.name);
      const next = model.kind === "chat" ? " Close this, and the next best is offered." : "";
      problem.textContent = isRefused
        ? `Hugging Face will not give out ${model.name} just now.${next}`
        : failure.message;
      close.textContent = "Close";
      return closed;
    }
  }
  dialog.close();
  return closed;
}

/**
 * The best chat model that is quick here and has not been refused.
 * @param {Session} session
 * @param {Advice} advice
 */
export const bestChatModel = (session, { suggestions }) =>
  suggestions.find(({ kind, suits, name }) => kind === "chat" && suits && !refusedIn(session).has(name));

/**
 * The two-letter codes of this person's languages, their own first.
 * @param {Session} session
 */
export function languagesOf({ me }) {
  const tags = [me.preferences.language, ...navigator.languages];
  return [...new Set(tags.flatMap((tag) => (tag ? [tag.slice(0, 2).toLowerCase()] : [])))];
}

/** @param {Suggestion} model */
export function costInWords({ download, added_as: added, fits, memory, reading, writing }) {
  const words = (/** @type {number} */ tokens) => Math.max(1, Math.round(tokens * WORDS_A_TOKEN));
  const speed =
    reading && writing && `Reads about ${words(reading)} words a second, and writes ${words(writing)}.`;
  const room = `It needs ${sizeInWords(memory)} of memory, which this machine cannot spare.`;
  return [!added && `A download of ${sizeInWords(download)}.`, fits ? speed : room].filter(Boolean).join(" ");
}

/** @param {Advice} advice */
export function caveatsOf({ was_quiet: wasQuiet, has_gpu: hasGpu }) {
  const busy =
    "The machine was busy while it was timed, so these speeds are too low. Look again when it is idle.";
  const gpu =
    "These figures are for the CPU. A build for this machine’s GPU is faster, and has its memory too.";
  return [!wasQuiet && busy, hasGpu && gpu]
    .filter(Boolean)
    .map((text) => el("p", { className: "quiet" }, text));
}

/**
 * Fills `box` with the cards, and keeps them current.
 * @param {Session} session
 * @param {HTMLElement} box
 */
export async function showCards(session, box) {
  /** @type {Advice} */
  const advice = await session.api.call("GET", "/admin/set-up", undefined, { seconds: 120 });
  const best = bestChatModel(session, advice);
  const complain = (/** @type {Error} */ error) => confirm(session, "That did not work", error.message);
  const then = (/** @type {Promise<unknown>} */ work) =>
    work.then(() => showCards(session, box)).catch(complain);
  const card = (/** @type {Suggestion} */ model) => {
    const { name, added_as: added } = model;
    const marks = [
      model === best && "best for this machine",
      model.default ? "the default" : added && "added",
      refusedIn(session).has(name) && "refused by Hugging Face",
    ];
    const add = () => then(install(session, [model], { asDefaults: false }));
    return listRow(
      [name, ...marks].filter(Boolean).join(" · "),
      `${model.note} ${costInWords(model)}`,
      !added && model.fits && button("Add", add, model === best ? "primary" : ""),
      added && !model.default && button("Make default", () => then(makeDefault(session, added))),
    );
  };
  const languages = languagesOf(session);
  const isForOthers = (/** @type {Suggestion} */ model) =>
    model.kind === "speech" && !languages.includes(model.language);
  const list = (/** @type {Suggestion[]} */ models) => el("ul", { className: "list" }, ...models.map(card));
  box.replaceChildren(
    ...caveatsOf(advice),
    list(advice.suggestions.filter((model) => !isForOthers(model))),
    el("details", {}, el("summary", {}, "Other voices"), list(advice.suggestions.filter(isForOthers))),
  );
}
