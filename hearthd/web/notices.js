// The notices that follow from a session's state. Each goes when its cause does.

/** @import { Session } from "./session.js" */
import { choicesOf, pick, pickModel } from "./choices.js";
import { button } from "./dom.js";
import { canSee, nameAmong } from "./switches.js";
import { friendlyName, hoursInWords, USED_UP } from "./words.js";

/** @param {Session} session */
export function showNotices(session) {
  const { chat, accounts } = session;
  showSending(session);
  showRules(session);
  showLostChoices(session);
  showBlindness(session);
  session.localChats?.offerToMove();
  const isKept = chat.wasDeleted && chat.isEmpty && session.drafts.hasText(chat.id);
  session.notify("deleted", isKept && "That chat has been deleted. What you typed is kept for a new one.");
  session.notify("unsaved", chat.unsaved && `The last answer is not saved yet. ${chat.unsaved}`);
  const cannotSave = "This browser cannot save, so a reload may lose your draft or sign you out.";
  session.notify("storage", accounts.disk.hasFailed && cannotSave);
}

/** @param {Session} session */
function showSending(session) {
  const { chat, drafts, outbox } = session;
  const { refusal } = drafts.get(chat.id);
  const dismiss = () => {
    drafts.change(session.chat.id, { refusal: undefined });
    session.changed();
  };
  session.notify("refused", refusal && `Not sent. ${refusal}`, button("Dismiss", dismiss));
  const waiting = outbox.all.filter(
    ({ chat, kind, name }) => outbox.delays.has(chat) && kind !== "stop" && name !== "leaf",
  );
  const entry = waiting.find((each) => each.chat === chat.id) ?? waiting.at(0);
  const subject =
    entry?.kind === "ask" && entry.chat !== chat.id ? "A message in another chat is not" : "Not";
  const delay = entry && outbox.delays.get(entry.chat);
  session.notify("send", delay && `${subject} sent yet. ${delay} It will be sent as soon as it can be.`);
}

/**
 * A person's hours and their share of the day, before a message is refused for them.
 * @param {Session} session
 */
function showRules(session) {
  const { hours, within_hours: isOpen, left_today: left } = session.me;
  const when = hours.includes("none")
    ? "You cannot ask anything for now."
    : `You can ask from ${hoursInWords(hours)}.`;
  session.notify("rules", isOpen ? left === 0 && USED_UP : `${when} You can read your chats at any time.`);
}

/** @param {Session} session */
function showLostChoices(session) {
  const { model, lostModel, hasLostLibrary } = choicesOf(session);
  const isOpen = !session.chat.local;
  const acceptModel = () => {
    const id = choicesOf(session).model?.id ?? "";
    if (session.chat.newestAnswer) pick(session, { model: id });
    else pickModel(session, id);
  };
  const instead =
    model && `${friendlyName(lostModel)} is not available here, so ${nameAmong(session, model)} answers.`;
  session.notify("model", isOpen && lostModel && instead, button("OK", acceptModel));
  const acceptLibraries = () => pick(session, { libraries: choicesOf(session).libraries });
  const without = "A library of this chat’s is gone, or no longer open to you. Answers go without it.";
  session.notify("library", isOpen && hasLostLibrary && without, button("OK", acceptLibraries));
}

/**
 * Otherwise the model would make up what the picture shows.
 * @param {Session} session
 */
function showBlindness(session) {
  const { model } = choicesOf(session);
  const hasPicture = () => session.chat.path().some(({ files }) => files.some(({ picture }) => picture));
  if (!model || canSee(model) || !hasPicture()) return session.notify("blind");
  const seeing = session.modelsOf("chat").find(canSee);
  const fix = seeing ? ` Pick ${nameAmong(session, seeing)} at the top to ask about them.` : "";
  session.notify(
    "blind",
    `${nameAmong(session, model)} cannot see this chat’s pictures, and gets at most the text in them.${fix}`,
  );
}
