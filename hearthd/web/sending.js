// Asks for an answer, and keeps asking while the server is out of reach. The server takes it only once.

import { call, pause } from "./api.js";
import { button } from "./dom.js";
import { notify } from "./notices.js";
import { announce } from "./connection.js";

const PASSING = ["network", "loading", "server_busy"];

async function arrived(chat, { id, resume }, signal) {
  const stored = await call("GET", chat.url, undefined, { signal }).catch((error) => {
    if (error.code === "network") throw error;
  });
  return resume ? stored?.writing === id : stored?.messages.some((message) => message.id === id);
}

// Gives true once the server has stored it.
export async function deliver(chat, body, latest, signal) {
  notify("send");
  for (let again = false; !signal.aborted; again = true) {
    try {
      // A correction is sent only if the text before it has not been stored.
      if (!(again && body.question && (await arrived(chat, body, signal)))) {
        const question = latest();
        if (!question) break;
        await call("POST", `${chat.url}/answers`, { ...body, ...question }, { signal });
      }
      notify("send");
      return true;
    } catch (error) {
      if (signal.aborted) break;
      if (!PASSING.includes(error.code)) {
        // Only the reply was lost, and the answer itself now counts against the person's limits.
        if (again && (await arrived(chat, body, signal).catch(() => false))) {
          notify("send");
          return true;
        }
        const fix = error.code === "sign-in" ? button("Sign in", () => announce("sign-in")) : null;
        notify("send", `Not sent. ${error.message}`, fix ?? button("Dismiss", () => notify("send")));
        return false;
      }
      notify("send", `Not sent yet. ${error.message} It will be sent as soon as it can be.`);
      await pause(error.retryAfter, signal);
    }
  }
  notify("send");
  return false;
}
