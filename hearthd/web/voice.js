// Dictation, reading aloud and spoken conversation. It is loaded only if the server has a model for one.

/** @import { Session } from "./session.js" */
/** @import { Entry } from "./types.js" */
import { extendQuestion, isBusy, sendDraft, stop } from "./asking.js";
import { field } from "./dialogs.js";
import { button, el, iconButton } from "./dom.js";
import { PASSING } from "./failures.js";
import { offerHttps } from "./https.js";
import { Microphone } from "./microphone.js";
import { play } from "./speaker.js";

/** @typedef {{ isConversation: boolean, microphone: Microphone, isOpen: boolean, isMuted: boolean }} Listening */
/** @typedef {{ id: string, stopper: AbortController, hasBegun: boolean }} Reading */

const ECHO_SECONDS = 0.4; // A wireless speaker is this late, and the room still rings.
/** @type {Record<string, string>} */
const MICROPHONE_PROBLEMS = {
  NotAllowedError:
    "This page may not use the microphone. Allow that in the browser’s settings for this site.",
  NotFoundError: "This device has no microphone.",
  NotReadableError: "Another app is using the microphone.",
};

export class Voice {
  #session;
  #chat;
  #dictate = iconButton("microphone", "Dictate", () => this.#toggle(false));
  #talk = iconButton("talk", "Talk", () => this.#toggle(true));
  /** @type {AudioContext | null} */
  #context = null;
  /** @type {Listening | null} */
  #listening = null;
  /** @type {Reading | null} */
  #reading = null;
  #unwritten = 0; // Utterances that are with the server. They may outlast the listening.
  #inOrder = Promise.resolve();
  #isSpeaking = false; // An utterance has begun, and has not ended.
  #hasNewWords = false; // Talk has put words in the draft, and has not sent them.
  /** @type {Entry | null} The spoken question whose answer has made no sound yet. More words join it. */
  #openQuestion = null;
  #heldAnswer = ""; // The id of an answer that is not read while the person may be adding to the question.
  #replacedAnswer = ""; // The id of the answer that such an addition has stopped.
  isHearing = false; // The person has begun to speak, and the words are not in the draft yet.

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.#chat = session.chat;
    session.find("#send").before(this.#dictate, this.#talk);
    session.watch(() => this.#draw());
    session.signal.addEventListener("abort", () => {
      this.#end();
      this.#context?.close();
    });
    session.listen(document, "visibilitychange", () => this.#listening && this.#end(!this.isTalking));
    session.listen(
      window,
      "keydown",
      ({ key }) => key === "Escape" && !session.hasDialog && this.#reading?.stopper.abort(),
    );
  }

  get isTalking() {
    return this.#listening?.isConversation ?? false;
  }

  get canSpeak() {
    return this.#session.modelsOf("speech").length > 0;
  }

  get #hasMoreToSay() {
    return this.#isSpeaking || this.#unwritten > 0;
  }

  get #query() {
    return `?language=${this.#session.me.preferences.language}`;
  }

