// Dictation, reading aloud and spoken conversation. It is loaded only if the server has a model for one.

import { HOME, account } from "./accounts.js";
import { call, pause, persist } from "./api.js";
import { addText, currentDraft } from "./composer.js";
import { connection } from "./connection.js";
import { ask, field } from "./dialogs.js";
import { $, button, el, iconButton } from "./dom.js";
import { Microphone } from "./microphone.js";
import { notify, tell } from "./notices.js";
import { play } from "./speaker.js";

const ECHO_SECONDS = 0.4; // A wireless speaker is this late, and the room still rings.
const PASSING = ["network", "loading", "server_busy"]; // What was said waits these out.
const MICROPHONE_PROBLEMS = {
  NotAllowedError:
    "This page may not use the microphone. Allow that in the browser’s settings for this site.",
  NotFoundError: "This device has no microphone.",
  NotReadableError: "Another app is using the microphone.",
};

const dictate = iconButton("microphone", "Dictate", () => toggle("dictation"));
const talk = iconButton("talk", "Talk", () => toggle("conversation"));
let chat; // What main.js lets this do.
let context = null;
let listening = null; // The microphone, and what it is open for.
let pending = 0; // Utterances that are with the server. They may outlast the listening.
let reading = null; // The answer that is being read aloud.
let inOrder = Promise.resolve();

const query = () => `?language=${connection.me?.preferences.language ?? ""}`;
export const isConversation = () => listening?.mode === "conversation";

// Browsers allow sound only from a tap, so this must be called in one.
function wake() {
  if (navigator.audioSession) navigator.audioSession.type = listening ? "play-and-record" : "playback";
  (context ??= new AudioContext()).resume();
}

function show() {
  dictate.hidden = !connection.listener;
  talk.hidden = !connection.listener || !connection.voice;
  dictate.ariaPressed = listening?.mode === "dictation";
  talk.ariaPressed = isConversation();
  const waiting = pending ? "Writing it down…" : listening && (listening.open ? "Listening…" : "One moment…");
  const state = reading ? (reading.began ? "Speaking…" : "Thinking…") : waiting;
  const buttons = [
    reading && button(isConversation() ? "Interrupt" : "Stop reading", interrupt),
    listening && button(isConversation() ? "End" : "Done", () => end({ finish: !isConversation() })),
  ];
  if ($("#notice-voice")?.textContent !== [state, ...buttons.map((each) => each?.textContent)].join(""))
    notify("voice");
  notify("voice", state, ...buttons.filter(Boolean));
  if (!listening && !reading) context?.suspend();
}

async function toggle(mode) {
  const again = listening?.mode === mode;
  end({ finish: !isConversation() });
  if (again) return;
  if (!isSecureContext) return explainHttps();
  const session = (listening = { mode });
  session.microphone = new Microphone({
    began: chat.readAhead,
    transcribe: (wav, signal) =>
      persist(
        () => call("POST", `/voice/transcript${query()}`, wav, { signal, seconds: 300 }),
        signal,
        PASSING,
      ),
    heard: (transcript) => heard(session, transcript),
    lost: () => fail(session, new Error("The microphone was unplugged or switched off.")),
  });
  wake();
  notify("error");
  show();
  try {
    const load = `/voice/load${query()}${isConversation() ? "&speaking=1" : ""}`;
    call("POST", load, undefined, { seconds: 300 }).catch(
      (error) => PASSING.includes(error.code) || fail(session, error),
    );
    await session.microphone.open(context);
    session.open = true;
    show();
  } catch (error) {
    fail(session, error);
  }
}

function fail(session, error) {
  if (listening === session) end();
  tell("error", MICROPHONE_PROBLEMS[error.name] ?? error.message);
}

function heard(session, transcript) {
  const draft = currentDraft(); // Another chat may be open when the text comes.
  pending++;
  show();
  inOrder = inOrder.then(async () => {
    const { text } = await transcript.catch((error) => fail(session, error) ?? {});
    pending--;
    if (text && !document.body.classList.contains("locked")) {
      addText((/\S$/.test(draft.content) ? " " : "") + text, draft);
      if (listening === session && isConversation()) $("#composer").requestSubmit();
    }
    show();
  });
}

// The microphone is deaf meanwhile, so that the page does not hear itself.
async function readAloud({ url, id }) {
  reading?.abort.abort();
  const own = (reading = { id, abort: new AbortController() });
  const { signal } = own.abort;
  if (listening) listening.microphone.muted = true;
  wake();
  notify("error");
  show();
  try {
    await play(context, `${url}/speech/${id}${query()}`, signal, () => ((own.began = true), show()));
  } catch (error) {
    if (!signal.aborted) tell("error", `Reading aloud has stopped. ${error.message}`);
  }
  if (listening) await pause(ECHO_SECONDS);
  if (reading !== own) return;
  reading = null;
  if (listening) listening.microphone.muted = false;
  show();
}

function interrupt() {
  reading?.abort.abort();
  if (isConversation()) chat.stop();
}

function end({ finish = false } = {}) {
  listening?.microphone.close({ finish });
  reading?.abort.abort();
  listening = reading = null;
  show();
}

function explainHttps() {
  const { https_port: port, url } = connection.me;
  const own = port && account.server === HOME && `https://${location.hostname}:${port}`;
  const secure = own || (url.startsWith("https:") && url);
  const why = el("p", {}, "Browsers give the microphone only to a secure page, and this one is plain HTTP.");
  if (!secure)
    return ask("The microphone needs HTTPS", [
      why,
      el("p", {}, "Ask whoever runs this server to start it with --https-port 8443."),
    ]);
  const warning =
    "Your browser may warn you once that the connection is not private, because this server made its own " +
    "certificate. Choose Advanced or Show Details, and go on. You stay signed in.";
  ask("The microphone needs HTTPS", [why, own && el("p", {}, warning)], "Open the secure page", () =>
    location.assign(`${secure}/${account.key && `#key=${encodeURIComponent(account.key)}`}`),
  );
}

export function languageField() {
  const names = new Intl.DisplayNames("en", { type: "language" });
  const choices = connection.listener.languages.map((code) => [code, names.of(code)]);
  choices.sort(([, one], [, other]) => one.localeCompare(other));
  const label = field(
    "The language that you speak",
    "language",
    connection.me.preferences.language,
    {},
    "select",
  );
  const select = label.lastChild;
  select.append(
    ...[["", "Any: it is guessed"], ...choices].map(([value, name]) => el("option", { value }, name)),
  );
  select.value = select.defaultValue;
  return label;
}

export function startVoice(given) {
  if (chat) return;
  chat = given;
  $("#send").before(dictate, talk);
  addEventListener("models", show);
  addEventListener("read-aloud", ({ detail }) =>
    reading?.id === detail.id ? reading.abort.abort() : readAloud(detail),
  );
  addEventListener("asked", ({ detail }) => (isConversation() ? readAloud(detail) : end({ finish: true })));
  for (const name of ["hashchange", "locked", "locked-out", "leaving"]) addEventListener(name, () => end());
  document.addEventListener("visibilitychange", () => listening && end({ finish: !isConversation() }));
  addEventListener("keydown", ({ key }) => key === "Escape" && !$("dialog[open]") && reading?.abort.abort());
  show();
}
