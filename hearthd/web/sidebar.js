// The list of chats: search, rename and delete. On a narrow screen it is a drawer.

/** @import { Session } from "./session.js" */
import { confirm } from "./dialogs.js";
import { button, el, iconButton, isComposing } from "./dom.js";
import { openShare } from "./share.js";

/**
 * @typedef {object} Row
 * @property {string} id
 * @property {string} title
 * @property {string} heading
 * @property {"stored" | "unsent" | "local"} kind
 * @property {boolean} [pinned]
 */

const FIRST_ROWS = 100;
const MORE_ROWS = 1000;
const DAY_MS = 86_400_000;

const addressOf = (/** @type {Row} */ { kind, id }) =>
  `#${kind === "local" ? "local" : "chat"}=${encodeURIComponent(id)}`;

export class Sidebar {
  #session;
  #list;
  #narrow = matchMedia("(max-width: 800px)");
  #months = new Intl.DateTimeFormat(undefined, { month: "long", year: "numeric" });
  #mostRows = FIRST_ROWS;
  #isOpen = false;
  #isRenaming = false;
  /** @type {unknown[]} */
  #drawnFrom = [];
  #drawnRows = "";

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
    this.#list = session.find("#chats");
    const nav = session.find("#sidebar");
    session.find("#menu").onclick = () => {
      this.#setOpen(!this.#isOpen);
      if (this.#narrow.matches) session.find("#sidebar a").focus();
    };
    session.find("#scrim").onclick = () => this.#closeDrawer();
    nav.onclick = ({ target }) => {
      if (target instanceof Element && target.closest("a, button.row[id]")) this.#closeDrawer();
    };
    nav.onkeydown = ({ key }) => {
      if (key === "Escape") this.#closeDrawer();
    };
    /** @type {HTMLInputElement} */
    const search = session.find("#search");
    search.oninput = () => session.list.search(search.value);
    search.onkeydown = async (event) => {
      if (event.key !== "Enter" || isComposing(event)) return;
      await session.list.search(search.value);
      this.#list.querySelector("a")?.click();
    };
    session.listen(this.#narrow, "change", () => this.#setOpen(!this.#narrow.matches));
    this.#setOpen(!this.#narrow.matches);
  }

  openSearch() {
    this.#setOpen(true);
    this.#session.find("#search").focus();
  }

  draw() {
    const { chat, list, localChats, outbox } = this.#session;
    const unsent = list.unsent();
    const changes = outbox.all.filter(({ kind }) => kind === "change");
    const local = localChats?.matching(list.query) ?? [];
    const small = JSON.stringify([unsent, changes, local.map(({ id }) => id), list.hasFailed, list.answered]);
    const facts = [list.stored, chat, this.#mostRows, list.hasFailed && list.query, small];
    if (this.#isRenaming || facts.every((fact, at) => fact === this.#drawnFrom[at])) return;
    this.#drawnFrom = facts;
    const isOutOfReach = list.hasFailed && list.answered !== list.query && Boolean(list.query);
    const stored = isOutOfReach ? [] : this.#storedRows();
    /** @type {Row[]} */
    const rows = [
      ...unsent.map((each) => ({ ...each, heading: "Not sent", kind: /** @type {const} */ ("unsent") })),
      ...stored,
      ...local.map(({ id, title }) => ({
        id,
        title,
        heading: "Only in this browser",
        kind: /** @type {const} */ ("local"),
      })),
    ];
    const note = isOutOfReach
      ? "Your chats cannot be searched while the server is out of reach."
      : !rows.length && this.#emptyNote();
    const hasMore = !isOutOfReach && list.stored.length > stored.length;
    // Every answer changes the list, and must not move the focus for nothing.
    const described = JSON.stringify([rows, note, hasMore]);
    if (described !== this.#drawnRows) this.#fill(rows, note, hasMore ? stored.at(-1) : undefined);
    this.#drawnRows = described;
    const current = `#${chat.local ? "local" : "chat"}=${encodeURIComponent(chat.id)}`;
    this.#list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    this.#linkTo(current)?.setAttribute("aria-current", "page");
  }

  #emptyNote() {
    const { list, canStore } = this.#session;
    if (list.answered === null) return "";
    if (list.query.trim()) return "No chat matches.";
    return canStore ? "Your chats will appear here." : "Chats are not kept for you.";
  }

  /** @returns {Row[]} */
  #storedRows() {
    const { list, outbox } = this.#session;
    const changed = new Set(outbox.all.map(({ chat }) => chat));
    const chats = list.stored.map((chat) =>
      changed.has(chat.id) ? { ...chat, ...outbox.changesTo(chat.id) } : chat,
    );
    chats.sort((a, b) => Number(b.pinned) - Number(a.pinned));
    return chats.slice(0, this.#mostRows).map(({ id, title, pinned, updated }) => {
      const heading = pinned ? "Pinned" : this.#period(updated);
      return { id, title, pinned, heading, kind: "stored" };
    });
  }

  /** @param {number} time */
  #period(time) {
    const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY_MS);
    if (days <= 0) return "Today";
    if (days === 1) return "Yesterday";
    return days <= 7 ? "Previous 7 days" : this.#months.format(time);
  }

  /**
   * @param {Row[]} rows
   * @param {string | false} note
   * @param {Row} [beforeOlder] The row that Show older chats follows.
   */
  #fill(rows, note, beforeOlder) {
    const focused = this.#list.querySelector("a:focus")?.getAttribute("href");
    const showOlder = () => {
      this.#mostRows += MORE_ROWS;
      this.draw();
    };
    const nodes = note ? [el("p", {}, note)] : [];
    for (const [at, row] of rows.entries()) {
      if (row.heading !== rows[at - 1]?.heading) {
        const move = row.kind === "local" && button("Move…", () => this.#session.localChats?.openMove());
        nodes.push(el("h2", {}, row.heading, move));
      }
      nodes.push(this.#rowView(row));
      if (row === beforeOlder) nodes.push(button("Show older chats", showOlder, "row"));
    }
    this.#list.replaceChildren(...nodes);
    if (focused) this.#linkTo(focused)?.focus();
  }

  /**
   * @param {string} address
   * @returns {HTMLElement | null}
   */
  #linkTo(address) {
    return this.#list.querySelector(`a[href="${address}"]`);
  }

  /** @param {Row} row */
  #rowView(row) {
    const link = el("a", { href: addressOf(row), title: row.title, dir: "auto" }, row.title);
    const isStored = row.kind === "stored";
    return el(
      "div",
      { className: "chat" },
      link,
      isStored && iconButton("edit", "Rename", () => this.#rename(row, link)),
      isStored && iconButton("more", "Pin or share", () => openShare(this.#session, row)),
      iconButton("delete", "Delete", () => this.#remove(row)),
    );
  }

  /**
   * @param {Row} row
   * @param {HTMLElement} link
   */
  #rename({ id, title }, link) {
    const input = el("input", { value: title, maxLength: 200, ariaLabel: "Chat name", dir: "auto" });
    input.onkeydown = (/** @type {KeyboardEvent} */ event) => {
      if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
      event.stopPropagation();
      event.preventDefault();
      if (event.key === "Escape") input.value = title;
      link.focus();
    };
    input.onblur = () => {
      const wanted = input.value.trim();
      if (wanted && wanted !== title) this.#session.outbox.change(id, "title", wanted);
      // By then the focus has moved on, and the new list can keep it.
      this.#session.after(0, () => {
        input.remove();
        this.#isRenaming = false;
        this.draw();
      });
    };
    this.#isRenaming = true;
    link.before(input);
    input.focus();
    input.select();
  }

  /** @param {Row} row */
  #remove(row) {
    const session = this.#session;
    const where = row.kind === "stored" ? ", on all your devices" : "";
    const typed = where && session.drafts.hasText(row.id) ? " So will what you have typed in it." : "";
    const text = `“${row.title}” will be gone for good${where}.${typed}`;
    confirm(session, "Delete this chat?", text, "Delete", async () => {
      if (row.kind === "local") await session.localChats?.remove(row.id);
      if (row.kind === "stored")
        await session.api.call("DELETE", `/chats/${row.id}`, undefined, { seconds: 120 });
      session.forgetChat(row.id);
      if (location.hash === addressOf(row)) session.goTo("");
      session.changed();
    });
  }

  /** @param {boolean} isOpen */
  #setOpen(isOpen) {
    const session = this.#session;
    const isDrawer = this.#narrow.matches;
    this.#isOpen = isOpen;
    session.root.classList.toggle("drawer", isOpen && isDrawer);
    session.root.classList.toggle("collapsed", !isOpen && !isDrawer);
    session.find("main").inert = isOpen && isDrawer;
    session.find("#menu").ariaExpanded = String(isOpen);
  }

  #closeDrawer() {
    if (!this.#isOpen || !this.#narrow.matches) return;
    this.#setOpen(false);
    this.#session.find("#menu").focus();
  }
}
