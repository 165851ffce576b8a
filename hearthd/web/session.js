// All that belongs to the person who is signed in. Views draw from it, and keep no facts of their own.

/** @import { LocalChats } from "./local-chats.js" */
/** @import { Tab } from "./tab.js" */
/** @import { Me, Model } from "./types.js" */
/** @import { Voice } from "./voice.js" */
import { Client, oneAtATime } from "./api.js";
import { Attachments } from "./attachments.js";
import { Chat, newChatId } from "./chat.js";
import { ChatList } from "./chat-list.js";
import { Connection } from "./connection.js";
import { Drafts } from "./drafts.js";
import { asFailure } from "./failures.js";
import { Outbox } from "./outbox.js";
import { ReadAhead } from "./read-ahead.js";
import { Renderer } from "./renderer.js";
import { Screen } from "./screen.js";
import { TEMPORARY } from "./storage.js";

const PIN_CHANGE_MS = 20_000;
const RULES_MS = 60_000;

export class Session extends Screen {
  /** @type {Model[]} */
  models = [];
  modelsAreKnown = false;
  /** @type {Map<string, Promise<string>>} The addresses of the pictures that have been fetched, by id. */
  pictures = new Map();
  /** @type {Voice | null} */
  voice = null; // It is loaded once the server has a model for speech.
  /** @type {LocalChats | null} */
  localChats = null; // Only where release 1.0 has left something in this browser.
  /** @type {Set<() => void>} */
  #views = new Set();
  #account;
  #localChatsLoaded;
  #isBlank = false; // The chat on show is New chat, and nothing has been sent in it.

