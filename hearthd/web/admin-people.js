// The owner's view of people and their keys.

import { ask, checkbox, command, confirm, field, listRow } from "./dialogs.js";
import { changedFields, keysMadeBy } from "./settings-forms.js";
import { button, counted, el, iconButton, sizeInWords } from "./dom.js";
import { invite, suggestedName } from "./invitation.js";

const LIMITS = {
  tokens_per_day: "Tokens a day",
  requests_per_minute: "Requests a minute",
  max_parallel: "Answers at once",
};

const limitFields = (rules) =>
  Object.entries(LIMITS).map(([name, label]) =>
    field(label, name, rules[name], { type: "number", min: 1, placeholder: "No limit" }),
  );

const limitsInWords = (rules) =>
  Object.entries(LIMITS).map(
    ([name, label]) => rules[name] && `${rules[name].toLocaleString()} ${label.toLowerCase()}`,
  );

const joined = (...parts) => parts.flat().filter(Boolean).join(" · ");
// As 2030-01-31, in the household's time zone. The two hours allow for a change to or from summer time.
const day = (session, seconds) =>
  new Date((seconds + session.me.utc_offset + (seconds % 900 ? 0 : 7200)) * 1000).toISOString().slice(0, 10);

function zoneWarning(session) {
  const [{ timeZone }, offset] = [Intl.DateTimeFormat().resolvedOptions(), session.me.utc_offset];
  if (offset === undefined || offset === -60 * new Date().getTimezoneOffset()) return "";
  const clock = new Date(Date.now() + offset * 1000).toISOString().slice(11, 16);
  return `The server’s clock says ${clock}, and hours go by it. If this device is right, choose ${timeZone} under Set-up.`;
}

const warning = (text) => text && el("p", { className: "problem" }, text);

function addKey(session, person) {
  const form = person
    ? { title: `A new link or key for ${person.name}`, label: "Its name", name: suggestedName(person.name) }
    : { title: "Add a person or an app", label: "Their name", name: "" };
  invite(session, { ...form, path: "/admin/keys", person: person?.id, offersAdmin: true });
}

async function editPerson(session, { id, name, rules, pin }, server, refresh) {
  const { trusts_a_network: trustsANetwork, searches_the_web: searchesTheWeb } = server;
  const served = (await session.api.call("GET", "/admin/models").catch(() => ({ models: [] }))).models.map(
    (model) => model.name,
  );
  const boxes = [...new Set([...served, ...rules.models])].map((each) =>
    checkbox(each === "none" ? "No model at all" : each, "models", rules.models.includes(each), each),
  );
  const room =
    rules.storage === null ? "" : `${+(rules.storage / 2 ** 20).toFixed(2)}M`.replace(/^1024M/, "1G");
  const guests = "This server lets its network in without a key, so whoever signs out there has no rules.";
  const parts = [
    warning(trustsANetwork && guests),
    field("Name", "name", name, { required: true }),
    el(
      "div",
      { className: "pair" },
      ...limitFields(rules),
      field("Room for chats", "storage", room, { placeholder: "No limit" }),
    ),
    field("Hours", "hours", rules.hours.join(", "), { placeholder: "Any time, or like 7am-8:30pm" }),
    warning(zoneWarning(session)),
    field(
      "Fixed system prompt",
      "system_prompt",
      rules.system_prompt,
      { rows: 3, placeholder: "They choose their own" },
      "textarea",
    ),
    el("h3", {}, "Only these models"),
    el("div", { className: "choices" }, ...boxes),
    el("small", {}, "With nothing ticked, they may use them all."),
    searchesTheWeb && checkbox("May search the web", "web_search", rules.web_search),
    pin && checkbox("Take off their PIN, which they have forgotten", "no_pin", false),
  ];
  ask(session, `Rules for ${name}`, parts, "Save", async (fields) => {
    const { no_pin: noPin, ...changes } = changedFields(fields);
    if ("models" in changes)
      changes.models = boxes
        .map((box) => box.firstChild)
        .filter((box) => box.checked)
        .map((box) => box.value);
    await session.api.call("PATCH", `/admin/people/${encodeURIComponent(id)}`, changes);
    if (noPin) await session.api.call("DELETE", `/admin/people/${encodeURIComponent(id)}/pin`);
    refresh();
  });
}

