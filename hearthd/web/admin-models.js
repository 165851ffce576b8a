// The owner's view of the catalog: add, load and remove models, and the memory that they hold.

import { makeDefault, Progress, showCards } from "./admin-downloads.js";
import { ask, checkbox, confirm, field, listRow } from "./dialogs.js";
import { button, el, iconButton, sizeInWords } from "./dom.js";

const STATES = { ready: "loaded", stopped: "not loaded", starting: "loading", waiting: "waiting for room" };

const thinks = ({ features }) => features.includes("thinking");

async function add(session, refresh, again = "") {
  const progress = new Progress();
  const name = field("Its name on Hugging Face", "model", again, {
    required: true,
    autocapitalize: "off",
    spellcheck: false,
    placeholder: "owner/name:Q4_K_M",
  });
  const pull = (fields) => progress.pull(session, { model: fields.model.value });
  await ask(session, "Add a model by name", [name, ...progress.parts], "Download", pull);
  progress.stop();
  refresh();
}

async function choose(session, refresh) {
  const cards = el("div", { className: "cards" }, el("p", { className: "quiet" }, "Looking at this machine…"));
  showCards(session, cards).catch((error) => cards.replaceChildren(el("p", { className: "problem" }, error.message)));
  const other = button("Another, by its name", () => {
    other.closest("dialog").close();
    add(session, refresh);
  });
  await ask(session, "Add a model", [cards, other]);
  refresh();
}

function editAssistant(session, model, all, refresh) {
  const chats = all.filter(({ kind, problem }) => kind === "chat" && !problem);
  const plain = chats.filter(({ assistant }) => !assistant);
  const bases = chats.filter((each) => !each.assistant || !plain.some(({ path }) => path === each.path));
  const own = bases.find(({ path }) => path === model?.path);
  const choice = el("select", { name: "model" }, ...bases.map((each) => el("option", { selected: each === own }, each.name)));
  const prompt = { rows: 5, placeholder: "You help with homework. Give hints, not answers." };
  const has = model?.options.libraries ?? [];
  const names = new Set([...session.me.libraries.map(({ name }) => name), ...has]);
  const boxes = [...names].map((name) =>
    checkbox(`Answers from ${name}`, "library", has.includes(name), name),
  );
  const efforts = [
    ["", "As its model does"],
    ["none", "Only when asked"],
    ["low", "Briefly"],
    ["high", "At length"],
  ];
  const effort = model?.options.reasoning_effort ?? "";
  if (!efforts.some(([value]) => value === effort)) efforts.push([effort, effort]);
  const thinking = el(
    "select",
    { name: "reasoning_effort" },
    ...efforts.map(([value, label]) => el("option", { value, selected: value === effort }, label)),
  );
  const parts = [
    field("Its name", "name", model?.name, { required: true, placeholder: "Homework helper" }),
    el("label", {}, "Its model", choice),
    field("What it should do", "prompt", model?.options.system_prompt, prompt, "textarea"),
    session.models.some(thinks) && el("label", {}, "It thinks before it answers", thinking),
    ...boxes,
    el(
      "small",
      {},
      "Everyone can pick it, unless their rules name other models. Apps ask for it by its name.",
    ),
  ];
  ask(session, model?.name ?? "New assistant", parts, "Save", async (fields) => {
    const body = {
      name: fields.name.value,
      was: model?.name,
      model: model && choice.value === own?.name ? "" : choice.value,
      prompt: fields.prompt.value,
      reasoning_effort: fields.reasoning_effort?.value,
      libraries: [...names].filter((_, at) => boxes[at].firstChild.checked),
    };
    await session.api.call("POST", "/admin/assistants", body).then(refresh);
  });
}

async function remove(session, name, refresh) {
  const { people } = await session.api.call("GET", "/admin/people").catch(() => ({ people: [] }));
  const stranded = people.filter(({ rules }) => rules.models.join() === name).map((person) => person.name);
  const warning = stranded.length
    ? ` It is the only one that ${stranded.join(" and ")} may use. Change their rules too.`
    : "";
  const text = `What hearthd downloaded for it is deleted, unless another name uses it. Your own files are not.${warning}`;
  confirm(session, `Remove ${name}?`, text, "Remove", () =>
    session.api.call("DELETE", "/api/delete", { model: name }).then(refresh),
  );
}

function row(session, model, all, refresh) {
  const { name, state } = model;
  const change = (verb) => async (event) => {
    event.target.disabled = true;
    await session.api
      .call("POST", `/admin/models/${verb}`, { model: name }, { seconds: 600 })
      .catch((error) => confirm(session, name, error.message));
    refresh();
  };
  const memory = Object.entries(model.memory).map(([device, size]) => `${sizeInWords(size)} of ${device}`);
  const facts = [
    model.assistant && "assistant",
    model.default ? `default ${model.kind} model` : model.kind,
    sizeInWords(model.size),
    STATES[state] ?? state,
    ...memory,
    model.problem,
    ...model.notices,
  ];
  return listRow(
    name,
    facts.filter(Boolean).join(" · "),
    state === "ready"
      ? button("Unload", change("unload"))
      : state === "stopped" && button("Load", change("load")),
    !model.default && !model.problem &&
      button("Make default", () => makeDefault(session, name).then(refresh, (error) => confirm(session, name, error.message))),
    model.problem_code === "damaged_model" && button("Download again", () => add(session, refresh, name)),
    model.assistant &&
      iconButton("edit", `Edit ${name}`, () => editAssistant(session, model, all, refresh)),
    iconButton("delete", `Remove ${name}`, () => remove(session, name, refresh)),
  );
}

function draw(session, reply, refresh) {
  const meter = ([device, limit]) => {
    const used = reply.used[device] ?? 0;
    const text = `${device}: ${sizeInWords(used)} of ${sizeInWords(limit)} in use`;
    return el("label", { className: "memory" }, text, el("meter", { max: limit, value: used }));
  };
  return [
    el(
      "div",
      { className: "buttons" },
      button("New assistant", () => editAssistant(session, null, reply.models, refresh)),
      button("Add a model", () => choose(session, refresh), "primary"),
    ),
    ...Object.entries(reply.limits).map(meter),
    el(
      "ul",
      { className: "list" },
      ...reply.models.map((model) => row(session, model, reply.models, refresh)),
      reply.unfinished &&
        listRow(
          "Unfinished downloads",
          `${sizeInWords(reply.unfinished)}. Adding the model again goes on from there.`,
          button("Discard", () => session.api.call("DELETE", "/admin/downloads").then(refresh, refresh)),
        ),
    ),
  ];
}

export const models = { path: "/admin/models", polls: true, draw };
