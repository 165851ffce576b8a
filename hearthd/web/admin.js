// The owner's view. It is loaded only when an admin opens it, and shows no message text.

import { models } from "./admin-models.js";
import { people } from "./admin-people.js";
import { askName, setUp } from "./admin-set-up.js";
import { usage } from "./admin-usage.js";
import { listRow } from "./dialogs.js";
import { button, counted, el, iconButton } from "./dom.js";

const POLL_MS = 1500;

document.head.append(el("link", { rel: "stylesheet", href: new URL("admin.css", import.meta.url) }));

function stateOf({ work, loading, queue_position: place, prompt_done: done, prompt_total: total, tokens }) {
  if (work === "embedding") return `Indexing: ${done} of ${total} texts`;
  if (loading) return "Waiting for its model";
  if (place) return `Waiting: number ${place}`;
  if (tokens) return `Writing: ${counted(tokens, "token")}`;
  return `${work === "read-ahead" ? "Reading ahead" : "Reading"}: ${done} of ${total} tokens`;
}

const now = {
  path: "/admin/work",
  polls: true,
  draw(_, { work }) {
    const row = (each) =>
      listRow(`${each.person} · ${stateOf(each)}`, `${each.model} · key ${each.key} · ${each.seconds} s`);
    return [
      work.length
        ? el("ul", { className: "list" }, ...work.map(row))
        : el("p", { className: "quiet" }, "Nothing is running or waiting."),
    ];
  },
};

// Each has a `path` to read, and `draw(session, reply, refresh)`.
const TABS = { "Set-up": setUp, People: people, Usage: usage, Models: models, Now: now };

// For someone who is no longer an admin.
function closeWithLaterDialogs(dialog) {
  for (let later = dialog; later; later = later.nextElementSibling) later.close();
}

export function openAdmin(session) {
  const panel = el("section", { role: "tabpanel" });
  const problem = el("p", { className: "problem", role: "alert" });
  const tabs = Object.keys(TABS).map((name) =>
    Object.assign(
      button(name, () => choose(name)),
      { role: "tab" },
    ),
  );
  const head = el(
    "header",
    {},
    el("h2", {}, "Owner’s view"),
    iconButton("close", "Close", () => dialog.close()),
  );
  const dialog = el(
    "dialog",
    { id: "admin", ariaLabel: "Owner’s view" },
    head,
    el("div", { role: "tablist" }, ...tabs),
    problem,
    panel,
  );
  let shown, drawn, timer;
  let latest = 0;
  let mustDraw = false;

  async function refresh(force = true) {
    const tab = shown;
    const request = ++latest;
    mustDraw ||= force;
    clearTimeout(timer);
    try {
      const reply = document.hidden ? drawn : await session.api.call("GET", tab.path, undefined, { seconds: 120 });
      if (request !== latest) return; // A slow reply must not replace a newer one.
      problem.textContent = "";
      // Drawing the same again would take the focus from a button.
      if (mustDraw || JSON.stringify(reply) !== JSON.stringify(drawn))
        panel.replaceChildren(...tab.draw(session, (drawn = reply), refresh).filter(Boolean));
      mustDraw = false;
    } catch (error) {
      problem.textContent = error.message;
    }
    clearTimeout(timer);
    if (shown.polls && dialog.open) timer = session.after(POLL_MS, () => refresh(false));
  }

  function choose(name) {
    shown = TABS[name];
    for (const tab of tabs) tab.ariaSelected = tab.textContent === name;
    panel.replaceChildren(name === "Set-up" ? el("p", { className: "quiet" }, "Looking at this machine…") : "");
    refresh();
  }

  if (session.root.querySelector("#admin")) return; // A second tap, while the first was loading this file.
  const closed = new Promise((resolve) => (dialog.onclose = resolve)).then(() => dialog.remove());
  session.watchServer(() => (session.me.admin ? refresh(shown === setUp) : closeWithLaterDialogs(dialog)), closed);
  session.root.append(dialog);
  dialog.showModal();
  choose(session.me.is_setting_up ? "Set-up" : "People");
  if (session.me.is_setting_up && session.me.name === "owner") askName(session);
}
