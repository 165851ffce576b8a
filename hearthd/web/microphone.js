// Cuts what the microphone hears into utterances. Each is transcribed during the silence that ends it.

const RATE = 16000;
// Lengths are in frames of 20 ms.
const BEFORE = 20; // Kept from before the first loud frame, since words begin softly.
const ONSET = 3;
const PAUSE = 10; // It may be the end, so transcribing starts.
const END = 35;
const LONGEST = 5000;
const QUIETEST_SPEECH = 150;

function wav(frames) {
  const size = frames.reduce((sum, { byteLength }) => sum + byteLength, 0);
  const numbers = (...values) => Uint32Array.from(values);
  const format = [numbers(16), Uint16Array.of(1, 1), numbers(RATE, 2 * RATE), Uint16Array.of(2, 16)];
  const parts = ["RIFF", numbers(36 + size), "WAVEfmt ", ...format, "data", numbers(size), ...frames];
  return new Blob(parts, { type: "audio/wav" });
}

export class Microphone {
  #frames = [];
  #floor = QUIETEST_SPEECH / 3; // The room's own noise.
  #loud = 0;
  #quiet = 0;
  #speaking = false;
  #early = null;
  #muted = false;
  #release = () => {};
  #closed = false;

  // `transcribe(wav, signal)` gives the promise of a text, which `heard` gets when the utterance has ended.
  constructor({ began, transcribe, heard, lost }) {
    Object.assign(this, { began, transcribe, heard, lost });
  }

  async open(context) {
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
    stream.getTracks()[0].onended = this.lost;
    const source = context.createMediaStreamSource(stream);
    this.#release = () => {
      source.disconnect();
      for (const track of stream.getTracks()) track.stop();
    };
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    if (this.#closed) return this.#release();
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const capture = new AudioWorkletNode(context, "capture", options);
    capture.port.onmessage = ({ data }) => this.#muted || this.#closed || this.#take(data);
    source.connect(capture);
  }

  set muted(value) {
    this.#muted = value;
    this.#reset();
  }

  // With `finish`, what was being said still counts.
  close({ finish }) {
    if (finish && this.#speaking) this.#end();
    this.#closed = true;
    this.#reset();
    this.#release();
  }

  #take(frame) {
    const level = Math.hypot(...frame) / Math.sqrt(frame.length);
    this.#floor = Math.max(QUIETEST_SPEECH / 3, Math.min(level, this.#floor * 1.01));
    this.#loud = level > 3 * this.#floor ? this.#loud + 1 : 0;
    this.#quiet++;
    this.#frames.push(frame);
    if (this.#loud >= (this.#speaking && !this.#early ? 1 : ONSET)) {
      if (!this.#speaking) this.began();
      this.#speaking = true;
      this.#quiet = 0;
      this.#early?.abort.abort();
      this.#early = null;
    }
    if (!this.#speaking) this.#frames.splice(0, this.#frames.length - BEFORE);
    else if (this.#quiet >= END || this.#frames.length >= LONGEST) this.#end();
    else if (this.#quiet === PAUSE) this.#early = this.#send();
  }

  #send() {
    const abort = new AbortController();
    const text = this.transcribe(wav(this.#frames), abort.signal);
    text.catch(() => {}); // It may be abandoned.
    return { abort, text };
  }

  #end() {
    const { text } = this.#early ?? this.#send();
    this.#early = null;
    this.#reset();
    this.heard(text);
  }

  #reset() {
    this.#early?.abort.abort();
    [this.#frames, this.#speaking, this.#early] = [[], false, null];
  }
}
