// The owner's set-up card: what is on, what is not, and the one step that turns each on.

/** @import { Advice, Suggestion } from "./admin-downloads.js" */
/** @import { Session } from "./session.js" */
import { bestChatModel, caveatsOf, costInWords, install, languagesOf, refusedIn } from "./admin-downloads.js";
import { ask, command, confirm, field, listRow } from "./dialogs.js";
import { button, el, sizeInWords } from "./dom.js";

/**
 * @typedef {object} Switches
 * @property {boolean} card_put_away
 * @property {boolean} needs_name
 * @property {Record<string, string>} defaults Each kind's default model.
 * @property {{ on: boolean, command: string }} scans
 * @property {{ command: string }} speech
 * @property {{ on: boolean, port: number, command: string, in_container: boolean }} https
 * @property {{ on: boolean, is_set: boolean, problem: string }} backups
 * @property {{ name: string | null, is_set: boolean }} time_zone
 */

/**
 * @typedef {object} Step
 * @property {string} title
 * @property {boolean} on
 * @property {string} text
 * @property {string} [command] For the server's terminal, where the page cannot do it.
 * @property {[string, () => Promise<unknown>]} [tap] A button's label and its work.
 */

/** @typedef {(session: Session, state: Advice & Switches) => Step} Describe */

/**
 * @param {Session} session
 * @param {object} changes
 */
const turn = (session, changes) => session.api.call("PATCH", "/admin/set-up", changes);

/**
 * @param {Session} session
 * @param {Suggestion[]} models
 * @returns {Step["tap"]}
 */
const adding = (session, models, label = "Add") => [
  label,
  () => install(session, models, { asDefaults: true }),
];

/** @param {Session} session */
export function askName(session) {
  const parts = [field("Your name", "name", "", { required: true, autocomplete: "given-name" })];
  return ask(session, "What is your name?", parts, "Save", (fields) =>
    session.api.call("PATCH", `/admin/people/${session.me.id}`, { name: fields.name.value }),
  );
}

/** @type {Describe} */
function name(session, state) {
  const title = "Your name";
  if (!state.needs_name) return { title, on: true, text: session.me.name };
  const text = "The household and the model know you only as “owner”.";
  return { title, on: false, text, tap: ["Give it", () => askName(session)] };
}

/** @type {Describe} */
function model(session, state) {
  const title = "A better model";
  const { suggestions, defaults } = state;
  const current = suggestions.find((each) => each.kind === "chat" && each.default);
  const best = bestChatModel(session, state);
  if (!defaults.chat) return { title, on: false, text: "The first model is still loading." };
  if (!current) return { title, on: true, text: `You have chosen ${defaults.chat}.` };
  const refused = suggestions.filter((each) => each.kind === "chat" && refusedIn(session).has(each.name));
  const sorry = refused.length
    ? `Hugging Face refused ${refused.map((each) => each.name).join(" and ")}. `
    : "";
  const hasBest = !best || suggestions.indexOf(best) >= suggestions.indexOf(current);
  if (hasBest && !state.was_quiet && !refused.length) {
    const text = "The machine was too busy to be timed.";
    return { title, on: false, text, tap: ["Time it again", async () => {}] };
  }
  if (hasBest)
    return {
      title,
      on: true,
      text: `${sorry}No abler model than ${defaults.chat} is quick on this machine.`,
    };
  const text = `${sorry}${best.name} is abler than ${defaults.chat}. ${best.note} ${costInWords(best)}`;
  return {
    title,
    on: false,
    text,
    tap: adding(session, [best], best.added_as ? "Make default" : "Add and use"),
  };
}

/** @type {Describe} */
function meaning(session, { defaults, suggestions }) {
  const title = "Search by meaning";
  if (defaults.embedding) return { title, on: true, text: `With ${defaults.embedding}.` };
  const language = languagesOf(session).join() === "en" ? "en" : "";
  const embedders = suggestions.filter((each) => each.kind === "embedding" && each.language === language);
  const text = `Libraries are searched only by their words. ${costInWords(embedders[0])}`;
  return { title, on: false, text, tap: adding(session, embedders) };
}

/** @type {Describe} */
function scans(_, state) {
  const title = "Scans and photos";
  if (state.scans.on) return { title, on: true, text: "Their text is read." };
  return {
    title,
    on: false,
    text: "To read their text, run this on the server:",
    command: state.scans.command,
  };
}

