// Turns one of ChatGPT's or Open WebUI's chats into one of hearthd's. `miss(kind, name)` is told what cannot come.

import { MOST_BYTES, MOST_FILES } from "./files.js";

const CITATION = /\s?(\ue200(?!entity)[^\ue201]*\ue201|【\d+[^】]*†[^】]*】)|[\ue203-\ue206]/g;
const ENTITY = /\ue200entity\ue202\["[^"]*", ?"([^"]*)"[^\ue201]*\ue201/g;
const DETAILS = /<details type="(\w+)"[^>]*>\s*(?:<summary>[^<]*<\/summary>)?([^]*?)<\/details>\s*/g;

const joined = (...texts) => texts.filter(Boolean).join("\n\n");
const milliseconds = (time) => (time > 0 && time < 1e14 ? Math.round(time < 1e11 ? time * 1000 : time) : 0);

// `nodes` have an `id`, a `parent` and perhaps a `message`. An answer's several steps become one message.
function tree(nodes, current) {
  const children = new Map([[null, []], ...nodes.map(({ id }) => [id, []])]);
  for (const node of nodes) (children.get(node.parent) ?? children.get(null)).push(node);
  const messages = new Map();
  const end = ({ parent, answer }) => (answer ? messages.set(answer.id, answer) && answer.id : parent);
  const pending = [{ node: { id: null }, parent: null }];
  let leaf = "";
  while (pending.length) {
    let { node, parent, answer } = pending.pop();
    const { id, message } = node;
    if (message?.role === "user") {
      messages.set(id, { ...message, id, parent: end({ parent, answer }) });
      [parent, answer] = [id, undefined];
    } else if (message) {
      answer = {
        ...message,
        id,
        parent,
        model: message.model || answer?.model,
        content: joined(answer?.content, message.content),
        reasoning: joined(answer?.reasoning, message.reasoning),
        files: [...(answer?.files ?? []), ...message.files].slice(0, MOST_FILES),
      };
    }
    const below = children.get(id).sort((a, b) => (b.message?.created ?? 0) - (a.message?.created ?? 0));
    if (id === current) leaf = end({ parent, answer }) ?? "";
    else if (!below.length) end({ parent, answer });
    for (const child of below) pending.push({ node: child, parent, answer });
  }
  return { messages: [...messages.values()], leaf };
}

const worthKeeping = (message) =>
  message.content || message.reasoning || message.files.length ? message : null;

// `assets` has the zip's members by their ids.
export function fromChatGpt(source, assets, miss) {
  function fileOf(id, name, picture) {
    const member = assets.get(id);
    name ||= member?.name.split("/").pop() ?? "a picture";
    if (!member?.size) miss("file that the export does not hold", name);
    else if (member.size > MOST_BYTES) miss("file that is too large", name);
    else return { name, picture, data: async () => new Response(await member.open()).blob() };
  }

  function convert({ author, content, metadata, recipient, create_time: time }) {
    const role = author?.role;
    if (role === "system" || !content || metadata?.is_visually_hidden_from_conversation) return null;
    if (recipient && recipient !== "all" && role === "assistant")
      return void miss("use of a tool", recipient);
    const attached = new Map((metadata?.attachments ?? []).map(({ id, name }) => [id, { name }]));
    const texts = [];
    for (const part of content.parts ?? []) {
      if (typeof part === "string") texts.push(part);
      else if (part?.content_type === "audio_transcription") texts.push(part.text);
      else if (part?.content_type === "image_asset_pointer") {
        const id = part.asset_pointer.replace(/^.*:\/\//, "");
        attached.set(id, { ...attached.get(id), picture: true });
      } else if (part) miss("recording", source.title);
    }
    return worthKeeping({
      role: role === "user" ? role : "assistant",
      content:
        role === "tool"
          ? ""
          : joined(...texts)
              .replace(ENTITY, "$1")
              .replace(CITATION, ""),
      reasoning: joined(...(content.thoughts ?? []).map((thought) => thought.content || thought.summary)),
      files: [...attached]
        .flatMap(([id, { name, picture }]) => fileOf(id, name, picture) ?? [])
        .slice(0, MOST_FILES),
      model: metadata?.model_slug,
      created: milliseconds(time ?? source.create_time),
    });
  }

  const nodes = Object.entries(source.mapping).map(([id, { parent, message }]) => ({
    id,
    parent,
    message: message && convert(message),
  }));
  return {
    id: String(source.conversation_id ?? source.id ?? source.current_node),
    title: source.title,
    updated: milliseconds(source.update_time ?? source.create_time),
    pinned: Boolean(source.pinned_time || source.is_starred),
    ...tree(nodes, source.current_node),
  };
}

export function fromOpenWebUi(source, miss) {
  const chat = source.chat ?? source;

  // A picture is in the export only if it was stored in the chat itself. Of a document there is its text.
  function fileOf({ url, name, file }) {
    const [head, data] = String(url).split(";base64,");
    const text = file?.data?.content;
    if (data && data.length * 0.75 > MOST_BYTES) miss("file that is too large", name ?? "a picture");
    else if (data)
      return { name: name ?? `picture.${head.split("/").pop()}`, picture: head.includes("image/"), data };
    else if (text) return { name: `${name ?? "file"}.txt`.replace(/(\.txt)+$/, ".txt"), data: () => text };
    else miss("file that the export does not hold", name ?? "a picture");
  }

  function convert({ role, content, output, files, model, timestamp }) {
    if (role !== "user" && role !== "assistant") return null;
    const textOf = (parts) =>
      typeof parts === "string" ? parts : (parts ?? []).map(({ text }) => text ?? "").join("");
    const steps = Array.isArray(output) ? output : [];
    const written = (kind) =>
      joined(
        ...steps
          .filter(({ type }) => type === kind)
          .map((step) => textOf(step.content) || textOf(step.summary)),
      );
    for (const { type, name } of steps) if (type === "function_call") miss("use of a tool", name);
    let reasoning = written("reasoning");
    content = written("message") || textOf(content);
    if (role === "assistant")
      content = content.replace(DETAILS, (_, kind, inside) => {
        if (kind === "reasoning") reasoning = joined(reasoning, inside.replace(/^(>|&gt;) ?/gm, "").trim());
        else miss("use of a tool", kind.replace("_", " "));
        return "";
      });
    files = (files ?? []).flatMap((file) => fileOf(file) ?? []).slice(0, MOST_FILES);
    return worthKeeping({ role, content, reasoning, files, model, created: milliseconds(timestamp) });
  }

  // The oldest chats have only a list.
  const listed = () => chat.messages.map((each, at) => [`${at}`, { ...each, parentId: `${at - 1}` }]);
  const nodes = (chat.history?.messages ? Object.entries(chat.history.messages) : listed()).map(
    ([id, each]) => ({
      id,
      parent: each.parentId,
      message: convert(each),
    }),
  );
  return {
    id: String(source.id || chat.id || `${source.created_at}-${nodes[0]?.id}-${chat.title}`),
    title: source.title ?? chat.title,
    updated: milliseconds(source.updated_at ?? chat.timestamp),
    pinned: Boolean(source.pinned),
    ...tree(nodes, source.current_message_id ?? chat.history?.currentId),
  };
}
