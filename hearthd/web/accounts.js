// Who has signed in on this browser, and whose tab this is.

/** @import { Account } from "./types.js" */
import { Area, newId } from "./storage.js";

/** @typedef {{ server: string, browser: string }} SignOut */
/** @typedef {{ version: 1, list: Account[], last: string | null, signOuts?: SignOut[] }} Stored */

const NOBODY = "nobody";

const folder = (/** @type {string} */ url) => new URL(".", url).href.slice(0, -1);

// hearthd serves the scripts one folder below the page. A static host has them beside it.
export const HOME = folder(import.meta.url) === folder(location.href) ? "" : folder(location.href);

export const isLoopback = (/** @type {string} */ url) =>
  /^https?:\/\/(localhost|127\.[\d.]+|\[::1\])([:/]|$)/.test(url);

export const isLocked = (/** @type {Account} */ account) => Boolean(account.pin && !account.unlock);

/** Every read goes to the storage, since any tab may change it. */
export class Accounts {
  disk = new Area("localStorage");
  #tab = new Area("sessionStorage");

  constructor() {
    this.#adoptOldKeys();
    this.#adoptOldDrafts();
    this.#tab.set("account", this.#tab.get("account") ?? this.#read().last ?? NOBODY);
  }

  /** @returns {Stored} */
  #read() {
    return this.disk.get("accounts") ?? { version: 1, list: [], last: null };
  }

  /** @param {Partial<Stored>} changes */
  #write(changes) {
    this.disk.set("accounts", { ...this.#read(), ...changes });
  }

  get all() {
    return this.#read().list;
  }

  /**
   * This tab's. With no key, a trusted network may still let the browser in.
   * @returns {Account}
   */
  get current() {
    return this.inSlot(this.#tab.get("account")) ?? { slot: NOBODY, server: HOME, key: "" };
  }

  /** @param {string} slot */
  inSlot(slot) {
    return this.all.find((account) => account.slot === slot);
  }

  /**
   * @param {string} slot
   * @param {Partial<Account>} changes
   */
  amend(slot, changes) {
    const before = this.inSlot(slot);
    const after = before && { ...before, ...changes };
    if (!after || JSON.stringify(after) === JSON.stringify(before)) return;
    this.#write({ list: this.all.map((account) => (account.slot === slot ? after : account)) });
  }

  /**
   * A person's new sign-in takes the place of their old one. It is filed with its server's address, so no
   * change of server can take a key along.
   * @param {Omit<Account, "slot">} fresh
   */
  add(fresh) {
    const old = this.all.find(
      ({ server, person, key }) => server === fresh.server && (person === fresh.person || key === fresh.key),
    );
    const slot = old?.slot ?? newId();
    if (old && old.browser !== fresh.browser) this.#noteSignOut(old);
    this.#write({ list: [...this.all.filter((account) => account.slot !== slot), { ...fresh, slot }] });
    return slot;
  }

  /** @param {string} slot */
  choose(slot) {
    this.#tab.set("account", slot);
    this.#write({ last: slot });
  }

  /** @param {Account} account */
  remove(account) {
    this.#noteSignOut(account);
    this.#write({ list: this.all.filter(({ slot }) => slot !== account.slot), last: null });
    this.forgetDrafts(account.slot);
    this.forgetOutbox(account.slot);
  }

  /**
   * What was sent stays in the outbox, and goes once the person is back.
   * @param {string} slot
   */
  lock(slot) {
    this.amend(slot, { pin: true, unlock: "" });
    this.forgetDrafts(slot);
  }

  /** Whenever one person is at this browser, the others must give their PINs again. */
  lockOthers() {
    const present = this.current.slot;
    for (const { slot, pin, unlock } of this.all) if (pin && unlock && slot !== present) this.lock(slot);
  }

  /** @param {string} slot */
  forgetDrafts(slot) {
    this.disk.removeAll(`draft.${slot}.`);
  }

  /** @param {string} slot */
  forgetOutbox(slot) {
    this.disk.removeAll(`outbox.${slot}.`);
  }

  /** @param {string} slot */
  unsentMessages(slot) {
    return this.disk.names(`outbox.${slot}.`).filter((name) => this.disk.get(name).body.question).length;
  }

  /** Sign-outs that their servers have not been told of yet. */
  get signOuts() {
    return this.#read().signOuts ?? [];
  }

  /** @param {SignOut} told */
  forgetSignOut(told) {
    this.#write({ signOuts: this.signOuts.filter(({ browser }) => browser !== told.browser) });
  }

  /** @param {Account} account */
  #noteSignOut({ server, browser }) {
    if (browser) this.#write({ signOuts: [...this.signOuts, { server, browser }] });
  }

  /** Release 1.0 kept one key for each server among its settings. */
  #adoptOldKeys() {
    const old = this.disk.get("settings");
    if (!Object.keys(old?.keys ?? {}).length) return;
    const chosen = old.server || HOME;
    const adopted = Object.entries(old.keys)
      .filter(([server, key]) => key || server === chosen)
      .map(([server, key]) => ({ slot: newId(), server, key, name: "" }));
    const last = adopted.find(({ server }) => server === chosen)?.slot ?? null;
    this.#write({ list: [...this.all, ...adopted], last });
    if (!this.disk.hasFailed) this.disk.set("settings", { ...old, keys: {} });
  }

  /** Releases 1.1 and 1.2 kept drafts in the tab's own storage, and an edit apart from its chat's draft. */
  #adoptOldDrafts() {
    for (const name of this.#tab.names("draft.")) {
      const [, slot, , ofSwitch] = name.split(".");
      if (this.inSlot(slot) && !ofSwitch) this.disk.set(name, this.#tab.get(name));
      this.#tab.set(name, null);
    }
    for (const name of this.disk.names("draft.")) {
      const [, slot, kind, chat, id] = name.split(".");
      if (kind !== "edit" || !chat) continue;
      const draftName = `draft.${slot}.${chat}`;
      this.disk.set(draftName, { ...this.disk.get(draftName), edit: { id, content: this.disk.get(name) } });
      this.disk.set(name, null);
    }
  }
}

/**
 * The base URL in whatever was pasted, or null. Empty text means this page's own server.
 * @param {string} pasted
 */
export function parseServer(pasted) {
  const text = pasted.trim();
  if (!text) return HOME;
  const address = text.includes("://") ? text : `http://${text}`;
  if (!URL.canParse(address)) return null;
  const url = new URL(address);
  if (!/^https?:$/.test(url.protocol) || url.username || url.password || url.host.includes("%")) return null;
  return url.origin + url.pathname.replace(/(\/v1)?(\/chat\/completions)?\/*$/, "");
}
