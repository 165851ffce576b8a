// What else can be done with a chat: pin it, save it as Markdown, or send someone a copy.

/** @import { Session } from "./session.js" */
import { Chat } from "./chat.js";
import { ask, listRow } from "./dialogs.js";
import { button, download, el } from "./dom.js";
import { friendlyName } from "./words.js";

const FENCE = /^( {0,3})(`{3,}(?!.*`)|~{3,})(.*)$/;

/**
 * An answer that stops inside a code block would turn all the turns after it into code.
 * @param {string} text
 */
function withCodeClosed(text) {
  let open = null;
  for (const line of text.split(/\r?\n/)) {
    const [, indent, fence, info] = FENCE.exec(line) ?? [];
    if (!fence) continue;
    if (!open) open = { indent, fence };
    else if (fence.startsWith(open.fence) && !info.trim()) open = null;
  }
  return open ? `${text}\n${open.indent}${open.fence}` : text;
}

/**
 * @param {Session} session
 * @param {string} id
 */
async function saveAsMarkdown({ api, me }, id) {
  const chat = new Chat(id);
  chat.take(await api.call("GET", chat.url));
  const turns = chat.path().flatMap(({ role, model, files, content }) => {
    const who = role === "user" ? me.name : friendlyName(model ?? "Answer");
    return [`## ${who}`, ...files.map(({ name }) => `Attached: ${name}`), withCodeClosed(content)];
  });
  const text = [`# ${chat.title}`, ...turns].filter(Boolean).join("\n\n");
  download(new Blob([text, "\n"], { type: "text/markdown" }), `${chat.title}.md`);
}

/**
 * @param {Session} session
 * @param {{ id: string, title: string, pinned?: boolean }} chat
 */
export function openShare(session, { id, title, pinned }) {
  const result = el("small", { role: "status" });
  /**
   * @param {string} label
   * @param {() => Promise<unknown>} work
   * @param {string} done
   */
  const action = (label, work, done) =>
    button(label, async () => {
      result.textContent = await work().then(
        () => done,
        (error) => error.message,
      );
    });
  const pin = button(pinned ? "Unpin" : "Pin", () => {
    session.outbox.change(id, "pinned", !pinned);
    pin.closest("dialog").close();
  });
  const save = action("Save", () => saveAsMarkdown(session, id), "Saved.");
  const others = session.me.others.map(({ id: person, name }) => {
    const send = () => session.api.call("POST", `/chats/${id}/copies`, { person }, { seconds: 120 });
    return listRow(name, "", action("Send", send, `${name} has a copy now.`));
  });
  ask(session, title, [
    el(
      "ul",
      { className: "list" },
      listRow("Keep it at the top", "", pin),
      listRow("As a Markdown file", "", save),
    ),
    others.length && el("h3", {}, "Send a copy, with its files, to"),
    others.length && el("ul", { className: "list choices" }, ...others),
    result,
  ]);
}
