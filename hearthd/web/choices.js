// What a chat's next answer is asked for with: its model, whether it thinks, and where it looks things up.
// These are as for the chat's newest answer, on whichever device that was asked for, until the person picks.

/** @import { Session } from "./session.js" */
/** @import { Picks } from "./types.js" */
import { asFailure } from "./failures.js";

/**
 * @param {Session} session
 * @returns {Picks}
 */
function picksOf({ chat, drafts }) {
  const { picks } = drafts.get(chat.id);
  return picks?.after === (chat.newestAnswer?.id ?? null) ? picks : {};
}

/** @param {Session} session */
export function choicesOf(session) {
  const { chat, me } = session;
  const picks = picksOf(session);
  const last = chat.newestAnswer;
  const models = session.modelsOf("chat"); // The server lists its default first.
  const named = (/** @type {string} */ name) =>
    models.find(({ id }) => id === name) ?? models.find((model) => model.former_names.includes(name));
  const wantedModel = picks.model || last?.model || me.preferences.model;
  const wantedLibraries = picks.libraries ?? last?.search?.libraries ?? [];
  const libraries = wantedLibraries.filter((id) => me.libraries.some((library) => library.id === id));
  return {
    model: named(wantedModel) ?? named(me.preferences.model) ?? models.at(0),
    think: picks.think ?? last?.think, // Undefined until someone has set the switch in this chat.
    libraries,
    web: me.web_search && (picks.web ?? last?.search?.web ?? false),
    lostModel: session.modelsAreKnown && !named(wantedModel) ? wantedModel : "",
    hasLostLibrary: libraries.length < wantedLibraries.length,
  };
}

/**
 * @param {Session} session
 * @param {Picks} changes
 */
export function pick(session, changes) {
  const { chat, drafts } = session;
  drafts.change(chat.id, {
    picks: { ...picksOf(session), ...changes, after: chat.newestAnswer?.id ?? null },
  });
  session.changed();
}

/**
 * New chats take it too.
 * @param {Session} session
 * @param {string} model
 */
export function pickModel(session, model) {
  session.me.preferences.model = model;
  if (session.me.key) session.api.call("PATCH", "/me/preferences", { model }).catch(asFailure);
  pick(session, { model });
}