/** @type {Describe} */
function speech(session, state) {
  const title = "Speech";
  const { suggestions, defaults } = state;
  if (state.speech.command)
    return { title, on: false, text: "First run this on the server:", command: state.speech.command };
  const [language = "en"] = languagesOf(session);
  const voice = suggestions.find((each) => each.kind === "speech" && each.language === language);
  const whisper = suggestions.find((each) => each.kind === "transcription");
  const speaksIt = session.models.some(
    (each) => each.kind === "speech" && each.languages?.includes(language),
  );
  const needed = [!defaults.transcription && whisper, !speaksIt && !voice?.added_as && voice];
  const missing = needed.flatMap((each) => (each ? [each] : []));
  const noVoice = voice || speaksIt ? "" : " No voice is recommended for your language.";
  if (!missing.length) return { title, on: true, text: `Dictate and talk from the message box.${noVoice}` };
  const size = sizeInWords(missing.reduce((sum, { download }) => sum + download, 0));
  const text = `${missing.map(({ note }) => note).join(" ")} A download of ${size}.${noVoice}`;
  return { title, on: false, text, tap: adding(session, missing) };
}

/** @type {Describe} */
function https(session, { https: { on, port, command, in_container: inContainer } }) {
  const title = "HTTPS";
  const publish = inContainer ? ` Publish port ${port} in compose.yaml too.` : "";
  if (on) return { title, on, text: `A phone’s microphone can be used.${publish}` };
  const why = "A phone gives its microphone only to a secure page.";
  if (command) return { title, on, text: `${why} First run this on the server:`, command };
  const text = `${why} It will be on port ${port}, and each browser warns once.${publish}`;
  return { title, on, text, tap: ["Turn on", () => turn(session, { https_port: port })] };
}

/** @type {Describe} */
function backups(session, { backups: { on, is_set: isSet, problem } }) {
  const title = "Backups";
  const where = isSet
    ? ""
    : " They are on the server’s own disk. The setting --backup-dir puts them on another.";
  if (problem) return { title, on: false, text: `Today’s has failed: ${problem}` };
  if (on) return { title, on, text: `One is made each day, and seven are kept.${where}` };
  const text = "A copy of people, chats and uploads, each day.";
  return { title, on, text, tap: ["Turn on", () => turn(session, { daily_backups: true })] };
}

/** @type {Describe} */
function timeZone(session, { time_zone: zone }) {
  const title = "Time zone";
  const { timeZone: here } = Intl.DateTimeFormat().resolvedOptions();
  const offset = session.me.utc_offset;
  if (offset === -60 * new Date().getTimezoneOffset())
    return { title, on: true, text: `${zone.name ?? "The server’s own"}, which agrees with this device.` };
  const clock = new Date(Date.now() + offset * 1000).toISOString().slice(11, 16);
  const text = `The server’s clock says ${clock}. The model’s date and people’s hours go by it.`;
  if (zone.is_set)
    return { title, on: false, text: `${text} The setting --time-zone makes it ${zone.name}.` };
  return { title, on: false, text, tap: [`Use ${here}`, () => turn(session, { time_zone: here })] };
}

/**
 * @param {Session} session
 * @param {Advice & Switches} state
 * @param {() => void} refresh
 */
function draw(session, state, refresh) {
  const doing = (/** @type {() => Promise<unknown>} */ work) => () =>
    work().then(refresh, (error) => confirm(session, "That did not work", error.message));
  const rows = [name, model, meaning, scans, speech, https, backups, timeZone].map((describe) => {
    const step = describe(session, state);
    const mark = el("b", { className: step.on ? "on" : "off" }, step.on ? "On" : "Off");
    const tap = step.tap && button(step.tap[0], doing(step.tap[1]));
    const row = listRow(step.title, step.text, tap, step.command && command(step.command));
    row.prepend(mark);
    row.ariaLabel = step.title;
    return row;
  });
  const putAway = doing(() => turn(session, { card_put_away: true }));
  return [
    el("ul", { className: "list set-up" }, ...rows),
    ...caveatsOf(state),
    !state.card_put_away && el("div", { className: "buttons" }, button("Put this away", putAway)),
    state.card_put_away && el("p", { className: "quiet" }, "The page no longer reminds you of this list."),
  ];
}

export const setUp = { path: "/admin/set-up", draw };
