// What a person can do in the chat on show: ask, ask again, carry an answer on, or stop it.

/** @import { Session } from "./session.js" */
/** @import { Entry, Message, StoredFile } from "./types.js" */
import { choicesOf } from "./choices.js";
import { newId } from "./storage.js";

/**
 * What has been asked for in this chat and does not show yet.
 * @param {Session} session
 */
export function pendingIn({ chat, outbox }) {
  const isShown = (/** @type {Entry} */ { body }) =>
    body.resume ? chat.writing?.id === body.id : chat.has(body.id);
  return outbox.of(chat.id).find((entry) => entry.kind === "ask" && !isShown(entry)) ?? chat.arriving;
}

export const isBusy = (/** @type {Session} */ session) => Boolean(session.chat.writing || pendingIn(session));

/**
 * What an answer is asked for with. It is fixed when the person sends, and not when the server gets it.
 * @param {Session} session
 */
export function settingsOf(session) {
  const { model, think, libraries, web } = choicesOf(session);
  return { model: model?.id, think, libraries, web, spoken: session.voice?.isTalking ?? false };
}

/**
 * @param {Session} session
 * @param {Record<string, unknown>} fields
 * @param {Partial<Entry>} extras
 */
function ask(session, fields, extras = {}) {
  const { chat, drafts, outbox } = session;
  const body = { id: newId(), ...settingsOf(session), ...fields };
  session.readAhead.handOver();
  session.notify("error");
  session.notify("gone");
  drafts.change(chat.id, { refusal: undefined });
  session.nameChat();
  outbox.add({ kind: "ask", chat: chat.id, name: body.id, body, ...extras });
}

/**
 * @param {Session} session
 * @param {{ content: string, files: StoredFile[], parent: string | null, editOf?: string }} question
 */
function askQuestion(session, { content, files, parent, editOf }) {
  const fields = { question: newId(), parent, content, files: files.map(({ id }) => id) };
  ask(session, fields, { files, editOf });
}

/** @param {Session} session */
export function canSend({ chat, drafts, attachments }) {
  const { content, files } = drafts.get(chat.id);
  return Boolean(content.trim() || files.length) && !attachments.of(chat.id).length;
}

/** @param {Session} session */
export function sendDraft(session) {
  const { chat, drafts } = session;
  if (!canSend(session) || isBusy(session)) return;
  const { content, files } = drafts.get(chat.id);
  const faulty = files.filter(({ problem }) => problem).map(({ name }) => name);
  if (faulty.length) return session.tell("error", `Not sent. First remove ${faulty.join(", ")}.`);
  if (!chat.loaded)
    return session.tell(
      "error",
      "Not sent, because this chat has not loaded yet. Send it again when it has.",
    );
  drafts.change(chat.id, { content: "", files: [] });
  askQuestion(session, { content, files, parent: chat.leaf });
}

/**
 * Stops the answer to a question that was just sent, and asks it again with the draft added.
 * @param {Session} session
 * @param {Entry} sent
 */
export function extendQuestion(session, sent) {
  const { chat, drafts } = session;
  const { id, parent, content } = sent.body;
  stop(session);
  // A question that was refused, or could not be delivered, is back in the draft already.
  if (!chat.has(id) && pendingIn(session)?.body.id !== id) return sendDraft(session);
  const added = drafts.get(chat.id).content;
  drafts.change(chat.id, { content: "" });
  askQuestion(session, { content: `${content} ${added}`, files: sent.files ?? [], parent });
}

/**
 * @param {Session} session
 * @param {Message} original
 */
export function sendEdit(session, original) {
  const { chat, drafts } = session;
  const { content = "", files = original.files } = drafts.get(chat.id).edit ?? {};
  if (!(content.trim() || files.length) || isBusy(session)) return;
  drafts.change(chat.id, { edit: undefined });
  askQuestion(session, { content, files, parent: original.parent, editOf: original.id });
}

/**
 * @param {Session} session
 * @param {Message} answer
 */
export function regenerate(session, answer, whole = answer.search?.whole) {
  if (!isBusy(session)) ask(session, { parent: answer.parent, whole });
}

/**
 * @param {Session} session
 * @param {Message} answer
 */
export function resume(session, { id, content, reasoning }) {
  // The outbox tells from the length whether an attempt has arrived.
  if (!isBusy(session)) ask(session, { id, resume: true, length: content.length + reasoning.length });
}

/** @param {Session} session */
export function stop(session) {
  const { chat, outbox } = session;
  const pending = pendingIn(session);
  const id = pending?.body.id ?? chat.writing?.id;
  if (!id) return;
  // One that is merely on its way is left to arrive, or its text would be in the chat and in the box.
  const isTakenBack = pending && outbox.delays.has(chat.id);
  if (isTakenBack) outbox.takeBack(pending);
  // A message that was taken back may have arrived all the same.
  const takenBack = isTakenBack ? pending : undefined;
  outbox.add({ kind: "stop", chat: chat.id, name: `stop-${id}`, body: { id }, takenBack });
}

/**
 * @param {Session} session
 * @param {Message} message
 */
export function chooseVersion(session, message) {
  const { chat, outbox } = session;
  const { edit } = session.drafts.get(chat.id);
  const { leaf } = chat;
  chat.choose(message);
  if (edit && !chat.shows(edit.id)) {
    chat.leaf = leaf;
    return session.tell("error", "First submit or cancel your edit, which that version does not have.");
  }
  if (chat.local) session.changed();
  else outbox.change(chat.id, "leaf", chat.leaf);
}
