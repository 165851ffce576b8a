// Every request to the server, and the words for each way that one can fail.

import { currentServer, keyFor } from "./settings.js";

const SILENT_SECONDS = 45; // A live stream has a heartbeat every five.

export class Failure extends Error {
  // `code` is the server's, or "settings" where the fix is in that dialog, or "network".
  constructor(message, code, retryAfter = 2) {
    super(message);
    Object.assign(this, { code, retryAfter });
  }
}

export const lostConnection = () =>
  new Failure("The connection to the server was lost. Check your network, then try again.", "network");

export async function request(path, body, signal = timeout(20)) {
  const server = currentServer();
  if (!server) throw new Failure("Enter your hearthd server’s URL and your key in Settings.", "settings");
  const key = path === "/health" ? "" : keyFor(server);
  const headers = {};
  if (key) headers.authorization = `Bearer ${key}`;
  if (body) headers["content-type"] = "application/json";
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  let response;
  try {
    response = await fetch(server + path, { ...options, redirect: "error" });
  } catch {
    throw signal.aborted ? lostConnection() : await diagnose(server);
  }
  if (!response.ok) throw await refusal(response, server, key);
  return response;
}

function timeout(seconds) {
  const controller = new AbortController();
  setTimeout(() => controller.abort(), seconds * 1000);
  return controller.signal;
}

// A browser reports all of these alike. A request that needs no CORS tells them apart.
async function diagnose(server) {
  const probe = (mode) => fetch(`${server}/health`, { mode, signal: timeout(4) }).then(Boolean, () => false);
  if (await probe("cors")) return lostConnection();
  if (await probe("no-cors")) {
    const fix = `Start hearthd with --cors-origin ${location.origin}`;
    return new Failure(`${server} does not allow this page to call it. ${fix}`, "network");
  }
  if (location.protocol === "https:" && server.startsWith("http:")) {
    const fix = `Open ${server} itself, or give hearthd HTTPS with --tls-cert and --tls-key.`;
    return new Failure(
      `This page is on HTTPS, and browsers block its calls to plain HTTP. ${fix}`,
      "settings",
    );
  }
  return new Failure(
    `Cannot reach ${server}. Check that hearthd is running and that the URL is right.`,
    "network",
  );
}

async function refusal(response, server, key) {
  const body = (await response.json().catch(() => null)) ?? {};
  const { code = body.status, message, prompt_tokens: tokens, context_length: limit } = body.error ?? {};
  const wait = Number(response.headers.get("retry-after")) || 2;
  if (response.status === 401 || code === "too_many_wrong_keys") {
    const cause = key ? "The key is wrong, expired or revoked." : "This server needs a key.";
    const fix = "Open your chat link, or enter a key in Settings. “python app.py key add NAME” makes one.";
    return new Failure(`${cause} ${fix}`, "settings");
  }
  if (code === "loading") {
    const stage = [body.stage, body.progress && `${Math.round(body.progress * 100)}%`]
      .filter(Boolean)
      .join(", ");
    const text = `The model is still loading${stage && ` (${stage})`}. Keep this page open and it will carry on.`;
    return new Failure(text, code, wait);
  }
  if (code === "server_busy") {
    const text = "The server is busy, so this will be tried again shortly. A larger --queue lets more wait.";
    return new Failure(text, code, wait);
  }
  if (code === "context_length_exceeded" && limit) {
    const fix = "Shorten it, or start hearthd with a larger --ctx.";
    return new Failure(
      `That is too long: ${tokens} tokens or more, where the model holds ${limit}. ${fix}`,
      code,
    );
  }
  if (message) return new Failure(String(message), code, wait);
  if (response.status >= 500)
    return new Failure(`${server} is not answering. Check that hearthd is running.`, "network");
  return notHearthd(server);
}

export const notHearthd = (server) =>
  new Failure(`${server} does not answer as hearthd does. Check the server URL in Settings.`, "settings");

// Yields the JSON of each event and comment. Throws unless the stream ends properly.
export async function* events(response) {
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let buffer = "";
  let silent = 0;
  // Counting ticks, not reading the clock, forgives a device that slept.
  const watchdog = setInterval(() => (silent += 5) >= SILENT_SECONDS && reader.cancel(), 5000);
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw lostConnection();
      silent = 0;
      const lines = (buffer + decoder.decode(value, { stream: true })).split("\n");
      buffer = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data: [DONE]")) return;
        if (/^(data)?: ?\{/.test(line)) yield JSON.parse(line.slice(line.indexOf("{")));
      }
    }
  } finally {
    clearInterval(watchdog);
  }
}
