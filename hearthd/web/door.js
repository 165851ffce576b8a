// What a tab shows until the server has said who is there: it asks for PINs and explains refusals.

/** @import { Failure } from "./failures.js" */
/** @import { Tab } from "./tab.js" */
/** @import { Account, Me } from "./types.js" */
import { isLocked } from "./accounts.js";
import { Client } from "./api.js";
import { ask, FORGOTTEN_PIN, pinField } from "./dialogs.js";
import { button, counted, el } from "./dom.js";
import { asFailure, notHearthd } from "./failures.js";
import { tradeKey } from "./sign-ins.js";
import { openPeople, showPerson } from "./people.js";
import { Screen } from "./screen.js";

const summary = (/** @type {Account} */ account) =>
  `${account.slot} ${isLocked(account)} ${account.invitation}`;

export class Door extends Screen {
  api = new Client(() => this.accounts.current, this.signal);
  #triedWith = "";

  /** @param {Tab} tab */
  constructor(tab) {
    super(tab, "door");
    this.find("#person").onclick = () => openPeople(this);
  }

  /** Whether another tab has signed this person in or out, or unlocked them. */
  get isOutdated() {
    return Boolean(this.#triedWith) && this.#triedWith !== summary(this.accounts.current);
  }

  /**
   * @param {Failure} [refusal] What the server has just said. Asking again would get this address throttled.
   */
  async open(refusal) {
    this.#triedWith = summary(this.accounts.current);
    if (refusal) return this.#explain(refusal);
    for (let failures = 0; ; failures++) {
      try {
        return await this.#admit(await whoIsThis(this.api, this.accounts.current.server));
      } catch (error) {
        const failure = asFailure(error);
        if (["key", "address"].includes(failure.code)) return this.#explain(failure);
        // One failure is often only a blink.
        if (failures) this.#wait(`${failure.message} Trying again…`);
        await this.api.pause(Math.min(0.3 + failures, 5));
      }
    }
  }

  /** @param {Me} me */
  async #admit(me) {
    const account = this.accounts.current;
    if (account.person && account.person !== me.id) {
      // The key has been given to someone else.
      this.accounts.forgetDrafts(this.slot);
      this.accounts.forgetOutbox(this.slot);
    }
    this.accounts.amend(this.slot, { person: me.id, name: me.name });
    await this.api.guard(tradeKey(this.tab, account));
    if (this.isOutdated) return this.tab.toDoor();
    if (!me.locked) return this.tab.enter(me);
    this.accounts.lock(this.slot);
    this.#triedWith = summary(this.accounts.current);
    this.#wait(
      "Enter your PIN to go on.",
      button("Unlock", () => this.#askForPin()),
    );
    this.#askForPin();
  }

  #askForPin() {
    const someoneElse = button("I am someone else", () => openPeople(this));
    const parts = [pinField("PIN", "pin"), el("small", {}, FORGOTTEN_PIN), someoneElse];
    ask(this, `${this.accounts.current.name}’s PIN`, parts, "Unlock", async ({ pin }) => {
      const { unlock } = await this.api.call("POST", "/me/unlock", { pin: pin.value });
      this.accounts.amend(this.slot, { unlock });
      this.tab.toDoor();
    });
  }

  /** @param {Failure} failure */
  #explain(failure) {
    if (failure.code === "key") this.accounts.forgetDrafts(this.slot);
    // After any other refusal the same person may come back with a new link, and the messages then go.
    const isForGood = ["revoked", "signed_out"].includes(failure.keyState);
    const lost = isForGood ? this.accounts.unsentMessages(this.slot) : 0;
    if (isForGood) this.accounts.forgetOutbox(this.slot);
    const text = failure.message + (lost ? ` This browser could not send ${counted(lost, "message")}.` : "");
    this.#wait(
      text,
      button("Sign in", () => openPeople(this), "primary"),
    );
    this.find("#person").hidden = !this.accounts.all.length; // With nobody here, it would say the same.
  }

  /**
   * @param {string} text
   * @param {HTMLElement[]} buttons
   */
  #wait(text, ...buttons) {
    this.notify("connection", text, ...buttons);
    this.find("#person").hidden = false;
    showPerson(this, this.accounts.current.key ? this.accounts.current.name : "Sign in");
  }
}

/**
 * @param {Client} api
 * @param {string} server
 * @returns {Promise<Me>}
 */
async function whoIsThis(api, server) {
  const me = await api.call("GET", "/me");
  if (typeof me?.id !== "string") throw notHearthd(server);
  return me;
}
