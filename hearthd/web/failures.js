// The words for each way that a request can fail.

/** @import { Credentials } from "./types.js" */
import { inPlainWords } from "./words.js";

const NEW_LINK = "Ask whoever runs this server for a new link.";
const NO_KEY = "Open your link to sign in. Whoever runs this server can give you one.";

export const PASSING = ["network", "loading", "server_busy"]; // The codes of failures that waiting mends.

export class Failure extends Error {
  retryAfter = 2; // Seconds.
  param = ""; // The request's field that is at fault.
  reason = ""; // The message without that field's name.
  file = ""; // The file that the message names.
  keyState = ""; // Why a key that once worked is refused.

  /**
   * @param {string} message
   * @param {string} code The server's, or else "network", "key" or "address".
   * @param {Partial<Failure>} details
   */
  constructor(message, code, details = {}) {
    super(message);
    this.code = code;
    Object.assign(this, details);
  }
}

/**
 * For a catch block. Anything but a Failure is a bug, and is thrown on.
 * @param {unknown} error
 */
export function asFailure(error) {
  if (error instanceof Failure) return error;
  throw error;
}

export const lostConnection = () => new Failure("The connection to the server was lost.", "network");

export const notHearthd = (/** @type {string} */ server) =>
  new Failure(`${server} does not answer as hearthd does. Check the server’s address.`, "address");

export const notAnswering = (/** @type {string} */ server) =>
  new Failure(`${server} is not answering. Is hearthd running?`, "network");

/**
 * A browser reports all of these alike. A request that needs no CORS tells them apart.
 * @param {string} server
 */
export async function diagnose(server) {
  const probe = (/** @type {RequestMode} */ mode) =>
    fetch(`${server}/health`, { mode, signal: AbortSignal.timeout(4000) }).then(Boolean, () => false);
  if (!navigator.onLine) return new Failure("This device is offline.", "network");
  if (await probe("cors")) return lostConnection();
  if (await probe("no-cors")) {
    // A proxy's own error page has no CORS headers either, and the browser hides which of the two it was.
    const fix = `start hearthd with --cors-origin ${location.origin}`;
    const text = `${server} answers, but not in a way that this page may read.`;
    return new Failure(`${text} If a proxy is in front, hearthd may be down. Otherwise, ${fix}`, "network");
  }
  if (location.protocol === "https:" && server.startsWith("http:")) {
    const fix = `Open ${server} itself, or give hearthd HTTPS with --tls-cert and --tls-key.`;
    return new Failure(
      `This page is on HTTPS, and browsers block its calls to plain HTTP. ${fix}`,
      "address",
    );
  }
  return new Failure(`Cannot reach ${server}. Check that hearthd is running, and your network.`, "network");
}

/** @param {{ key_state?: string, person_removed?: boolean }} error */
function aboutOldKey({ key_state: state, person_removed: removed }) {
  if (state === "expired") return `Your key has expired. ${NEW_LINK} Your chats are kept.`;
  if (state === "signed_out") return `You have signed out. ${NO_KEY}`;
  const ended = `Your key no longer works. ${NEW_LINK}`;
  if (removed) return `${ended} The server holds no chats of yours now.`;
  return state === "revoked" ? `${ended} Your chats are kept.` : ended;
}

/**
 * @param {any} error The `error` of a reply, or of a stream's last event. Ollama's routes give a string.
 * @param {Credentials} credentials
 */
export function fromError(error, { key, admin }, retryAfter = 2) {
  const fields = typeof error === "string" ? { message: error } : error;
  const { code, param, reason, file } = fields;
  if (["invalid_api_key", "missing_api_key", "too_many_wrong_keys"].includes(code))
    return new Failure(key ? aboutOldKey(fields) : NO_KEY, "key", { keyState: fields.key_state });
  if (code === "server_busy") return new Failure("The server is busy.", code, { retryAfter });
  if (code === "shutting_down") return new Failure("The server is restarting.", "network");
  if (code === "loading") return new Failure("The model is still loading.", code, { retryAfter });
  return new Failure(inPlainWords(fields, admin), code, { retryAfter, param, reason, file });
}

/**
 * @param {Response} response
 * @param {Credentials} credentials
 */
export async function fromResponse(response, credentials) {
  const body = (await response.json().catch(() => null)) ?? {};
  if (response.status === 401) return fromError({ ...body.error, code: "invalid_api_key" }, credentials);
  if (body.error) return fromError(body.error, credentials, Number(response.headers.get("retry-after")) || 2);
  if (body.status === "loading") {
    const percent = body.progress && `${Math.round(body.progress * 100)}%`;
    const stage = [body.stage, percent].filter(Boolean).join(", ");
    return new Failure(`The model is still loading${stage && ` (${stage})`}.`, "loading");
  }
  return response.status >= 500 ? notAnswering(credentials.server) : notHearthd(credentials.server);
}
