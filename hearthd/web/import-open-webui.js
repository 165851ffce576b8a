// Turns one of Open WebUI's chats into one of hearthd's.

import { MOST_BYTES } from "./files.js";
import { codeBlock, isWebAddress, link, listOf, paragraphs, textIn } from "./import-text.js";
import { buildTree, milliseconds, parentsFirst } from "./import-tree.js";

/** @typedef {import("./import-report.js").Report} Report */
/** @typedef {import("./import-tree.js").Attachment} Attachment */
/** @typedef {import("./import-tree.js").Step} Step */
/** @typedef {{ content?: string, reasoning?: string }} Piece Of an answer. */

const DETAILS =
  /<details type="(\w+)"((?:"[^"]*"|[^">])*)>\s*(?:<summary>([^<]*)<\/summary>)?(.*?)<\/details>\s*/gs;
const CODE_STEP = "open_webui:code_interpreter";
// Newer versions write each step twice: in `output`, and as a <details> element in `content`.
const STEP_OF_DETAILS = { reasoning: "reasoning", tool_calls: "function_call", code_interpreter: CODE_STEP };
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'", "&amp;": "&" };
// The fields that are read here, or that hold only bookkeeping. Any other that has words is reported.
const MESSAGE_FIELDS = `id parentId childrenIds role content output files sources citations merged error
  code_executions model models modelName selectedModelId timestamp lastSentence usage info`.split(/\s+/);
const CHAT_FIELDS = `id user_id share_id title chat history messages models files tags meta folder_id
  params system current_message_id timestamp`.split(/\s+/);

const unescaped = (/** @type {string} */ html) =>
  Object.entries(ENTITIES).reduce((text, [entity, character]) => text.replaceAll(entity, character), html);

/**
 * @param {object} source
 * @param {string[]} known
 * @param {Report} report
 */
function reportOtherFields(source, known, report) {
  for (const [field, value] of Object.entries(source))
    if (!known.includes(field) && textIn(value)) report.leftOut("field that hearthd does not keep", field);
}

/**
 * A picture is in the export only if it was stored in the chat itself. Of a document there is its text.
 * @param {any} attachment
 * @param {Report} report
 * @returns {Attachment[]} One or none.
 */
function fileOf({ url, name, file, content }, report) {
  const [head, data] = String(url).split(";base64,");
  const text = textIn(file?.data?.content ?? content);
  if ((data ? data.length * 0.75 : new Blob([text]).size) > MOST_BYTES) {
    report.leftOut("file that is too large", name ?? "a picture");
    return [];
  }
  if (data)
    return [{ name: name ?? `picture.${head.split("/").pop()}`, picture: head.includes("image/"), data }];
  if (text) return [{ name: `${name ?? "file"}.txt`.replace(/(\.txt)+$/, ".txt"), data: () => text }];
  report.leftOut("file that the export does not hold", name ?? "a picture");
  return [];
}

/**
 * @param {unknown} parts A string, or a list of parts.
 * @param {Report} report
 */
function textOf(parts, report) {
  const texts = listOf(parts).map((part) => {
    if (typeof part === "string") return part;
    if (typeof part?.text === "string") return part.text;
    if (!part || part.image_url) return "";
    report.keptAsText("part of an unknown kind", part.type);
    return `\n\n${textIn(part)}\n\n`;
  });
  return texts.join("");
}

/** @param {any} run */
const codeAndOutput = ({ code, lang, language, output, result }) =>
  paragraphs(codeBlock(textIn(code), lang ?? language ?? ""), codeBlock(textIn([output, result])));

/**
 * @param {any} step An item of an answer's `output`.
 * @param {Report} report
 * @returns {Piece}
 */
function readStep(step, report) {
  switch (step.type) {
    case "message":
      return { content: textOf(step.content, report) };
    case "reasoning":
      return { reasoning: paragraphs(textOf(step.summary, report), textOf(step.content, report)) };
    case CODE_STEP:
      return { reasoning: codeAndOutput(step) };
    case "function_call":
      report.leftOut("use of a tool", step.name);
      return {};
    case "function_call_output":
      report.leftOut("result of a tool", step.name ?? "function");
      return {};
    default:
      report.keptAsText("step of an unknown kind", step.type);
      return { reasoning: textIn(step) };
  }
}

/**
 * Takes the <details> elements out of an answer's text.
 * @param {string} text
 * @param {any[]} steps
 * @param {Report} report
 */
function readDetails(text, steps, report) {
  const repeated = Object.entries(STEP_OF_DETAILS)
    .filter(([, stepType]) => steps.some(({ type }) => type === stepType))
    .map(([kind]) => kind);
  let reasoning = "";
  const content = text.replace(DETAILS, (_, kind, attributes, summary, inside) => {
    const attribute = (/** @type {string} */ name) =>
      unescaped(attributes.match(` ${name}="([^"]*)"`)?.[1] ?? "");
    if (repeated.includes(kind)) return "";
    if (kind === "reasoning") {
      reasoning = paragraphs(reasoning, unescaped(inside).replace(/^> ?/gm, "").trim());
    } else if (kind === "code_interpreter") {
      reasoning = paragraphs(reasoning, inside.trim(), codeBlock(attribute("output")));
    } else if (kind === "tool_calls") {
      report.leftOut("use of a tool", attribute("name") || "function");
    } else {
      report.keptAsText("step of an unknown kind", kind);
      return `${paragraphs(summary, inside.trim())}\n\n`;
    }
    return "";
  });
  return { content, reasoning };
}

/**
 * The answer cites its sources by number, in the order in which they first appear.
 * @param {any[]} sources
 * @param {Report} report
 */
