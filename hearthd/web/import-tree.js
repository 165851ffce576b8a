// Builds hearthd's tree of messages from another program's, in which one answer may take several nodes.

import { paragraphs } from "./import-text.js";

/** @typedef {string | (() => Promise<Blob> | string)} FileData Base64, or a function that fetches it. */
/** @typedef {{ name: string, picture?: boolean, data: FileData }} Attachment */
/**
 * @typedef {object} Step What one node adds to a chat.
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning]
 * @property {Attachment[]} [files]
 * @property {string} [model]
 * @property {number} [created]
 * @property {string} [state]
 * @property {string} [error]
 */
/** @typedef {Step & { id: string, parent: string | null }} Message */
/** @typedef {{ id: string, title: string, messages: Message[] }} Chat */
/** @typedef {{ id: string, parent: string | null }} TreeNode */

/**
 * Exports give times in seconds or in milliseconds. Anything else becomes 0.
 * @param {number} time
 */
export function milliseconds(time) {
  if (!(time > 0 && time < 1e14)) return 0;
  return Math.round(time < 1e11 ? time * 1000 : time);
}

/**
 * Puts each node after its parent. One whose parent is missing, or that closes a loop, becomes a root.
 * @template {TreeNode} Node
 * @param {Node[]} nodes
 */
export function parentsFirst(nodes) {
  const unplaced = new Map(nodes.map((node) => [node.id, node]));
  /** @type {Map<string | null, Node>} */
  const placed = new Map();
  for (const { id } of nodes) {
    const ancestry = [];
    for (let node = unplaced.get(id); node; node = unplaced.get(node.parent ?? "")) {
      unplaced.delete(node.id);
      ancestry.push(node);
    }
    for (const node of ancestry.reverse())
      placed.set(node.id, { ...node, parent: placed.has(node.parent) ? node.parent : null });
  }
  return [...placed.values()];
}

/** @param {Step} step */
const isEmpty = ({ content, reasoning, files, error }) => !(content || reasoning || files?.length || error);

/**
 * @param {Message | undefined} answer Its earlier steps.
 * @param {Message} step
 * @returns {Message}
 */
const extended = (answer, step) => ({
  ...answer,
  ...step,
  model: step.model || answer?.model,
  content: paragraphs(answer?.content, step.content),
  reasoning: paragraphs(answer?.reasoning, step.reasoning),
  files: [...(answer?.files ?? []), ...(step.files ?? [])],
});

/**
 * An answer's steps become one message, which has the id of the last.
 * @param {(TreeNode & { step: Step | null })[]} nodes As `parentsFirst` gives them.
 * @param {string} current The id of the node on show.
 */
export function buildTree(nodes, current) {
  /** @type {Map<string | null, typeof nodes>} */
  const children = new Map([[null, []]]);
  for (const node of nodes) {
    children.set(node.id, []);
    children.get(node.parent)?.push(node);
  }
  // The walk takes from the end of its stack, so the oldest branch is stored first.
  const newestFirst = (/** @type {string | null} */ id) =>
    (children.get(id) ?? []).sort((a, b) => (b.step?.created ?? 0) - (a.step?.created ?? 0));

  /** @type {Map<string, Message>} */
  const messages = new Map();
  /** @type {{ node: (typeof nodes)[number], question: string | null, answer?: Message }[]} */
  const pending = newestFirst(null).map((node) => ({ node, question: null }));
  let leaf = "";
  for (let next = pending.pop(); next; next = pending.pop()) {
    const { id, step } = next.node;
    let { question, answer } = next;
    if (step?.role === "user") {
      if (answer) messages.set(answer.id, answer);
      messages.set(id, { ...step, id, parent: answer?.id ?? question });
      question = id;
      answer = undefined;
    } else if (step && !isEmpty(step)) {
      answer = extended(answer, { ...step, id, parent: question });
    }
    const below = newestFirst(id);
    if (answer && (id === current || !below.length)) messages.set(answer.id, answer);
    if (id === current) leaf = answer?.id ?? question ?? "";
    for (const node of below) pending.push({ node, question, answer });
  }
  return { messages: [...messages.values()], leaf };
}
