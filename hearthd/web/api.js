// Every request to the server, and the words for each way that one can fail.

import { account } from "./accounts.js";
import { inPlainWords } from "./words.js";

const REPLY_SECONDS = 20;
const SILENT_SECONDS = 15; // A live stream has a heartbeat every five.
const NEW_LINK = "Ask whoever runs this server for a new link.";
const NO_KEY = "Open your link to sign in. Whoever runs this server can give you one.";

export class Failure extends Error {
  // `code` is the server's, or "sign-in" where that dialog has the fix, or "network".
  constructor(message, code, retryAfter = 2) {
    super(message);
    Object.assign(this, { code, retryAfter });
  }
}

export const lostConnection = () => new Failure("The connection to the server was lost.", "network");

export const notHearthd = (server) =>
  new Failure(`${server} does not answer as hearthd does. Check the server’s address.`, "sign-in");

// `seconds` bounds the wait for the reply's headers. `as` is a server and a key that are not signed in yet.
export async function request(
  method,
  path,
  body,
  { signal, keepalive, seconds = REPLY_SECONDS, as = account } = {},
) {
  const { server, key, unlock } = as;
  if (!server) throw new Failure("Sign in with your hearthd server’s address and your key.", "sign-in");
  const isFile = body instanceof Blob;
  const headers = key && path !== "/health" ? { authorization: `Bearer ${key}` } : {};
  if (unlock && headers.authorization) headers["x-unlock"] = unlock;
  if (body) headers["content-type"] = isFile ? body.type || "application/octet-stream" : "application/json";
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), seconds * 1000);
  if (signal?.aborted) limit.abort();
  signal?.addEventListener("abort", () => limit.abort());
  let response;
  try {
    const options = { method, headers, body: isFile ? body : JSON.stringify(body), signal: limit.signal };
    response = await fetch(server + path, { ...options, keepalive, redirect: "error" });
  } catch {
    if (signal?.aborted) throw lostConnection();
    throw limit.signal.aborted ? notAnswering(server) : await diagnose(server);
  } finally {
    clearTimeout(timer);
  }
  if (!response.ok) throw await refusal(response, server, key);
  return response;
}

// The reply's JSON.
export async function call(method, path, body, options) {
  const response = await request(method, path, body, options);
  return response.json().catch((error) => {
    throw error instanceof SyntaxError ? notHearthd((options?.as ?? account).server) : lostConnection();
  });
}

// Repeats an attempt for as long as the network, or another of `codes`, is what fails it.
export async function persist(attempt, signal, codes = ["network"]) {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (!codes.includes(error.code) || signal?.aborted) throw error;
      await pause(error.retryAfter, signal);
    }
  }
}

const notAnswering = (server) => new Failure(`${server} is not answering. Is hearthd running?`, "network");

// A browser reports all of these alike. A request that needs no CORS tells them apart.
async function diagnose(server) {
  const probe = (mode) =>
    fetch(`${server}/health`, { mode, signal: AbortSignal.timeout(4000) }).then(Boolean, () => false);
  if (!navigator.onLine) return new Failure("This device is offline.", "network");
  if (await probe("cors")) return lostConnection();
  if (await probe("no-cors")) {
    // A proxy's own error page has no CORS headers either, and the browser hides which of the two it was.
    const fix = `start hearthd with --cors-origin ${location.origin}`;
    const text = `${server} answers, but not in a way that this page may read.`;
    return new Failure(`${text} If a proxy is in front, hearthd may be down. Otherwise, ${fix}`, "network");
  }
  if (location.protocol === "https:" && server.startsWith("http:")) {
    const fix = `Open ${server} itself, or give hearthd HTTPS with --tls-cert and --tls-key.`;
    return new Failure(
      `This page is on HTTPS, and browsers block its calls to plain HTTP. ${fix}`,
      "sign-in",
    );
  }
  return new Failure(`Cannot reach ${server}. Check that hearthd is running, and your network.`, "network");
}

function oldKey({ key_state: state, person_removed: removed }) {
  if (state === "expired") return `Your key has expired. ${NEW_LINK} Your chats are kept.`;
  const ended = `Your key no longer works. ${NEW_LINK}`;
  if (removed) return `${ended} The server holds no chats of yours now.`;
  return state === "revoked" ? `${ended} Your chats are kept.` : ended;
}

const refusedKey = (key, error) =>
  Object.assign(new Failure(key ? oldKey(error ?? {}) : NO_KEY, "sign-in"), { keyRefused: true });

async function refusal(response, server, key) {
  const body = (await response.json().catch(() => null)) ?? {};
  const { code = body.status, message = typeof body.error === "string" && body.error } = body.error ?? {};
  const wait = Number(response.headers.get("retry-after")) || 2;
  if (response.status === 401 || code === "too_many_wrong_keys") return refusedKey(key, body.error);
  if (code === "loading") {
    const stage = [body.stage, body.progress && `${Math.round(body.progress * 100)}%`]
      .filter(Boolean)
      .join(", ");
    return new Failure(`The model is still loading${stage && ` (${stage})`}.`, code, wait);
  }
  if (code === "server_busy") return new Failure("The server is busy.", code, wait);
  if (code === "shutting_down" || code === "stopping")
    return new Failure("The server is restarting.", "network");
  if (message)
    return Object.assign(new Failure(inPlainWords({ message, code, cause: body.error.cause }), code, wait), {
      param: body.error.param,
      reason: body.error.reason,
      file: body.error.file,
    });
  return response.status >= 500 ? notAnswering(server) : notHearthd(server);
}

// Yields the JSON of each event or line. Throws the error that a stream ends with.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  let silent = 0;
  // Counting ticks, not reading the clock, forgives a device that slept.
  const watchdog = setInterval(() => (silent += 5) > SILENT_SECONDS && reader.cancel(), 5000);
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      silent = 0;
      buffer += value;
      if (!value.includes("\n")) continue;
      const lines = buffer.split("\n");
      buffer = lines.pop();
      for (const line of lines.filter((each) => /^(data: )?\{/.test(each))) {
        const event = JSON.parse(line.slice(line.indexOf("{")));
        if (event.error?.code === "invalid_api_key") throw refusedKey(account.key, event.error);
        if (event.error)
          throw new Failure(
            inPlainWords(typeof event.error === "string" ? { message: event.error } : event.error),
            event.error.code,
          );
        yield event;
      }
    }
  } finally {
    clearInterval(watchdog);
    reader.cancel().catch(() => {});
  }
}

// Ends early if the signal aborts or the network comes back.
export function pause(seconds, signal) {
  const over = new AbortController();
  return new Promise((resolve) => {
    setTimeout(resolve, seconds * 1000);
    addEventListener("online", resolve, { signal: over.signal });
    signal?.addEventListener("abort", resolve, { signal: over.signal });
  }).then(() => over.abort());
}