function keyRow(session, key, person, server, refresh) {
  const own = key.name === session.me.key;
  const path = `/admin/keys/${encodeURIComponent(key.name)}`;
  const edit = () => {
    const parts = [
      el(
        "div",
        { className: "pair" },
        ...limitFields(key),
        field("Expires", "expires", key.expires && day(session, key.expires), { type: "date" }),
      ),
      checkbox("Background: it yields to people who are waiting", "background", key.background),
      checkbox("An admin’s key", "admin", key.admin),
    ];
    ask(session, `Limits of the key ${key.name}`, parts, "Save", async (fields) => {
      const changes = changedFields(fields);
      const text = "You are using this key. From that day on, only this command on the server lets you in:";
      const warned = [el("p", {}, text), command(server.undo_expiry)];
      if (own && changes.expires && !(await ask(session, "Lock yourself out?", warned, "Go on")))
        throw new Error("Nothing was changed.");
      await session.api.call("PATCH", path, changes).then(refresh);
    });
  };
  const last = person.keys.length === 1 && person.chats;
  const warned = [
    el("p", {}, `It stops working at once. The person’s chats are kept.${keysMadeBy(key)}`),
    last && el("p", {}, "It is their last key, and only this command on the server makes another:"),
    last && command(person.way_back),
  ];
  const revoke = () =>
    ask(session, `Revoke ${key.name}?`, warned, "Revoke", () =>
      session.api.call("DELETE", path).then(refresh),
    );
  const expiry = key.expires && `${key.expired ? "expired" : "expires"} ${day(session, key.expires)}`;
  const note = joined(
    own && "this device",
    !key.claimed && "its link has not been opened",
    key.admin && "admin",
    key.background && "background",
    expiry,
    limitsInWords(key),
  );
  return listRow(
    key.name,
    note,
    iconButton("settings", `Limit ${key.name}`, edit),
    !own && iconButton("delete", `Revoke ${key.name}`, revoke),
  );
}

function card(session, person, server, refresh) {
  const { name, rules, keys } = person;
  const text = `Their keys stop working, and their ${counted(person.chats, "chat")} will be gone for good.`;
  const remove = () =>
    confirm(session, `Remove ${name}?`, text, "Remove", () =>
      session.api.call("DELETE", `/admin/people/${encodeURIComponent(person.id)}`).then(refresh),
    );
  const note = joined(
    `${counted(person.chats, "chat")}, ${sizeInWords(person.bytes)}`,
    limitsInWords(rules),
    rules.hours.join(", "),
    rules.models.join(", "),
    rules.system_prompt && "fixed system prompt",
    !rules.web_search && "no web search",
    person.pin && "PIN",
  );
  const isShutOut = !keys.length && !person.may_add_key && !name.startsWith("(");
  const head = listRow(
    name,
    note,
    person.may_add_key && button(keys.length && person.id !== session.me.id ? "Replace link" : "Add a device", () =>
        addKey(session, person),
      ),
    button("Rules", () => editPerson(session, person, server, refresh)),
    person.id !== session.me.id && iconButton("delete", `Remove ${name}`, remove),
  );
  return el(
    "ul",
    { className: "list card", ariaLabel: name },
    head,
    isShutOut && listRow("No key. This command on the server makes a link:", command(person.way_back)),
    ...keys.map((key) => keyRow(session, key, person, server, refresh)),
  );
}

function backupInWords({ made, daily, problem }) {
  const when =
    made && new Date(made * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const last = made ? `The last backup was made on ${when}.` : "There is no backup yet.";
  if (problem) return `${last} Today’s has failed: ${problem}`;
  return daily ? last : `${last} Daily ones are turned on under Set-up.`;
}

export const people = {
  path: "/admin/people",
  draw: (session, reply, refresh) => [
    el(
      "div",
      { className: "buttons" },
      button("Add a person", () => addKey(session, null), "primary"),
    ),
    ...reply.people.map((person) => card(session, person, reply, refresh)),
    el(
      "p",
      { className: "quiet" },
      "People add their own further devices, in Settings. A key made here for them would open their chats.",
    ),
    reply.backup &&
      el("p", { className: reply.backup.problem ? "problem" : "quiet" }, backupInWords(reply.backup)),
  ],
};
