// Puts a session's views on its screen.

/** @import { Session } from "./session.js" */
import { showComposer } from "./composer.js";
import { setText } from "./dom.js";
import { showNotices } from "./notices.js";
import { openPeople, showPerson } from "./people.js";
import { Sidebar } from "./sidebar.js";
import { showSwitches } from "./switches.js";
import { Transcript } from "./transcript.js";

/** @param {Session} session */
export function showSession(session) {
  const sidebar = new Sidebar(session);
  const transcript = new Transcript(session);
  session.watch(() => sidebar.draw());
  session.watch(() => transcript.draw());
  session.watch(() => drawFrame(session));
  session.watch(() => showNotices(session));
  showSwitches(session);
  showComposer(session);
  loadVoiceWhenServed(session);

  session.find("#person").onclick = () => openPeople(session);
  session.find("#who").onclick = () => openPeople(session);
  const openAdmin = () => session.load("admin").then((admin) => admin.openAdmin(session), session.complain);
  session.find("#open-admin").onclick = openAdmin;
  session.find("#set-up").onclick = openAdmin;
  session.find("#open-settings").onclick = () => {
    if (!session.me.key) return openPeople(session);
    session.load("settings-dialog").then(({ openSettings }) => openSettings(session), session.complain);
  };
  session.listen(window, "keydown", (/** @type {KeyboardEvent} */ event) => {
    if (!(event.ctrlKey || event.metaKey) || session.hasDialog) return;
    const key = event.key.toLowerCase();
    if (key === "k") sidebar.openSearch();
    else if (key === "o" && event.shiftKey) location.hash = "";
    else return;
    event.preventDefault();
  });
}

/** @param {Session} session */
function drawFrame(session) {
  const { chat, me, outbox } = session;
  // The tab's own title never changes: the browser's history would show it to the next person.
  const title = outbox.changesTo(chat.id).title ?? chat.title;
  setText(session.find("#title"), chat.temporary ? "Temporary chat" : title || "New chat");
  session.root.classList.toggle("temporary", chat.temporary);
  session.find("#open-admin").hidden = !me.admin;
  session.find("#set-up").hidden = !me.is_setting_up;
  showPerson(session, me.key ? me.name : "Guest");
  const who = session.find("#who");
  who.title = me.key ? `Signed in as ${me.name}` : "Guest";
  who.ariaLabel = who.title;
}

/** @param {Session} session */
function loadVoiceWhenServed(session) {
  /** @type {unknown} */
  let triedFor = null;
  session.watch(async () => {
    const isServed = session.models.some(({ kind }) => kind === "transcription" || kind === "speech");
    if (!isServed || session.voice || triedFor === session.models) return;
    triedFor = session.models; // If this fails, the next list of models brings another try.
    const module = await session.load("voice").catch(() => null);
    if (module) session.voice ??= new module.Voice(session);
    session.changed();
  });
}
