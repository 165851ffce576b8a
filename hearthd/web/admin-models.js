// The owner's view of the catalog: add, load and remove models, and the memory that they hold.

import { ask, checkbox, confirm, field, listRow } from "./dialogs.js";
import { button, el, iconButton, sizeInWords } from "./dom.js";
import { lostConnection } from "./failures.js";

const STATES = { ready: "loaded", stopped: "not loaded", starting: "loading", waiting: "waiting for room" };

const thinks = ({ features }) => features.includes("thinking");

async function add(session, refresh, again = "") {
  const stage = el("small", { role: "status" });
  const bar = el("progress", { hidden: true });
  const abort = new AbortController();
  const name = field("Its name on Hugging Face", "model", again, {
    required: true,
    autocapitalize: "off",
    spellcheck: false,
    placeholder: "owner/name:Q4_K_M",
  });
  await ask(session, "Add a model", [name, bar, stage], "Download", async (fields) => {
    stage.textContent = "Keep this open. A download that is cut short goes on from there next time.";
    let last;
    try {
      const response = await session.api.request(
        "POST",
        "/api/pull",
        { model: fields.model.value },
        { signal: abort.signal },
      );
      for await (last of session.api.events(response)) {
        bar.hidden = !last.total;
        if (last.total) bar.value = last.completed / last.total;
        stage.textContent =
          last.status + (last.total ? `: ${sizeInWords(last.completed)} of ${sizeInWords(last.total)}` : "");
      }
    } finally {
      bar.hidden = true;
    }
    if (last?.status !== "success") throw lostConnection();
  });
  abort.abort();
  refresh();
}

function editAssistant(session, model, all, refresh) {
  const bases = all.filter(({ kind, problem }) => kind === "chat" && !problem);
  const choice = el("select", { name: "model" }, ...bases.map(({ name }) => el("option", {}, name)));
  const prompt = { rows: 5, required: true, placeholder: "You help with homework. Give hints, not answers." };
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
    !model && field("Its name", "name", "", { required: true, placeholder: "Homework helper" }),
    !model && el("label", {}, "Its model", choice),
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
      name: model?.name ?? fields.name.value,
      model: fields.model?.value,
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

function row(session, model, refresh) {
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
    model.problem_code === "damaged_model" && button("Download again", () => add(session, refresh, name)),
    model.options.system_prompt &&
      iconButton("edit", `Edit ${name}`, () => editAssistant(session, model, [], refresh)),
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
      button("Add a model", () => add(session, refresh), "primary"),
    ),
    ...Object.entries(reply.limits).map(meter),
    el(
      "ul",
      { className: "list" },
      ...reply.models.map((model) => row(session, model, refresh)),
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
