// The owner's view of people and their keys.

import { call } from "./api.js";
import { connection } from "./connection.js";
import { ask, changedFields, checkbox, confirm, field, keysMadeBy, listRow } from "./dialogs.js";
import { button, counted, el, iconButton, sizeInWords } from "./dom.js";
import { linkStart, showInvitation } from "./invitation.js";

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
const day = (seconds) =>
  new Date((seconds + connection.me.utc_offset + (seconds % 900 ? 0 : 7200)) * 1000)
    .toISOString()
    .slice(0, 10);
const wayBack = (name) => `On the server, this makes them a new link: key add NAME --person "${name}"`;

function zoneWarning() {
  const [{ timeZone }, offset] = [Intl.DateTimeFormat().resolvedOptions(), connection.me.utc_offset];
  if (offset === undefined || offset === -60 * new Date().getTimezoneOffset()) return "";
  const clock = new Date(Date.now() + offset * 1000).toISOString().slice(11, 16);
  return `The server’s clock says ${clock}, and hours go by it. If this device is right, start the server with --time-zone ${timeZone}.`;
}

const warning = (text) => text && el("p", { className: "problem" }, text);

function addKey(person, refresh) {
  const parts = [
    field(
      person ? "The device or app" : "Their name",
      "given",
      person ? `${person.name.replace(/[()]/g, "")} app` : "",
      { required: true },
    ),
    checkbox("An admin, who can open this view", "admin", false),
  ];
  ask(
    person ? `A key for ${person.name}` : "Add a person or an app",
    parts,
    "Make a QR code",
    async (fields) => {
      const body = {
        name: fields.given.value,
        person: person?.id,
        admin: fields.admin.checked,
        link: linkStart(),
      };
      showInvitation(await call("POST", "/admin/keys", body));
      refresh();
    },
  );
}

async function editPerson({ id, name, rules, pin }, server, refresh) {
  const { trusts_a_network: trustsANetwork, searches_the_web: searchesTheWeb } = server;
  const served = (await call("GET", "/admin/models").catch(() => ({ models: [] }))).models.map(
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
    field("Hours", "hours", rules.hours.join(", "), { placeholder: "Any time, or like 07:00-20:30" }),
    warning(zoneWarning()),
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
  ask(`Rules for ${name}`, parts, "Save", async (fields) => {
    const { no_pin: noPin, ...changes } = changedFields(fields);
    if ("models" in changes)
      changes.models = boxes
        .map((box) => box.firstChild)
        .filter((box) => box.checked)
        .map((box) => box.value);
    await call("PATCH", `/admin/people/${encodeURIComponent(id)}`, changes);
    if (noPin) await call("DELETE", `/admin/people/${encodeURIComponent(id)}/pin`);
    refresh();
  });
}

function keyRow(key, person, refresh) {
  const own = key.name === connection.me.key;
  const path = `/admin/keys/${encodeURIComponent(key.name)}`;
  const edit = () => {
    const parts = [
      el(
        "div",
        { className: "pair" },
        ...limitFields(key),
        field("Expires", "expires", key.expires && day(key.expires), { type: "date" }),
      ),
      checkbox("Background: it yields to people who are waiting", "background", key.background),
      checkbox("An admin’s key", "admin", key.admin),
    ];
    ask(`Limits of the key ${key.name}`, parts, "Save", async (fields) => {
      const changes = changedFields(fields);
      const text = `You are using this key. From that day on, only the server can let you in again: key set "${key.name}" --expires never`;
      if (own && changes.expires && !(await confirm("Lock yourself out?", text, "Go on")))
        throw new Error("Nothing was changed.");
      await call("PATCH", path, changes).then(refresh);
    });
  };
  const last =
    person.keys.length === 1 && person.chats
      ? ` It is their last key, and this view cannot make another. ${wayBack(person.name)}`
      : "";
  const text = `It stops working at once. The person’s chats are kept.${keysMadeBy(key)}${last}`;
  const revoke = () =>
    confirm(`Revoke ${key.name}?`, text, "Revoke", () => call("DELETE", path).then(refresh));
  const expiry = key.expires && `${key.expired ? "expired" : "expires"} ${day(key.expires)}`;
  const note = joined(
    own && "this device",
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

function card(person, server, refresh) {
  const { name, rules, keys } = person;
  const text = `Their keys stop working, and their ${counted(person.chats, "chat")} will be gone for good.`;
  const remove = () =>
    confirm(`Remove ${name}?`, text, "Remove", () =>
      call("DELETE", `/admin/people/${encodeURIComponent(person.id)}`).then(refresh),
    );
  const note = joined(
    `${counted(person.chats, "chat")}, ${sizeInWords(person.bytes)}`,
    limitsInWords(rules),
    rules.hours.join(", "),
    rules.models.join(", "),
    rules.system_prompt && "fixed system prompt",
    !rules.web_search && "no web search",
    person.pin && "PIN",
    !keys.length && !person.may_add_key && !name.startsWith("(") && `no key. ${wayBack(name)}`,
  );
  const head = listRow(
    name,
    note,
    person.may_add_key && button("Add key", () => addKey(person, refresh)),
    button("Rules", () => editPerson(person, server, refresh)),
    person.id !== connection.me.id && iconButton("delete", `Remove ${name}`, remove),
  );
  return el(
    "ul",
    { className: "list card", ariaLabel: name },
    head,
    ...keys.map((key) => keyRow(key, person, refresh)),
  );
}

function backupInWords({ made, daily, problem }) {
  const when =
    made && new Date(made * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const last = made ? `The last backup was made on ${when}.` : "There is no backup yet.";
  if (problem) return `${last} Today’s has failed: ${problem}`;
  return daily ? last : `${last} With --backup-dir, the server makes one each day.`;
}

export const people = {
  path: "/admin/people",
  draw: (reply, refresh) => [
    el(
      "div",
      { className: "buttons" },
      button("Add a person", () => addKey(null, refresh), "primary"),
    ),
    ...reply.people.map((person) => card(person, reply, refresh)),
    el(
      "p",
      { className: "quiet" },
      "People add their own further devices, in Settings. A key made here for them would open their chats.",
    ),
    reply.backup &&
      el("p", { className: reply.backup.problem ? "problem" : "quiet" }, backupInWords(reply.backup)),
  ],
};
