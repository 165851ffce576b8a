// A person's hours and their share of the day, before a message is refused for them.

import { connection, refreshMe } from "./connection.js";
import { listRow } from "./dialogs.js";
import { notify } from "./notices.js";
import { USED_UP } from "./words.js";

const hours = () => connection.me.hours.map((span) => span.replace("-", " to ")).join(", and ");

export function ruleRows() {
  const { hours: spans, left_today: left } = connection.me;
  return [
    spans.length && listRow("Your hours", hours()),
    left !== null &&
      listRow("Left today", `${Math.ceil(left * 100)}% of your share. It fills again at midnight.`),
  ].filter(Boolean);
}

export function checkRules() {
  if (connection.ready && ruleRows().length && !document.hidden) refreshMe().catch(() => {});
}

addEventListener("me", () => {
  const { within_hours: open = true, left_today: left } = connection.me;
  const when = hours() === "none" ? "You cannot ask anything for now." : `You can ask from ${hours()}.`;
  notify("rules", open ? left === 0 && USED_UP : `${when} You can read your chats at any time.`);
});
setInterval(checkRules, 60_000);
