// Leads from plain HTTP to the secure page, which alone may use the microphone.

/** @import { Session } from "./session.js" */
import { HOME } from "./accounts.js";
import { ask } from "./dialogs.js";
import { el } from "./dom.js";

const TITLE = "The microphone needs HTTPS";
const WHY = "Browsers give the microphone only to a secure page, and this one is plain HTTP.";
const WARNING =
  "Your browser may warn you once that the connection is not private, because this server made its own " +
  "certificate. Choose Advanced or Show Details, and go on. You stay signed in.";

/** @param {Session} session */
export function offerHttps(session) {
  const { https_port: port, url } = session.me;
  const own = port && session.account.server === HOME && `https://${location.hostname}:${port}`;
  const secure = own || (url.startsWith("https:") && url);
  if (!secure) {
    const fix = "Ask whoever runs this server to turn on HTTPS under Set-up, or with --https-port 8443.";
    return ask(session, TITLE, [el("p", {}, WHY), el("p", {}, fix)]);
  }
  const parts = [el("p", {}, WHY), own && el("p", {}, WARNING)];
  return ask(session, TITLE, parts, "Open the secure page", () => goTo(session, secure));
}

/**
 * A browser keeps what is stored under HTTP from HTTPS, so the sign-in and the draft go through the server.
 * @param {Session} session
 * @param {string} address
 */
async function goTo(session, address) {
  const { api, chat, drafts, me } = session;
  if (!me.key) return location.assign(`${address}/${location.hash}`);
  const { invitation } = await api.call("POST", "/me/invitation", {});
  await api.call("POST", "/me/handover", { draft: drafts.get(chat.id) });
  drafts.noLongerBlank(chat.id);
  location.assign(`${address}/#invitation=${invitation}&chat=${chat.id}&handover`);
}
