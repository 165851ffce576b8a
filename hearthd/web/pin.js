// A person's PIN. The browser then holds only a stand-in for their key, which the PIN unlocks.

import { account, allAccounts, amend, startAfresh } from "./accounts.js";
import { call } from "./api.js";
import { announce, connection, refreshMe } from "./connection.js";
import { ask, field } from "./dialogs.js";
import { button, el } from "./dom.js";

const FORGOTTEN =
  "If you forget it, whoever runs this server can take it off, in the owner’s view or on the server.";

const pinField = (label, name, required = true) =>
  field(label, name, "", { type: "password", inputMode: "numeric", required, dir: "ltr" });

export function askForPin() {
  const parts = [
    pinField("PIN", "pin"),
    el("small", {}, FORGOTTEN),
    button("I am someone else", () => announce("sign-in")),
  ];
  return ask(`${account.name}’s PIN`, parts, "Unlock", async ({ pin }) => {
    amend(account, await call("POST", "/me/unlock", { pin: pin.value }));
    announce("account");
  });
}

export function lock() {
  amend({ ...account }, { unlock: "" });
  startAfresh();
}

export function changePin() {
  const has = connection.me.pin;
  const parts = [
    el("p", {}, "A browser asks for it when someone switches to you. Your apps do not."),
    has && pinField("Your PIN now", "pin"),
    pinField(has ? "A new PIN, or nothing to have none" : "A PIN of 4 to 12 digits", "new", !has),
    pinField("The same again", "again", !has),
    el("small", {}, FORGOTTEN),
  ];
  return ask("Your PIN", parts, "Save", async (fields) => {
    if (fields.new.value !== fields.again.value)
      throw Object.assign(new Error("The two are not the same."), { param: "again" });
    const saving = call("POST", "/me/pin", { pin: fields.pin?.value, new: fields.new.value });
    connection.changingPin = saving.then(
      ({ unlock }) => amend(account, { unlock: fields.new.value && unlock }),
      Boolean,
    );
    await saving;
    await refreshMe();
  });
}

// Each may have set a PIN on another device since they were last here.
for (const other of allAccounts()) if (other.slot !== account.slot) hideKey(other);

export async function hideKey(whose) {
  if (!whose.key || whose.key.startsWith("hb-")) return;
  const reply = await call("POST", "/me/browser-key", {}, { as: whose }).catch(() => null);
  if (reply?.key) amend(whose, { key: reply.key });
}
addEventListener("me", () => connection.me.pin && hideKey(account));
addEventListener("locked", () => hideKey(account));