function sourceList(sources, report) {
  const labels = new Map();
  for (const { source, document, metadata } of sources) {
    const passages = listOf(document);
    for (let at = 0; at < Math.max(passages.length, 1); at++) {
      const about = metadata?.[at];
      const id = about?.source ?? source?.id ?? source?.name;
      const name = String(about?.name ?? about?.title ?? (isWebAddress(id) ? id : (source?.name ?? id)));
      const url = [id, source?.url].find(isWebAddress);
      if (!labels.has(id)) labels.set(id, url ? link(name, url) : name);
      if (passages[at]) report.leftOut("passage of a source", name);
    }
  }
  const lines = [...labels.values()].map((label, at) => `${at + 1}. ${label}`);
  return lines.length ? `Sources:\n${lines.join("\n")}` : "";
}

/**
 * @param {any} message
 * @param {any[]} steps
 * @param {Report} report
 */
function answerText(message, steps, report) {
  const pieces = steps.map((step) => readStep(step, report));
  const written = paragraphs(...pieces.map(({ content }) => content));
  const inline = readDetails(textOf(message.content, report), steps, report);
  // `content` usually repeats `output`, but an edit or a filter may have changed only one of them.
  const isNew = (/** @type {string} */ paragraph) => !written.includes(paragraph.trim());
  const unrepeated = written ? inline.content.split("\n\n").filter(isNew) : [inline.content];
  const sources = sourceList(listOf(message.sources ?? message.citations), report);
  const runs = listOf(message.code_executions).map(codeAndOutput);
  return {
    content: paragraphs(written, ...unrepeated, textIn(message.merged?.content), sources),
    reasoning: paragraphs(...pieces.map(({ reasoning }) => reasoning), inline.reasoning, ...runs),
  };
}

/**
 * @param {any} message
 * @param {string} title
 * @param {Report} report
 * @returns {Step | null}
 */
function stepOf(message, title, report) {
  const { role, content, model } = message;
  if (role === "system" || role === "tool") {
    report.leftOut(role === "tool" ? "result of a tool" : "message from the system", message.name ?? title);
    return null;
  }
  reportOtherFields(message, MESSAGE_FIELDS, report);
  const steps = listOf(message.output).filter(Boolean);
  const parts = [content, ...steps.map((step) => step.content)].flatMap(listOf);
  const pictures = parts
    .filter((part) => part?.image_url)
    .map(({ image_url: image }) => ({ url: image.url ?? image }));
  const attached = [message, ...steps].flatMap(({ files }) => listOf(files));
  const files = [...attached, ...pictures].flatMap((file) => fileOf(file, report));
  const common = { files, model, created: milliseconds(message.timestamp) };
  if (role === "user") return { ...common, role, content: textOf(content, report) };
  if (role !== "assistant") report.keptAsText("message with an unknown role", role);
  const error = textIn(message.error);
  const failure = error ? { state: "failed", error } : {};
  return { ...common, ...failure, role: "assistant", ...answerText(message, steps, report) };
}

/**
 * The oldest chats have only a list. Newer ones have a tree, and repeat the branch on show as a list.
 * @param {any} chat
 * @param {string} title
 * @param {Report} report
 * @returns {{ id: string, parent: string | null, message: any }[]}
 */
function nodesOf(chat, title, report) {
  const tree = chat.history?.messages ?? {};
  if (!Object.keys(tree).length) {
    if (!chat.messages && !chat.history) throw new Error("The chat has neither a list nor a tree.");
    return listOf(chat.messages).map((message, at) => ({ id: `${at}`, parent: `${at - 1}`, message }));
  }
  for (const message of listOf(chat.messages))
    if (message?.id && !tree[message.id]) report.leftOut("message that is not in its chat's history", title);
  return Object.entries(tree).map(([id, message]) => ({ id, parent: message?.parentId, message }));
}

/**
 * What belongs to the whole chat, and has no place in one of hearthd's.
 * @param {any} source
 * @param {any[]} messages
 * @param {string} title
 * @param {Report} report
 */
function reportSettings(source, messages, title, report) {
  const chat = source.chat ?? source;
  reportOtherFields({ ...source, ...chat }, CHAT_FIELDS, report);
  const { system, ...parameters } = chat.params ?? {};
  if (system || chat.system) report.leftOut("message from the system", title);
  for (const [name, value] of Object.entries(parameters)) if (value !== null) report.leftOut("setting", name);
  if (source.folder_id) report.leftOut("place in a folder", title);
  const tags = [...listOf(source.meta?.tags), ...listOf(chat.tags)];
  for (const name of new Set(tags.map((tag) => tag?.name ?? tag))) report.leftOut("tag", name);
  const identity = (/** @type {any} */ file) => file?.id ?? file?.url ?? file?.name;
  const attached = new Set(messages.flatMap((message) => listOf(message?.files)).map(identity));
  for (const file of listOf(chat.files))
    if (!attached.has(identity(file))) report.leftOut("file that is in no message", file?.name);
}

/**
 * @param {any} source
 * @param {Report} report
 */
export function fromOpenWebUi(source, report) {
  const chat = source.chat ?? source;
  const title = source.title ?? chat.title;
  const nodes = nodesOf(chat, title, report);
  const steps = parentsFirst(nodes).map(({ id, parent, message }) => ({
    id,
    parent,
    step: message ? stepOf(message, title, report) : null,
  }));
  const messages = nodes.map(({ message }) => message);
  reportSettings(source, messages, title, report);
  return {
    id: String(source.id || chat.id || `${source.created_at}-${nodes[0]?.id}-${chat.title}`),
    title,
    updated: milliseconds(source.updated_at ?? chat.timestamp),
    pinned: Boolean(source.pinned),
    ...buildTree(steps, source.current_message_id ?? chat.history?.currentId),
  };
}
