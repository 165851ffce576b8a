// While a message is being typed, the server reads what comes before it, so that the answer starts at once.

import { call } from "./api.js";
import { notify } from "./notices.js";

const QUIET_MS = 400;
const LONG_TEXT = 500; // Less is read in a moment anyway.

let timer;
let sent = { facts: "", content: "" };
let running = new AbortController();

// `draft` has the parent's id, the model, the files' ids and the text so far.
export function readAhead(chat, draft) {
  clearTimeout(timer);
  timer = setTimeout(() => send(chat, draft), QUIET_MS);
}

// With `handOver`, the server ends it, once the answer has taken what it has read.
export function stopReading({ handOver = false } = {}) {
  clearTimeout(timer);
  if (!handOver) running.abort();
  sent = { facts: "", content: "" };
  notify("draft");
}

async function send(chat, { content, names, ...rest }) {
  if (!content && !rest.files.length) return stopReading();
  // The last word may still change.
  content = content.length < LONG_TEXT ? "" : content.slice(0, -40) + content.slice(-40).replace(/\S+$/, "");
  const facts = JSON.stringify([chat.id, rest]);
  const littleNew = content.startsWith(sent.content) && content.length - sent.content.length < LONG_TEXT / 2;
  if (facts === sent.facts && littleNew) return;
  stopReading();
  sent = { facts, content };
  const { signal } = (running = new AbortController());
  try {
    await call("POST", `${chat.url}/read-ahead`, { ...rest, content }, { signal, seconds: 3600 });
  } catch (error) {
    // Sending would fail in the same way, so say it now.
    if (signal.aborted || sent.facts !== facts) return;
    if (error.code === "context_length_exceeded")
      notify(
        "draft",
        `This is too long for the model${names.length ? `, with ${names.join(", ")}` : ""}. Shorten it.`,
      );
    else if (["invalid_attachment", "unsupported_content"].includes(error.code))
      notify("draft", error.message);
  }
}
