// The one stream from the server. It tells of the chat on show, and finds its way back when it is cut.

import { account, isLoopback, noteIdentity } from "./accounts.js";
import { Failure, call, events, lostConnection, notHearthd, pause, request } from "./api.js";
import { button } from "./dom.js";
import { notify } from "./notices.js";

// `me` is the server's /me, once it has answered.
export const connection = { ready: false, me: null, models: [] };

export const canStore = () => connection.me?.storage.limit !== 0;
export const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

// On a small machine that also runs the server, the model pays for each frame.
export const paintInterval = () =>
  isLoopback(account.server) && navigator.hardwareConcurrency <= 4 ? 400 : 80;

export async function refreshMe() {
  await connection.changingPin; // Until then this tab lacks the new PIN's token.
  const me = await call("GET", "/me");
  if (me?.locked) {
    noteIdentity(me);
    throw new Failure("Enter your PIN to go on.", "pin_needed");
  }
  if (!me?.preferences) throw notHearthd(account.server);
  noteIdentity((connection.me = me));
  announce("me");
}

let modelsTimer;

// While the server's first model loads, chats can be read already.
export async function refreshModels() {
  clearTimeout(modelsTimer);
  try {
    const { data } = await call("GET", "/v1/models");
    connection.models = data.filter(({ kind }) => kind === "chat");
    connection.listener = data.find(({ kind }) => kind === "transcription");
    connection.voice = data.find(({ kind }) => kind === "speech");
    notify("loading");
    announce("models");
  } catch (error) {
    if (error.code !== "loading") return;
    const progress = await call("GET", "/health").then(
      () => null,
      (failure) => failure.message,
    );
    notify("loading", progress);
    modelsTimer = setTimeout(refreshModels, 1000);
  }
}

let watched = null;
let running = new AbortController();

export function watch(chat, receive) {
  watched = { chat, receive };
  restart();
}

// A hidden tab lets go of its stream: browsers allow only six connections to a server.
function restart() {
  running.abort();
  running = new AbortController();
  if (watched && !document.hidden) follow(watched, running.signal);
}

async function follow({ chat, receive }, signal) {
  for (let failures = 0; !signal.aborted; failures++) {
    try {
      if (!connection.ready) await refreshMe();
      const response = await request("GET", `/chats/${chat}/events`, undefined, { signal });
      for await (const news of events(response)) {
        if (signal.aborted) return;
        failures = 0;
        if (!connection.ready) setReady();
        if (news.me) refreshMe().then(refreshModels, reconnect); // Their rules or PIN may have changed.
        if (news.list) announce("chats");
        receive(news);
      }
      throw lostConnection();
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof Failure)) reportError(error);
      // A stream also ends like this when its key is given to another person. Asking again tells which it was.
      const askAgain = (error.keyRefused || error.code === "pin_needed") && connection.ready;
      connection.ready = false;
      if (askAgain) continue;
      if (error.keyRefused || error.code === "pin_needed") announce("locked-out");
      if (error.code === "pin_needed") {
        announce("locked");
        return announce("connection");
      }
      const needsKey = error.code === "sign-in";
      // One failure is often only a blink, and the next try succeeds.
      if (needsKey)
        notify(
          "connection",
          error.message,
          button("Sign in", () => announce("sign-in")),
        );
      else if (failures) notify("connection", `${error.message} Trying again…`);
      // Retrying a wrong key would only get this address throttled.
      if (needsKey) return announce("connection");
      await pause(Math.min(0.3 + failures, 5), signal);
    }
  }
}

function setReady() {
  connection.ready = true;
  notify("connection");
  refreshModels();
  announce("chats");
  announce("connection");
}

// Much may have changed while there was no stream.
function reconnect() {
  connection.ready &&= document.hidden;
  restart();
}
document.addEventListener("visibilitychange", reconnect);
addEventListener("online", reconnect);
addEventListener("account", reconnect);
addEventListener("focus", () => connection.ready && refreshModels());
