// Finds the lists of chats, and the attachments, in ChatGPT's zip.

import { unzip } from "./import-files.js";

/** @typedef {{ name: string, size: number, open: () => Promise<ReadableStream> }} Member */

const LIST = /(^|\/)conversations(-\d+)?\.json$/; // A large export has several.
const ASSET_NAMES = /(^|\/)conversation_asset_file_names\.json$/;
const ASSET_ID = /(?:^|\/)(file[-_][A-Za-z0-9]+)[^/]*$/;
// Folders, the zip's own index, the same chats as a web page, and what macOS adds to a zip.
const NOTHING_NEW = /\/$|(^|\/)(export_manifest\.json|chat\.html|__MACOSX\/.*)$/;

const baseName = (/** @type {string} */ path) => path.slice(path.lastIndexOf("/") + 1);

/** @param {Member} member */
const contentOf = async (member) => new Response(await member.open()).blob();

export class Archive {
  /** @type {Map<string | undefined, Member>} */
  #assets = new Map();
  /** @type {Set<Member>} */
  #unclaimed = new Set();
  #realNames;

  /**
   * @param {Member[]} members
   * @param {Map<string, string>} realNames Newer exports store every attachment as ID.dat.
   */
  constructor(members, realNames) {
    this.lists = members.filter(({ name }) => LIST.test(name));
    this.#realNames = realNames;
    for (const member of members) {
      if ([LIST, ASSET_NAMES, NOTHING_NEW].some((pattern) => pattern.test(member.name))) continue;
      const id = member.name.match(ASSET_ID)?.[1];
      if (id) this.#assets.set(id, member);
      this.#unclaimed.add(member);
    }
  }

  /** @param {Member} member */
  #nameOf(member) {
    const stored = baseName(member.name);
    return this.#realNames.get(stored) ?? stored;
  }

  /**
   * The attachment with this id, if the zip holds it.
   * @param {string} id
   */
  claim(id) {
    const member = this.#assets.get(id);
    if (!member) return undefined;
    this.#unclaimed.delete(member);
    return { name: this.#nameOf(member), size: member.size, data: () => contentOf(member) };
  }

  /** The names of the files that no message has asked for. */
  unclaimed() {
    return [...this.#unclaimed].map((member) => this.#nameOf(member));
  }
}

/**
 * OpenAI's privacy portal wraps the export, in one or more zips, in another zip.
 * @param {Member[]} members
 */
async function unwrapped(members) {
  if (members.some(({ name }) => LIST.test(name))) return members;
  const groups = [];
  for (const member of members) {
    const inner = /\.zip$/i.test(member.name) ? await unzip(await contentOf(member)) : null;
    groups.push(inner ?? [member]);
  }
  return groups.flat();
}

/**
 * Null if the file is no zip.
 * @param {Blob} file
 */
export async function openArchive(file) {
  const outer = await unzip(file);
  if (!outer) return null;
  const members = await unwrapped(outer);
  const realNames = new Map();
  for (const member of members.filter(({ name }) => ASSET_NAMES.test(name))) {
    const names = await new Response(await member.open()).json();
    for (const [stored, real] of Object.entries(names))
      if (real && typeof real === "string") realNames.set(baseName(stored), baseName(real));
  }
  return new Archive(members, realNames);
}
