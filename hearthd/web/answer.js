// One answer being written. It goes on while another chat is on show.

import { Failure, events, lostConnection, request } from "./api.js";
import { paintInterval } from "./connection.js";
import { renderWhole } from "./markdown.js";
import { currentModel } from "./picker.js";
import { settings } from "./settings.js";
import { saveMessage } from "./store.js";

const SAVE_MS = 4000;

export class Answer {
  #abort = new AbortController();
  #model = currentModel();
  #pieces = 0;
  #firstAt = 0;
  #promptTokens = 0;
  #countedAt = 0;
  status = "Waiting for the server…";
  progress = null; // Through the prompt, from 0 to 1.

  // `start` is an unfinished answer to carry on.
  constructor(chat, parent, start) {
    const { content = "", reasoning = "" } = start ?? {};
    this.chat = chat;
    const model = this.#model?.id ?? "";
    this.message = chat.add(parent, { role: "assistant", content, reasoning, model, state: "writing" });
  }

  stop() {
    this.#abort.abort();
  }

  // Tokens only change the message. `paint` is called on a timer, however fast they come.
  async run(paint) {
    const { message } = this;
    const painter = setInterval(() => document.hidden || paint(), paintInterval());
    let savedPieces = 0;
    const saver = setInterval(() => {
      if (this.#pieces > savedPieces) saveMessage(message);
      savedPieces = this.#pieces;
    }, SAVE_MS);
    try {
      const response = await this.#open();
      message.dropped = Number(response.headers.get("x-dropped-messages"));
      for await (const event of events(response)) {
        const waiting = !this.#pieces;
        this.#take(event);
        if (waiting) paint(); // The first word should not wait for the timer.
      }
    } catch (error) {
      const failure = error instanceof Failure ? error : lostConnection();
      if (this.#abort.signal.aborted) message.state = "stopped";
      else Object.assign(message, { state: "failed", error: failure.message, code: failure.code });
      this.stop();
    }
    clearInterval(painter);
    clearInterval(saver);
    saveMessage(message);
    if (message.content) renderWhole(message); // Even if another chat is on show.
  }

  async #open() {
    const { signal } = this.#abort;
    const turns = this.chat.path(this.message.id).filter((message) => message.content);
    const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
    const body = {
      model: this.#model?.id,
      messages: [...system, ...turns].map(({ role, content }) => ({ role, content })),
      stream: true,
      stream_options: { include_usage: true },
      truncation: "auto",
      temperature: settings.temperature,
      max_tokens: settings.length,
    };
    for (;;) {
      try {
        return await request("/v1/chat/completions", body, signal);
      } catch (error) {
        if (error.code !== "loading" && error.code !== "server_busy") throw error;
        this.status = error.message;
        await new Promise((resolve) => {
          signal.onabort = resolve;
          setTimeout(resolve, error.retryAfter * 1000);
        });
      }
    }
  }

  #take(event) {
    const { message } = this;
    if (event.error) throw new Failure(String(event.error.message), event.error.code);
    if ("queue_position" in event) this.#wait(event);
    const { delta, finish_reason: finish } = event.choices?.[0] ?? {};
    if (delta?.content || delta?.reasoning_content) {
      message.content += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      this.#count();
    }
    if (finish) message.state = finish === "length" ? "length" : "done";
    if (event.timings) message.rate = event.timings.predicted_per_second;
    if (event.dropped) message.dropped = event.dropped.messages;
    if (event.usage) {
      Object.assign(message, { tokens: event.usage.completion_tokens, used: event.usage.total_tokens });
    }
    if (message.used) message.context = (this.#model ?? currentModel())?.context_length ?? 0;
  }

  #wait({ queue_position: place, prompt_done: done, prompt_total: total, loading }) {
    this.#promptTokens = total;
    if (this.#pieces) return; // Only a heartbeat.
    this.progress = place || loading ? null : done / (total || 1);
    if (loading) this.status = `Loading ${this.message.model || "the model"}…`;
    else if (place) this.status = `Waiting in the queue: number ${place}`;
    else this.status = `Reading the prompt: ${done} of ${total} tokens`;
  }

  // A piece is nearly always one token. The server's own figures replace these at the end.
  #count() {
    const now = performance.now();
    if (!this.#pieces++) {
      this.#firstAt = this.#countedAt = now;
      this.status = "";
      this.progress = null;
    }
    if (now - this.#countedAt < 2000) return;
    this.#countedAt = now;
    this.status = `${Math.round(((this.#pieces - 1) * 1000) / (now - this.#firstAt))} tokens/s`;
    this.message.used = this.#promptTokens + this.#pieces;
  }
}
