// Names and messages as someone who does not run the server should read them.

const ASK = "Ask whoever runs this server.";

export const USED_UP = "You have used all of today’s share. There is more after midnight.";
const BY_CODE = {
  tokens_per_day: USED_UP,
  requests_per_minute: "You are asking a little too fast. Wait a minute, then try again.",
  max_parallel: "Another answer of yours is still being written. Wait for it, then try again.",
  model_not_allowed: "You cannot use that model now. Pick another at the top.",
  model_unavailable: `That model cannot answer just now. Pick another at the top, or try later. ${ASK}`,
  model_crashed: "The model stopped in the middle. Try again.",
  context_length_exceeded: "That is too long for this model. Shorten it, or send it in parts.",
  disk_full: `The server has no room left. Delete a chat that you do not need. ${ASK}`,
  internal_error: `The server failed at this. Try again. ${ASK}`,
  model_error: `The model failed at this. Try again, or pick another at the top. ${ASK}`,
  bad_template: `That model is not set up properly. Pick another at the top. ${ASK}`,
  database_unusable: `The server cannot use its stored chats just now. ${ASK}`,
  server_outdated: `The server needs a restart. ${ASK}`,
  admin_only: `Only an admin can do that. ${ASK}`,
  key_has_limits: `You cannot add a device yourself. ${ASK}`,
};

// "owner/Some-Model-Instruct-GGUF:Q4_0" is "Some Model". A name that someone has given stays as it is.
export function friendlyName(id) {
  if (id.includes(" ") || !/\d|gguf|instruct/i.test(id)) return id;
  const words = id
    .replace(/^.*\//, "")
    .split(/[-:]/)
    .filter(
      (word) => !/^(gguf|instruct|it|chat|latest|qat|ud|i?q\d\w*|b?f16|f32|mxfp4|[0-9a-f]{8})$/i.test(word),
    );
  return words.join(" ").replace(/^./, (letter) => letter.toUpperCase()) || id;
}

// An admin can act on the server's own words, and gets them.
// An error has a `cause` where the rest of its message is a command or a flag.
export function inPlainWords({ message, code, cause = "" }, isAdmin) {
  if (isAdmin) return String(message);
  if (Object.hasOwn(BY_CODE, code)) return BY_CODE[code];
  return cause ? `${cause} ${ASK}` : String(message);
}

export const hoursInWords = (spans) => spans.map((span) => span.replace("-", " to ")).join(", and ");
