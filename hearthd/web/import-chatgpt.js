// Turns one of ChatGPT's chats into one of hearthd's.

import { MOST_BYTES } from "./files.js";
import { Canvas } from "./import-chatgpt-canvas.js";
import { toMarkdown } from "./import-chatgpt-markers.js";
import { codeBlock, listOf, paragraphs, parseJson, textIn } from "./import-text.js";
import { buildTree, milliseconds, parentsFirst } from "./import-tree.js";

/** @typedef {import("./import-archive.js").Archive} Archive */
/** @typedef {import("./import-report.js").Report} Report */
/** @typedef {import("./import-tree.js").Step} Step */
/** @typedef {{ title: string, archive: Archive | null, report: Report }} Context */
/** @typedef {{ canvas: Canvas, research: string }} Branch What the nodes above a message have written. */

const ROLES = ["user", "assistant", "tool", "system"];
const WIDGET_STATE = "The latest state of the widget is:";
const CODE_RUNNER = /^python/;

const assetId = (/** @type {unknown} */ address) => String(address).replace(/^.*:\/\//, "");
const isPicture = (/** @type {any} */ part) => part?.content_type === "image_asset_pointer";

/**
 * The text of a tool's call or result.
 * @param {any} content
 */
function rawText(content) {
  if (!content.parts) return textIn(content.text ?? content);
  return textIn(listOf(content.parts).filter((part) => !isPicture(part)));
}

/**
 * @param {any} part
 * @param {Context} context
 */
function partText(part, { title, report }) {
  if (typeof part === "string") return part;
  if (!part || isPicture(part)) return "";
  if (part.content_type === "audio_transcription") return textIn(part.text);
  if (/(audio|video)_asset_pointer$/.test(part.content_type)) {
    report.leftOut("recording", title);
    return "";
  }
  report.keptAsText("part of an unknown kind", part.content_type);
  return textIn(part);
}

/**
 * The text of a question or an answer.
 * @param {any} content
 * @param {Context} context
 */
function visibleText(content, context) {
  const { content_type: type = "text", parts, ...rest } = content;
  const text = paragraphs(...listOf(parts).map((part) => partText(part, context)));
  if (type === "code") return paragraphs(text, codeBlock(textIn(rest.text), rest.language ?? ""));
  if (type !== "text" && type !== "multimodal_text")
    context.report.keptAsText("message of an unknown kind", type);
  return paragraphs(text, textIn(rest));
}

/**
 * A message's attachments and pictures, by their ids.
 * @param {any} message
 */
function attachedTo({ content, metadata }) {
  /** @type {Map<string, { name?: string, picture?: boolean }>} */
  const attached = new Map(listOf(metadata.attachments).map(({ id, name }) => [id, { name }]));
  const pictures = listOf(content.parts).filter(isPicture);
  const plots = listOf(metadata.aggregate_result?.messages).filter((output) => output?.image_url);
  for (const each of [...pictures, ...plots]) {
    const id = assetId(each.asset_pointer ?? each.image_url);
    attached.set(id, { ...attached.get(id), picture: true });
  }
  return attached;
}

/**
 * @param {any} message
 * @param {Context} context
 */
function filesOf(message, { archive, report }) {
  const files = [];
  for (const [id, attachment] of attachedTo(message)) {
    const asset = archive?.claim(id);
    const name = attachment.name || asset?.name || "a picture";
    if (!asset?.size) report.leftOut("file that the export does not hold", name);
    else if (asset.size > MOST_BYTES) report.leftOut("file that is too large", name);
    else files.push({ name, picture: attachment.picture, data: asset.data });
  }
  return files;
}

/**
 * A deep research report is a message inside the state of a widget, which a hidden message often carries.
 * @param {any} message
 * @param {Context} context
 * @param {Branch} branch
 * @returns {string | undefined} Undefined if the message carries no report.
 */
function researchIn({ content, metadata }, context, branch) {
  const text = rawText(content);
  const states = [
    metadata.chatgpt_sdk?.widget_state,
    metadata.chatgpt_sdk?.tool_response_metadata?.venus_widget_state,
    metadata.venus_widget_state,
    text.startsWith(WIDGET_STATE) && text.slice(WIDGET_STATE.length),
  ];
  const research = states
    .map((state) => (typeof state === "string" ? parseJson(state) : state)?.report_message)
    .find((message) => message?.content);
  if (!research) return undefined;
  const words = visibleText(research.content, context);
  if (words === branch.research) return ""; // Later messages repeat the state.
  branch.research = words;
  return toMarkdown(words, research.metadata ?? {}, context.report);
}

/**
 * @param {any} message
 * @param {Context} context
 * @param {Branch} branch
 */
function questionText({ content, metadata }, context, branch) {
  const quotation = textIn(metadata.targeted_reply);
  const textdocs = listOf(metadata.canvas?.user_created_textdocs);
  return paragraphs(
    quotation.replace(/^(?=.)/gm, "> "),
    visibleText(content, context),
    ...textdocs.map((textdoc) => branch.canvas.create(textdoc)),
  );
}

/**
 * What any message but a question adds to the answer, or to its reasoning.
 * @param {any} message
 * @param {Context} context
 * @param {Branch} branch
 * @returns {{ content?: string, reasoning?: string }}
 */
function answerText({ author, content, metadata, recipient, textdocId }, context, branch) {
  const { title, report } = context;
  const type = content.content_type;
  const text = rawText(content);
  const leaveOut = (/** @type {string} */ kind, /** @type {string} */ name) => {
    if (text) report.leftOut(kind, name);
    return {};
  };

  if (type === "user_editable_context" || metadata.is_user_system_message) {
    report.leftOut("set of custom instructions", title);
    return {};
  }
  if (type === "model_editable_context") return leaveOut("set of memories", title);
  if (author.role === "system") return leaveOut("message from the system", title);
  if (author.role === "tool" && !metadata.is_async_task_result_message) {
    if (type === "execution_output") return { reasoning: codeBlock(text) };
    // The canvas's receipt says only that the document, which the answer shows, was saved.
    if (metadata.canvas && /^(\{"result": ?")?Successfully/.test(text)) return {};
    return leaveOut("result of a tool", author.name ?? type);
  }
  if (recipient.startsWith("canmore."))
    return { content: branch.canvas.call(recipient, text, textdocId, report) };
  if (CODE_RUNNER.test(recipient)) return { reasoning: codeBlock(text, "python") };
  if (recipient !== "all") return leaveOut("use of a tool", recipient);
  if (metadata.is_visually_hidden_from_conversation) return leaveOut("message that ChatGPT hid", title);
  if (type === "thoughts") {
    const thoughts = listOf(content.thoughts).flatMap((thought) => [thought.summary, thought.content]);
    return { reasoning: toMarkdown(textIn(thoughts), metadata, report) };
  }
  if (type === "reasoning_recap") return { reasoning: text };
  if (!ROLES.includes(author.role)) report.keptAsText("message with an unknown role", author.role);
  return { content: toMarkdown(visibleText(content, context), metadata, report) };
}

/**
 * @param {any} message
 * @param {Context} context
 * @param {Branch} branch
 * @returns {Step}
 */
function stepOf(message, context, branch) {
  const { author, content, metadata } = message;
  const files = filesOf(message, context);
  const common = { files, model: metadata.model_slug, created: milliseconds(message.create_time) };
  const isHidden = metadata.is_visually_hidden_from_conversation || /_context$/.test(content.content_type);
  if (author.role === "user" && !isHidden)
    return { ...common, role: "user", content: questionText(message, context, branch) };
  if (textIn(metadata.search_result_groups)) context.report.leftOut("list of search results", context.title);
  const research = researchIn(message, context, branch);
  const isOnlyState = research !== undefined && rawText(content).startsWith(WIDGET_STATE);
  const text = isOnlyState ? {} : answerText(message, context, branch);
  return { ...common, ...text, role: "assistant", content: paragraphs(text.content, research) };
}

/**
 * @param {any} source
 * @param {Archive | null} archive
 * @param {Report} report
 */
export function fromChatGpt(source, archive, report) {
  const context = { title: source.title, archive, report };
  const entries = Object.entries(source.mapping);
  const nodes = parentsFirst(
    entries.map(([id, node]) => ({ id, parent: node?.parent, message: node?.message })),
  );
  // Only the reply to a call says which of the canvas's documents it was about.
  const textdocIds = new Map(
    nodes.map(({ parent, message }) => [parent, message?.metadata?.canvas?.textdoc_id]),
  );
  /** @type {Map<string | null, Branch>} */
  const branches = new Map();
  const steps = nodes.map(({ id, parent, message }) => {
    const above = branches.get(parent);
    const branch = { canvas: above?.canvas.fork() ?? new Canvas(), research: above?.research ?? "" };
    branches.set(id, branch);
    if (!message) return { id, parent, step: null };
    const complete = {
      author: message.author ?? {},
      content: typeof message.content === "string" ? { parts: [message.content] } : (message.content ?? {}),
      metadata: message.metadata ?? {},
      recipient: message.recipient || "all",
      create_time: message.create_time ?? source.create_time,
      textdocId: textdocIds.get(id),
    };
    return { id, parent, step: stepOf(complete, context, branch) };
  });
  if (source.gizmo_id) report.leftOut("link to a project or a GPT", source.title);
  return {
    id: String(source.conversation_id ?? source.id ?? source.current_node),
    title: source.title,
    updated: milliseconds(source.update_time ?? source.create_time),
    pinned: Boolean(source.pinned_time || source.is_starred),
    ...buildTree(steps, source.current_node),
  };
}
