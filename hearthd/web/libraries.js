// The dialogs for libraries: picking them for a chat, seeing how far they are, and filling one's own.

import { choicesOf, pick } from "./choices.js";
import { ask, checkbox, confirm, field, listRow } from "./dialogs.js";
import { button, counted, el, iconButton, setText, sizeInWords } from "./dom.js";
import { upload } from "./files.js";

const POLL_MS = 1500;

function inWords({ listed, behind, problem, files, waiting, failed, passages, embedded }, embeds) {
  if (behind) return "It cannot be brought up to date, since the server’s disk is full or failing.";
  if (problem) return "Its folder is out of reach. What was read is still searched.";
  if (!listed) return "Looking for its files…";
  if (waiting) return `Reading: ${files - waiting} of ${counted(files, "file")}`;
  const learning =
    embeds && embedded < passages && `search by meaning is ${Math.floor((100 * embedded) / passages)}% ready`;
  return [counted(files - failed, "file"), failed && `${failed} not read`, learning]
    .filter(Boolean)
    .join(" · ");
}

// Draws again whenever something has changed, until `closed` settles. Gives a way to ask at once.
function follow(session, closed, draw) {
  let [timer, over, drawn] = [0, false, ""];
  const refresh = async () => {
    const reply = await session.api.call("GET", "/libraries").catch(() => null);
    if (reply && !over && drawn !== (drawn = JSON.stringify(reply))) draw(reply);
    clearTimeout(timer);
    if (!over) timer = session.after(POLL_MS, refresh);
  };
  closed.then(() => (over = true));
  refresh();
  return refresh;
}

export async function pickLibraries(session) {
  const picked = choicesOf(session).libraries;
  const { libraries, embeds } = await session.api.call("GET", "/libraries");
  const boxes = libraries.map((each) => {
    const label = el("span", { dir: "auto" }, each.name, " ", el("small", {}, inWords(each, embeds)));
    return checkbox(label, "library", picked.includes(each.id), each.id);
  });
  const ticked = () => boxes.map((box) => box.firstChild).filter((box) => box.checked);
  ask(session, "Answer from", [el("div", { className: "choices" }, ...boxes)], "Use these", () =>
    pick(session, { libraries: ticked().map((box) => box.value) }),
  );
}

function editLibrary(session, library, then) {
  const parts = [
    field("Its name", "name", library?.name, { required: true, placeholder: "Manuals" }),
    checkbox("Everyone in the household can search it, and open its files", "shared", library?.shared),
  ];
  ask(session, library ? `Change ${library.name}` : "New library", parts, "Save", async (fields) => {
    const body = { name: fields.name.value, shared: fields.shared.checked };
    const made = await (library
      ? session.api.call("PATCH", `/libraries/${library.id}`, body)
      : session.api.call("POST", "/libraries", body));
    then(made);
  });
}

function openLibrary(session, { id, name, own }) {
  const url = `/libraries/${id}`;
  const [state, sending] = [el("p", { role: "status" }), el("small", { role: "status" })];
  const [refused, list] = [el("p", { className: "problem" }), el("ul", { className: "list choices" })];
  const input = el("input", { id: "library-files", type: "file", multiple: true, hidden: true });
  input.onchange = async () => {
    const files = [...input.files];
    input.value = refused.textContent = "";
    for (const [at, file] of files.entries()) {
      sending.textContent = `Sending ${at + 1} of ${files.length}…`;
      await upload(session.api, url, file, file.name).catch(({ message, file: named }) =>
        refused.append(named ? `${message} ` : `${file.name}: ${message} `),
      );
      refresh();
    }
    sending.textContent = "";
  };
  const add =
    own &&
    el(
      "div",
      {},
      button("Add files", () => input.click(), "primary"),
    );
  const refresh = follow(
    session,
    ask(session, name, [state, add, input, sending, refused, list]),
    ({ libraries, embeds }) => {
      const now = libraries.find((each) => each.id === id);
      setText(state, now ? inWords(now, embeds) : "This library has been removed.");
      const problems = new Map((now?.problems ?? []).map(([file, problem]) => [file, `It ${problem}.`]));
      for (const [file, unread] of now?.unread ?? [])
        problems.set(file, problems.get(file) ?? `Not read: ${unread}.`);
      const row = (file) => {
        const remove = () => session.api.call("DELETE", `${url}/files/${file.id}`).then(refresh);
        const asking = () =>
          confirm(
            session,
            `Delete ${file.name}?`,
            "It leaves the server, and is no longer searched.",
            "Delete",
            remove,
          );
        const note = problems.get(file.name) ?? sizeInWords(file.size);
        return listRow(file.name, note, iconButton("delete", `Delete ${file.name}`, asking));
      };
      list.replaceChildren(
        ...(own && now ? now.uploads.map(row) : [...problems].map((each) => listRow(...each))),
      );
      list.hidden = !list.children.length;
    },
  );
}

export function openLibraries(session) {
  const list = el("ul", { className: "list" });
  const changed = () => refresh();
  const row = (library, embeds) => {
    const { id, name, own, shared, maker } = library;
    const whose = own
      ? shared
        ? "Yours, shared"
        : "Only yours"
      : maker
        ? `From ${maker}`
        : shared
          ? "Everyone’s"
          : "Only yours";
    const remove = () =>
      confirm(session, `Remove ${name}?`, "Its files are deleted from the server.", "Remove", () =>
        session.api.call("DELETE", `/libraries/${id}`).then(changed),
      );
    return listRow(
      name,
      `${whose} · ${inWords(library, embeds)}`,
      (own || library.problems.length + library.unread.length > 0) &&
        button("Files", () => openLibrary(session, library)),
      own && iconButton("edit", `Change ${name}`, () => editLibrary(session, library, changed)),
      own && iconButton("delete", `Remove ${name}`, remove),
    );
  };
  const add = () => editLibrary(session, null, (made) => changed().then(() => openLibrary(session, made)));
  const about = el("small", {}, "Pick libraries under the message box, and answers draw on their documents.");
  const refresh = follow(session, ask(session, "Libraries", [about, list]), ({ libraries, embeds }) =>
    list.replaceChildren(
      ...libraries.map((each) => row(each, embeds)),
      listRow("", "", button("New library", add)),
    ),
  );
}
