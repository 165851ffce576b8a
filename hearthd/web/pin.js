// A person's PIN. It buys a token, without which this browser's sign-in does nothing.

/** @import { Door } from "./door.js" */
/** @import { Session } from "./session.js" */
import { ask, field } from "./dialogs.js";
import { button, el } from "./dom.js";
import { Failure } from "./failures.js";
import { openPeople } from "./people.js";

const FORGOTTEN =
  "If you forget it, whoever runs this server can take it off, in the owner’s view or on the server.";

/**
 * @param {string} label
 * @param {string} name
 */
const pinField = (label, name, required = true) =>
  field(label, name, "", { type: "password", inputMode: "numeric", required, dir: "ltr" });

/** @param {Door} door */
export function askForPin(door) {
  const parts = [
    pinField("PIN", "pin"),
    el("small", {}, FORGOTTEN),
    button("I am someone else", () => openPeople(door)),
  ];
  return ask(door, `${door.accounts.current.name}’s PIN`, parts, "Unlock", async ({ pin }) => {
    const { unlock } = await door.api.call("POST", "/me/unlock", { pin: pin.value });
    door.accounts.amend(door.slot, { unlock });
    door.tab.toDoor();
  });
}

/** @param {Session} session */
export function changePin(session) {
  const has = session.me.pin;
  const parts = [
    el("p", {}, "A browser asks for it when someone switches to you. Your apps do not."),
    has && pinField("Your PIN now", "pin"),
    pinField(has ? "A new PIN, or nothing to have none" : "A PIN of 4 to 12 digits", "new", !has),
    pinField("The same again", "again", !has),
    el("small", {}, FORGOTTEN),
  ];
  return ask(session, "Your PIN", parts, "Save", async (fields) => {
    const body = { pin: fields.pin?.value, new: fields.new.value };
    if (body.new !== fields.again.value)
      throw new Failure("The two are not the same.", "", { param: "again" });
    const { accounts, slot } = session;
    accounts.amend(slot, { pinChanging: Date.now() });
    try {
      const { unlock } = await session.api.call("POST", "/me/pin", body);
      accounts.amend(slot, { pin: Boolean(body.new), unlock: body.new && unlock });
    } finally {
      accounts.amend(slot, { pinChanging: undefined });
    }
    await session.refresh();
  });
}