  /**
   * @param {Tab} tab
   * @param {Me} me
   */
  constructor(tab, me) {
    super(tab, "session");
    this.me = me;
    this.#account = tab.accounts.current;
    /** Asks again who this is and what they may use. Every change on the server comes in by this. */
    this.refresh = oneAtATime(() => this.#refresh());
    this.refreshModels = oneAtATime(() => this.#refreshModels());
    /** @type {Client} */
    this.api = new Client(() => this.account, this.signal, this.refresh);
    this.chat = new Chat(newChatId(true));
    this.drafts = new Drafts(this);
    this.outbox = new Outbox(this);
    this.attachments = new Attachments(this);
    this.list = new ChatList(this);
    this.#localChatsLoaded = this.#loadLocalChats();
    this.connection = new Connection(this);
    this.readAhead = new ReadAhead(this);
    this.renderer = new Renderer(this);
  }

  start() {
    this.#takeMe(this.me);
    this.navigate();
    this.outbox.deliver();
    this.#followClock();
  }

  /** Another tab may have changed it. It never becomes another person's, or nobody's. */
  get account() {
    return this.accounts.inSlot(this.slot) ?? this.#account;
  }

  get canStore() {
    return this.me.storage.limit !== 0;
  }

  /** @param {string} kind */
  modelsOf(kind) {
    return this.models.filter((model) => model.kind === kind);
  }

  /**
   * @param {() => void} draw Called whenever anything may have changed. It should do little if nothing has.
   * @param {Promise<unknown>} [until]
   */
  watch(draw, until) {
    this.#views.add(draw);
    until?.then(() => this.#views.delete(draw));
  }

  /**
   * For a dialog that shows more of the server than the session holds.
   * @param {() => void} reload Called whenever the server says that something has changed.
   * @param {Promise<unknown>} until
   */
  watchServer(reload, until) {
    let seen = this.me;
    this.watch(() => {
      if (seen === this.me) return;
      seen = this.me;
      reload();
    }, until);
  }

  changed() {
    if (!this.signal.aborted) for (const draw of this.#views) draw();
  }

  /** Opens the chat that the address names. */
  navigate() {
    const wanted = new URLSearchParams(location.hash.slice(1));
    const id = wanted.get("chat");
    const local = wanted.get("local");
    const isStored = id && !id.startsWith(TEMPORARY);
    if ((id && !/^[\w-]{1,64}$/.test(id)) || (isStored && !this.me.key)) return this.goTo("");
    if (wanted.has("handover") && id) return void this.#takeHandover(id);
    if (this.chat.id !== id) this.leaveChat();
    this.notify("error");
    this.notify("gone");
    const isNew = !id && local === null;
    const isTemporary = wanted.has("temporary") || !this.canStore;
    this.#isBlank = isNew && !isTemporary;
    const newId = () => (isTemporary ? newChatId(true) : this.drafts.blankChat());
    this.chat = new Chat(local ?? id ?? newId(), { local: local !== null, isNew });
    this.connection.restart();
    if (local !== null) this.#openLocalChat(this.chat);
    this.changed();
  }

  /** @param {string} fragment */
  goTo(fragment) {
    history.replaceState(null, "", location.pathname + location.search + fragment);
    this.navigate();
  }

  /** For when the first message has been sent. From then on, New chat is another. */
  nameChat() {
    this.#isBlank = false;
    this.drafts.noLongerBlank(this.chat.id);
    history.replaceState(null, "", `#chat=${this.chat.id}`);
  }

  /** A temporary chat ends when it is left. */
  leaveChat() {
    const { id, url, temporary, isEmpty } = this.chat;
    if (!temporary) return;
    const mayBeOnServer =
      !isEmpty || this.outbox.of(id).length || this.drafts.get(id).files.length || this.readAhead.hasRead;
    this.forgetChat(id);
    if (mayBeOnServer)
      this.tab.clientFor(this.account).call("DELETE", url, undefined, { keepalive: true }).catch(asFailure);
  }

  /** @param {string} id */
  forgetChat(id) {
    this.attachments.cancel(id);
    this.outbox.discard(id);
    this.drafts.discard(id);
  }

  /** Another tab may have changed a draft or the outbox. */
  followStorage() {
    if (this.#isBlank && !this.drafts.isBlank(this.chat.id)) this.navigate();
    this.outbox.deliver();
    this.changed();
  }

  async #loadLocalChats() {
    const databases = await indexedDB.databases().catch(() => []);
    if (!databases.some(({ name }) => name === "hearthd") && !this.accounts.disk.get("settings")) return;
    const module = await this.load("local-chats").catch(this.complain);
    this.localChats = module ? new module.LocalChats(this) : null;
    await this.localChats?.read();
  }

  /** @param {Chat} chat */
  async #openLocalChat(chat) {
    await this.api.guard(this.#localChatsLoaded);
    const stored = this.localChats?.find(chat.id);
    if (this.chat !== chat) return;
    if (!stored) return this.goTo("");
    chat.take(stored);
    this.changed();
  }

  /** @param {string} id */
  async #takeHandover(id) {
    history.replaceState(null, "", `#chat=${id}`);
    const reply = await this.api.call("DELETE", "/me/handover").catch(this.complain);
    if (reply?.draft) this.drafts.change(id, reply.draft);
    this.navigate();
  }

  async #refresh() {
    const { unlock } = this.account;
    /** @type {Me} */
    let me;
    try {
      me = await this.api.persist(() => this.api.call("GET", "/me"));
    } catch (error) {
      const failure = asFailure(error);
      return failure.code === "key" ? this.tab.toDoor(failure) : this.complain(failure);
    }
    const { unlock: unlockNow, pinChanging = 0 } = this.account;
    if (me.locked && (unlockNow !== unlock || Date.now() - pinChanging < PIN_CHANGE_MS)) {
      // This browser has set the PIN itself, and its token has only just come or is on its way.
      return void this.after(200, this.refresh);
    }
    if (me.locked) return this.tab.lock();
    const hasOtherChats = me.id !== this.me.id || (me.storage.limit !== 0) !== this.canStore;
    if (hasOtherChats) return this.tab.toDoor();
    this.#takeMe(me);
    this.changed();
    this.refreshModels();
  }

  /** @param {Me} me */
  #takeMe(me) {
    this.me = me;
    this.accounts.amend(this.slot, { name: me.name, admin: me.admin });
    if (!me.pin && !this.account.pinChanging) this.accounts.amend(this.slot, { pin: false, unlock: "" });
  }

  /** While the server's first model loads, chats can be read already. */
  async #refreshModels() {
    try {
      this.models = (await this.api.persist(() => this.api.call("GET", "/v1/models"))).data;
      this.modelsAreKnown = true;
      this.notify("loading");
      this.changed();
    } catch (error) {
      if (asFailure(error).code !== "loading") return;
      await this.api.call("GET", "/health").catch(({ message }) => this.notify("loading", message));
      await this.api.pause(1);
      this.refreshModels();
    }
  }

  /** A person's hours and their share of the day change with the time, of which the server says nothing. */
  #followClock() {
    this.after(RULES_MS, () => {
      this.refreshRules();
      this.#followClock();
    });
  }

  refreshRules() {
    const hasRules = this.me.hours.length || this.me.left_today !== null;
    if (hasRules && this.connection.isLive) this.refresh();
  }
}
