// What else can be done with a chat: pin it, save it as Markdown, or send someone a copy.

import { call } from "./api.js";
import { Chat } from "./chat.js";
import { connection } from "./connection.js";
import { ask, listRow } from "./dialogs.js";
import { button, download, el } from "./dom.js";
import { friendlyName } from "./words.js";

async function saveAsMarkdown(id) {
  const chat = new Chat(id);
  chat.take(await call("GET", chat.url));
  const turns = chat.path().map(({ role, model, files, content }) => {
    const who = role === "user" ? connection.me.name : friendlyName(model ?? "Answer");
    return [`## ${who}`, ...files.map(({ name }) => `Attached: ${name}`), content]
      .filter(Boolean)
      .join("\n\n");
  });
  const text = `${[`# ${chat.title}`, ...turns].join("\n\n")}\n`;
  download(new Blob([text], { type: "text/markdown" }), `${chat.title}.md`);
}

export function openShare({ id, title, pinned }) {
  const result = el("small", { role: "status" });
  const action = (label, work, done) =>
    button(label, async () => {
      result.textContent = await work().then(
        () => done,
        (error) => error.message,
      );
    });
  const pin = button(pinned ? "Unpin" : "Pin", () =>
    call("PATCH", `/chats/${id}`, { pinned: !pinned }).then(
      () => pin.closest("dialog").close(),
      (error) => (result.textContent = error.message),
    ),
  );
  const others = connection.me.others.map(({ id: person, name }) => {
    const send = () => call("POST", `/chats/${id}/copies`, { person }, { seconds: 120 });
    return listRow(name, "", action("Send", send, `${name} has a copy now.`));
  });
  const own = [
    listRow("Keep it at the top", "", pin),
    listRow(
      "As a Markdown file",
      "",
      action("Save", () => saveAsMarkdown(id), "Saved."),
    ),
  ];
  ask(title, [
    el("ul", { className: "list" }, ...own),
    others.length && el("h3", {}, "Send a copy, with its files, to"),
    others.length && el("ul", { className: "list choices" }, ...others),
    result,
  ]);
}
