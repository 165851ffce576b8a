// Small values in this browser's storage.

const PREFIX = "hearthd.";

/** One of the browser's storage areas. What the browser will not keep lasts until the page closes. */
export class Area {
  /** @type {Map<string, string>} */
  #unsaved = new Map();
  #name;
  hasFailed = false;

  /** @param {"localStorage" | "sessionStorage" | null} name With null, nothing reaches the disk. */
  constructor(name) {
    this.#name = name;
  }

  /** Merely naming an area throws where site data is blocked. */
  get #storage() {
    try {
      return this.#name && window[this.#name];
    } catch {
      this.hasFailed = true;
      return null;
    }
  }

  /** @param {string} name */
  get(name) {
    return JSON.parse(this.#unsaved.get(name) ?? this.#storage?.getItem(PREFIX + name) ?? "null");
  }

  /**
   * @param {string} name
   * @param {unknown} value Null removes it.
   */
  set(name, value) {
    this.#unsaved.delete(name);
    const storage = this.#storage;
    if (value === null) return storage?.removeItem(PREFIX + name);
    const text = JSON.stringify(value);
    if (!storage) return void this.#unsaved.set(name, text);
    try {
      storage.setItem(PREFIX + name, text);
    } catch {
      this.hasFailed = true; // It is full.
      this.#unsaved.set(name, text);
    }
  }

  /** @param {string} start */
  names(start) {
    const saved = Object.keys(this.#storage ?? {}).filter((name) => name.startsWith(PREFIX));
    const names = new Set([...saved.map((name) => name.slice(PREFIX.length)), ...this.#unsaved.keys()]);
    return [...names].filter((name) => name.startsWith(start));
  }

  /** @param {string} start */
  removeAll(start) {
    for (const name of this.names(start)) this.set(name, null);
  }
}

export const TEMPORARY = "temp-"; // Begins the id of a temporary chat.

/** One person's values of one kind. Each name begins with a chat's id. All their tabs share them. */
export class PersonalValues {
  #memory = new Area(null); // For temporary chats.
  #disk;
  #prefix;
  #signal;

  /**
   * @param {Area} disk
   * @param {string} prefix
   * @param {AbortSignal} signal Once it has aborted nothing is written, so a late reply leaves no trace.
   */
  constructor(disk, prefix, signal) {
    this.#disk = disk;
    this.#prefix = prefix;
    this.#signal = signal;
  }

  /** @param {string} name */
  #area(name) {
    return name.startsWith(TEMPORARY) ? this.#memory : this.#disk;
  }

  /** @param {string} name */
  get(name) {
    return this.#area(name).get(this.#prefix + name);
  }

  /**
   * @param {string} name
   * @param {unknown} value
   */
  set(name, value) {
    if (!this.#signal.aborted) this.#area(name).set(this.#prefix + name, value);
  }

  names() {
    const names = [...this.#disk.names(this.#prefix), ...this.#memory.names(this.#prefix)];
    return names.map((name) => name.slice(this.#prefix.length));
  }
}

/** crypto.randomUUID is missing over plain HTTP. */
export function newId(bytes = 8) {
  const random = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(random, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
