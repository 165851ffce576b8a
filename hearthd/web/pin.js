// Setting a PIN. It buys a token, without which this browser's sign-in does nothing.

/** @import { Session } from "./session.js" */
import { ask, FORGOTTEN_PIN, pinField } from "./dialogs.js";
import { el } from "./dom.js";
import { Failure } from "./failures.js";

/** @param {Session} session */
export function changePin(session) {
  const has = session.me.pin;
  const parts = [
    el("p", {}, "A browser asks for it when someone switches to you. Your apps do not."),
    has && pinField("Your PIN now", "pin"),
    pinField(has ? "A new PIN, or nothing to have none" : "A PIN of 4 to 12 digits", "new", !has),
    pinField("The same again", "again", !has),
    el("small", {}, FORGOTTEN_PIN),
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