  /** Send waits for what is still being said or written down, or it would take half the message. */
  async sendWhenHeard() {
    const { chat } = this.#session;
    if (this.#listening && !this.isTalking) this.#end(true);
    if (this.#unwritten) await this.#inOrder;
    if (chat === this.#session.chat) sendDraft(this.#session);
  }

  /** @param {string} id */
  answerBegan(id) {
    if (!this.isTalking || id === this.#replacedAnswer) return;
    if (id === this.#openQuestion?.body.id && this.#hasMoreToSay) this.#heldAnswer = id;
    else this.#readAloud(id);
  }

  /** @param {string} id */
  toggleReading(id) {
    if (this.#reading?.id === id) this.#reading.stopper.abort();
    else this.#readAloud(id);
  }

  /** For Settings. */
  languageField() {
    const [listener] = this.#session.modelsOf("transcription");
    if (!listener) return null;
    const names = new Intl.DisplayNames("en", { type: "language" });
    const options = listener.languages.map((code) => el("option", { value: code }, names.of(code)));
    options.sort((a, b) => a.textContent.localeCompare(b.textContent));
    const label = field(
      "The language that you speak",
      "language",
      this.#session.me.preferences.language,
      {},
      "select",
    );
    const select = label.lastChild;
    select.append(el("option", { value: "" }, "Any: it is guessed"), ...options);
    select.value = select.defaultValue;
    return label;
  }

  #draw() {
    const session = this.#session;
    if (session.chat !== this.#chat) {
      this.#chat = session.chat;
      return this.#end();
    }
    const listening = this.#listening;
    const reading = this.#reading;
    const canHear = session.modelsOf("transcription").length > 0;
    this.#dictate.hidden = !canHear;
    this.#talk.hidden = !canHear || !this.canSpeak;
    this.#dictate.ariaPressed = Boolean(listening) && !this.isTalking;
    this.#talk.ariaPressed = this.isTalking;
    const buttons = [];
    if (reading) buttons.push(button(this.isTalking ? "Interrupt" : "Stop reading", () => this.#interrupt()));
    if (listening) buttons.push(button(this.isTalking ? "End" : "Done", () => this.#end(!this.isTalking)));
    session.notify("voice", this.#state(), ...buttons);
    if (!listening && !reading && this.#context?.state === "running") this.#context.suspend();
  }

  #state() {
    if (this.#reading) return this.#reading.hasBegun ? "Speaking…" : "Thinking…";
    if (this.#unwritten) return "Writing it down…";
    if (!this.#listening) return "";
    return this.#listening.isOpen ? "Listening…" : "One moment…";
  }

  /** Browsers allow sound only from a tap, so the first call must be in one. */
  #wake() {
    const { audioSession } = /** @type {any} */ (navigator);
    if (audioSession) audioSession.type = this.#listening ? "play-and-record" : "playback";
    this.#context ??= new AudioContext();
    this.#context.resume();
    this.#session.notify("error");
    this.#draw();
    return this.#context;
  }

  /** @param {boolean} isConversation */
  async #toggle(isConversation) {
    const session = this.#session;
    const { api } = session;
    const wasOn = this.#listening?.isConversation === isConversation;
    this.#end(!this.isTalking);
    if (wasOn) return;
    if (!isSecureContext) return offerHttps(session);
    const microphone = new Microphone({
      began: () => this.#began(),
      transcribe: (/** @type {Blob} */ wav, /** @type {AbortSignal} */ signal) => {
        const attempt = () =>
          api.call("POST", `/voice/transcript${this.#query}`, wav, { signal, seconds: 300 });
        return api.persist(attempt, signal, PASSING);
      },
      heard: (/** @type {Promise<{ text: string }>} */ transcript) => this.#heard(listening, transcript),
      lost: () => this.#fail(listening, new Error("The microphone was unplugged or switched off.")),
    });
    const listening = { isConversation, microphone, isOpen: false, isMuted: false };
    this.#listening = listening;
    const context = this.#wake();
    const load = `/voice/load${this.#query}${isConversation ? "&speaking=1" : ""}`;
    api.call("POST", load, undefined, { seconds: 300 }).catch((error) => {
      if (!PASSING.includes(error.code)) this.#fail(listening, error);
    });
    try {
      await microphone.open(context);
      listening.isOpen = true;
      this.#draw();
    } catch (error) {
      this.#fail(listening, /** @type {Error} */ (error));
    }
  }

  #began() {
    this.isHearing = true;
    this.#isSpeaking = true;
    this.#session.readAhead.soon(true);
    const reading = this.#reading;
    if (!reading) return;
    this.#heldAnswer = reading.id;
    this.#reading = null;
    reading.stopper.abort();
    this.#draw();
  }

  /**
   * @param {Listening} listening
   * @param {Promise<{ text: string }>} transcript
   */
  #heard(listening, transcript) {
    const session = this.#session;
    const { id: chat } = this.#chat; // Another chat may be open when the text comes.
    this.#isSpeaking = false;
    this.#unwritten += 1;
    this.#draw();
    this.#inOrder = this.#inOrder.then(async () => {
      const { text = "" } = (await transcript.catch((error) => this.#fail(listening, error))) ?? {};
      this.#unwritten -= 1;
      this.isHearing = this.#hasMoreToSay;
      const { content } = session.drafts.get(chat);
      if (text) session.drafts.change(chat, { content: content + (/\S$/.test(content) ? " " : "") + text });
      if (this.#listening === listening && this.isTalking) {
        if (text) this.#hasNewWords = true;
        if (!this.#hasMoreToSay) this.#endTurn();
      }
      session.changed();
    });
  }

  #endTurn() {
    const session = this.#session;
    const heldAnswer = this.#heldAnswer;
    this.#heldAnswer = "";
    if (!this.#hasNewWords) {
      if (heldAnswer) this.#readAloud(heldAnswer); // It was only a noise.
      return;
    }
    this.#hasNewWords = false;
    if (this.#openQuestion) {
      this.#replacedAnswer = this.#openQuestion.body.id;
      extendQuestion(session, this.#openQuestion);
    } else if (isBusy(session)) {
      return;
    } else {
      sendDraft(session);
    }
    this.#openQuestion = session.outbox.of(session.chat.id).findLast(({ kind }) => kind === "ask") ?? null;
  }

  /** @param {boolean} isMuted */
  #mute(isMuted) {
    const listening = this.#listening;
    if (!listening || listening.isMuted === isMuted) return; // Setting it discards what is being said.
    listening.isMuted = isMuted;
    listening.microphone.muted = isMuted;
    this.#isSpeaking = false;
  }

  /**
   * The microphone is deaf meanwhile, so that the page does not hear itself. After a spoken question it
   * listens until the first sound, since the person may only have paused.
   * @param {string} id
   */
  async #readAloud(id) {
    const { api, chat } = this.#session;
    this.#reading?.stopper.abort();
    const reading = { id, stopper: new AbortController(), hasBegun: false };
    const { signal } = reading.stopper;
    this.#reading = reading;
    if (id !== this.#openQuestion?.body.id) this.#mute(true);
    const began = () => {
      reading.hasBegun = true;
      this.#openQuestion = null;
      this.#mute(true);
      this.#draw();
    };
    await play(api, this.#wake(), `${chat.url}/speech/${id}${this.#query}`, signal, began).catch((error) => {
      if (!signal.aborted) this.#session.tell("error", `Reading aloud has stopped. ${error.message}`);
    });
    if (this.#listening) await api.pause(ECHO_SECONDS);
    if (this.#reading !== reading) return;
    this.#reading = null;
    this.#openQuestion = null;
    this.#mute(false);
    this.#draw();
  }

  #interrupt() {
    this.#openQuestion = null;
    this.#reading?.stopper.abort();
    if (this.isTalking && isBusy(this.#session)) stop(this.#session);
  }

  /**
   * @param {Listening} listening
   * @param {Error} error
   */
  #fail(listening, error) {
    if (this.#listening === listening) this.#end();
    this.#session.tell("error", MICROPHONE_PROBLEMS[error.name] ?? error.message);
  }

  /** @param {boolean} finish What is being said still counts. */
  #end(finish = false) {
    const listening = this.#listening;
    this.#listening = null;
    this.isHearing = false;
    this.#isSpeaking = false;
    this.#hasNewWords = false;
    this.#openQuestion = null;
    this.#heldAnswer = "";
    this.#reading?.stopper.abort();
    this.#reading = null;
    listening?.microphone.close({ finish });
    this.#draw();
  }
}
