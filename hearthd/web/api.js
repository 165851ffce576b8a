// Every request to the server.

/** @import { Credentials } from "./types.js" */
import {
  asFailure,
  diagnose,
  Failure,
  fromError,
  fromResponse,
  lostConnection,
  notAnswering,
  notHearthd,
} from "./failures.js";

/**
 * @typedef {object} Options
 * @property {AbortSignal} [signal]
 * @property {number} [seconds] The longest wait for the reply's headers.
 * @property {boolean} [keepalive]
 */

const REPLY_SECONDS = 20;
const HEARTBEAT_SECONDS = 5;
const MISSED_HEARTBEATS = 3;

/**
 * Once its signal has aborted, a client's promises never settle. So whatever was waiting on behalf of a
 * person who has left goes no further, and no caller needs to check.
 */
export class Client {
  #credentials;
  #signal;
  #onShutOut;
  /** @type {Set<AbortController>} */
  #waiting = new Set();

  /**
   * @param {() => Credentials} credentials
   * @param {AbortSignal} signal
   * @param {() => void} onShutOut Called when the server refuses the key, or asks for a PIN.
   */
  constructor(credentials, signal, onShutOut = () => {}) {
    this.#credentials = credentials;
    this.#signal = signal;
    this.#onShutOut = onShutOut;
    signal.addEventListener("abort", () => {
      for (const request of this.#waiting) request.abort();
    });
  }

  /**
   * @template T
   * @param {Promise<T>} promise
   * @returns {Promise<T>}
   */
  guard(promise) {
    return promise.finally(() => this.#signal.aborted && new Promise(() => {}));
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {object} [body] A file, or what is sent as JSON.
   * @param {Options} [options]
   */
  async request(method, path, body, { signal, keepalive, seconds = REPLY_SECONDS } = {}) {
    if (this.#signal.aborted) await this.guard(Promise.resolve());
    const credentials = this.#credentials();
    const { server } = credentials;
    if (!server) throw new Failure("Sign in with your hearthd server’s address and your key.", "address");
    const limit = new AbortController();
    const timer = setTimeout(() => limit.abort(), seconds * 1000);
    if (signal?.aborted) limit.abort();
    signal?.addEventListener("abort", () => limit.abort());
    this.#waiting.add(limit);
    const sending = fetch(server + path, {
      method,
      headers: headersFor(path === "/health" ? { server, key: "" } : credentials, body),
      body: body instanceof Blob ? body : JSON.stringify(body),
      signal: limit.signal,
      keepalive,
      redirect: "error",
      // Nothing of a person's goes to the disk. And Firefox would hold one tab's stream until another's ends.
      cache: "no-store",
    });
    const response = await this.guard(sending.catch(() => null));
    clearTimeout(timer);
    this.#waiting.delete(limit);
    if (response?.ok) return response;
    if (response) throw this.#noted(await this.guard(fromResponse(response, credentials)));
    if (signal?.aborted) throw lostConnection();
    throw limit.signal.aborted ? notAnswering(server) : await this.guard(diagnose(server));
  }

  /**
   * The reply's JSON.
   * @param {string} method
   * @param {string} path
   * @param {object} [body]
   * @param {Options} [options]
   */
  async call(method, path, body, options) {
    const response = await this.request(method, path, body, options);
    return this.guard(response.json()).catch((error) => {
      throw error instanceof SyntaxError ? notHearthd(this.#credentials().server) : lostConnection();
    });
  }

  /** @param {string} path */
  async file(path) {
    const response = await this.request("GET", path);
    return this.guard(response.blob()).catch(() => Promise.reject(lostConnection()));
  }

  /**
   * Yields the JSON of each event or line. Throws the error that a stream ends with.
   * @param {Response} response
   */
  async *events(response) {
    const body = /** @type {ReadableStream} */ (response.body);
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    const cancel = () => reader.cancel().catch(() => {});
    let unfinished = "";
    let missed = 0;
    // Counting ticks, and not reading the clock, forgives a device that slept.
    const watchdog = setInterval(() => {
      missed += 1;
      if (missed > MISSED_HEARTBEATS) cancel();
    }, HEARTBEAT_SECONDS * 1000);
    const stop = () => {
      clearInterval(watchdog);
      cancel();
      this.#signal.removeEventListener("abort", stop);
    };
    this.#signal.addEventListener("abort", stop);
    try {
      for (;;) {
        const piece = await this.guard(reader.read().catch(() => null));
        if (!piece || piece.done) return;
        missed = 0;
        unfinished += piece.value;
        if (!piece.value.includes("\n")) continue;
        const lines = unfinished.split("\n");
        unfinished = lines.pop() ?? "";
        for (const line of lines.filter((each) => /^(data: )?\{/.test(each))) {
          const event = JSON.parse(line.slice(line.indexOf("{")));
          // Ollama's routes give the words alone, with the code beside them.
          const error =
            typeof event.error === "string" ? { message: event.error, code: event.code } : event.error;
          if (error) throw this.#noted(fromError(error, this.#credentials()));
          yield event;
        }
      }
    } finally {
      stop();
    }
  }

  /**
   * Repeats an attempt for as long as the network, or another of `codes`, is what fails it.
   * @template T
   * @param {() => Promise<T>} attempt
   * @param {AbortSignal} [signal]
   */
  async persist(attempt, signal, codes = ["network"]) {
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        const failure = asFailure(error);
        if (!codes.includes(failure.code) || signal?.aborted) throw failure;
        await this.pause(failure.retryAfter, signal);
      }
    }
  }

  /**
   * Ends early if the signal aborts or the network comes back.
   * @param {number} seconds
   * @param {AbortSignal} [signal]
   */
  pause(seconds, signal) {
    const over = new AbortController();
    const waiting = new Promise((resolve) => {
      setTimeout(resolve, seconds * 1000);
      addEventListener("online", resolve, { signal: over.signal });
      signal?.addEventListener("abort", resolve, { signal: over.signal });
    });
    return this.guard(waiting.then(() => over.abort()));
  }

  /** @param {Failure} failure */
  #noted(failure) {
    if (isShutOut(failure)) this.#onShutOut();
    return failure;
  }
}

export const isShutOut = (/** @type {Failure} */ failure) => ["key", "pin_needed"].includes(failure.code);

/**
 * @param {Credentials} credentials
 * @param {object} [body]
 */
function headersFor({ key, unlock }, body) {
  const headers = new Headers();
  if (key) headers.set("authorization", `Bearer ${key}`);
  if (key && unlock) headers.set("x-unlock", unlock);
  if (body instanceof Blob) headers.set("content-type", body.type || "application/octet-stream");
  else if (body) headers.set("content-type", "application/json");
  return headers;
}

/**
 * Gives a function that runs `work`. Calls that come while it runs are served by one more run afterwards.
 * @param {() => Promise<unknown>} work
 */
export function oneAtATime(work) {
  /** @type {Promise<unknown>} */
  let latest = Promise.resolve();
  let isWaiting = false;
  const run = () => {
    isWaiting = false;
    return work();
  };
  return () => {
    if (!isWaiting) latest = latest.then(run, run);
    isWaiting = true;
    return latest;
  };
}
