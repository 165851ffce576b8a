// An audio worklet. It passes the microphone on as 20 ms frames at 16 kHz, which Firefox cannot ask for.

const RATE = 16000;
const FRAME = 320;

class Capture extends AudioWorkletProcessor {
  #frame = [];
  #sum = 0;
  #weight = 0;

  // Each new sample is the mean of the stretch that it covers.
  process([[samples = []]]) {
    const span = sampleRate / RATE;
    for (const sample of samples) {
      for (let left = 1; left > 1e-6;) {
        const part = Math.min(left, span - this.#weight);
        this.#sum += part * sample;
        this.#weight += part;
        left -= part;
        if (this.#weight < span - 1e-6) continue;
        this.#frame.push(32767 * Math.max(-1, Math.min(1, this.#sum / span)));
        this.#sum = this.#weight = 0;
        if (this.#frame.length === FRAME) this.port.postMessage(Int16Array.from(this.#frame.splice(0)));
      }
    }
    return true;
  }
}

registerProcessor("capture", Capture);
