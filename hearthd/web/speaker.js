// Plays an answer as the server speaks it.

import { lostConnection } from "./failures.js";

const RATE = 24000;

// Ends when the last of it has been heard, or at once when `signal` aborts.
export async function play(api, context, path, signal, began) {
  const output = new GainNode(context);
  output.connect(context.destination);
  signal.addEventListener("abort", () => output.disconnect());
  let until = 0;
  try {
    for await (const { type, audio } of api.events(await api.request("GET", path, undefined, { signal }))) {
      if (signal.aborted) return;
      if (type === "speech.audio.done") return await api.pause(until - context.currentTime, signal);
      const samples = new Int16Array(Uint8Array.from(atob(audio), (byte) => byte.charCodeAt()).buffer);
      const buffer = context.createBuffer(1, samples.length, RATE);
      buffer.copyToChannel(
        Float32Array.from(samples, (sample) => sample / 32768),
        0,
      );
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(output);
      if (!until) began();
      until = Math.max(until, context.currentTime + 0.02);
      source.start(until);
      until += buffer.duration;
    }
    if (!signal.aborted) throw lostConnection();
  } finally {
    output.disconnect();
  }
}
