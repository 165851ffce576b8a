// Decides who this tab is for. Every way of leaving ends the screen on show and goes back to the door.

/** @import { Failure } from "./failures.js" */
/** @import { Link } from "./sign-ins.js" */
/** @import { Account, Me } from "./types.js" */
import { Accounts, isLocked } from "./accounts.js";
import { Client } from "./api.js";
import { button } from "./dom.js";
import { Door } from "./door.js";
import { asFailure } from "./failures.js";
import { takeLink, tellOfSignOuts, tradeKey } from "./sign-ins.js";
import { Session } from "./session.js";
import { showSession } from "./views.js";

export class Tab {
  accounts = new Accounts();
  /** @type {Door | Session | null} */
  #screen = null;
  /** @type {{ link: Link, failure: Failure } | null} */
  #failedLink = null;
  signal = new AbortController().signal; // For work that outlasts every screen. It never aborts.

  start() {
    for (const type of ["focus", "pointerdown", "keydown"])
      addEventListener(type, () => this.accounts.lockOthers());
    addEventListener("storage", () => this.#followOtherTabs());
    document.addEventListener("visibilitychange", () => this.#followOtherTabs());
    addEventListener("online", () => tellOfSignOuts(this));
    addEventListener("hashchange", ({ oldURL }) => {
      const link = takeLink();
      if (link && !link.isHandover) history.replaceState(null, "", oldURL);
      if (link) this.#follow(link);
      else if (this.#screen instanceof Session) this.#screen.navigate();
    });
    // Back may bring the page out of the browser's memory as it was. It must hold nobody then.
    addEventListener("pagehide", () => this.#end());
    addEventListener("pageshow", ({ persisted }) => persisted && this.toDoor());
    const link = takeLink();
    if (link) this.#follow(link);
    else this.toDoor();
    for (const account of this.accounts.all)
      if (account.slot !== this.accounts.current.slot) tradeKey(this, account);
  }

  /** @param {Failure} [refusal] */
  toDoor(refusal) {
    // Another tab may have signed that person out while their refusal was on its way.
    const isStillTheirs = this.#screen?.slot === this.accounts.current.slot;
    this.#newDoor().open(isStillTheirs ? refusal : undefined);
    tellOfSignOuts(this);
  }

  #newDoor() {
    this.#end();
    this.accounts.lockOthers();
    const door = new Door(this);
    this.#show(door);
    return door;
  }

  /**
   * A session goes on meanwhile, since the link may fail or be declined.
   * @param {Link} link
   */
  async #follow(link) {
    this.#failedLink = null;
    const screen = this.#screen instanceof Session ? this.#screen : this.#newDoor();
    screen.notify("link");
    try {
      const { followLink } = await screen.load("links");
      await followLink(screen, link);
    } catch (error) {
      this.#failedLink = { link, failure: asFailure(error) };
    }
    if (screen.signal.aborted) return;
    if (screen instanceof Door) this.toDoor();
    else this.#show(screen);
  }

  /**
   * For the door, once the server has said who this is.
   * @param {Me} me
   */
  enter(me) {
    this.#end();
    const session = new Session(this, me);
    this.#show(session);
    showSession(session);
    session.start();
  }

  /** @param {string} slot */
  switchTo(slot) {
    this.#failedLink = null;
    if (slot !== this.accounts.current.slot) this.#leave();
    this.accounts.choose(slot);
    this.toDoor();
  }

  lock() {
    this.#leave();
    this.accounts.lock(this.accounts.current.slot);
    this.toDoor();
  }

  /** @param {Account} account */
  signOut(account) {
    if (account.slot === this.accounts.current.slot) this.#leave();
    this.accounts.remove(account);
    this.toDoor();
  }

  /**
   * For a request that must outlast the screen that makes it.
   * @param {Account} account
   */
  clientFor(account) {
    return new Client(() => account, this.signal);
  }

  #leave() {
    if (this.#screen instanceof Session) {
      this.#screen.leaveChat();
      history.replaceState(null, "", location.pathname + location.search);
    }
    this.#end();
  }

  #end() {
    this.#screen?.end();
    this.#screen = null;
  }

  /** @param {Door | Session} screen */
  #show(screen) {
    this.#screen = screen;
    if (!this.#failedLink) return;
    const { link, failure } = this.#failedLink;
    const dismiss = () => {
      this.#failedLink = null;
      screen.notify("link");
    };
    const mayPass = failure.code === "network";
    const action = mayPass ? button("Try again", () => this.#follow(link)) : button("Dismiss", dismiss);
    screen.notify("link", failure.message, action);
  }

  #followOtherTabs() {
    const screen = this.#screen;
    const account = this.accounts.current;
    if (screen instanceof Door) {
      if (screen.isOutdated) this.toDoor();
    } else if (screen && (account.slot !== screen.slot || isLocked(account))) {
      this.#leave();
      this.toDoor();
    } else {
      screen?.followStorage();
    }
  }
}
