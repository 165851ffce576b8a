// The owner's view of the catalog: add, load and remove models, and the memory that they hold.

import { call, events, lostConnection, request } from "./api.js";
import { refreshModels } from "./connection.js";
import { ask, confirm, field, listRow } from "./dialogs.js";
import { button, el, iconButton, sizeInWords } from "./dom.js";

const STATES = { ready: "loaded", stopped: "not loaded", starting: "loading", waiting: "waiting for room" };

async function add(refresh) {
  const stage = el("small", { role: "status" });
  const bar = el("progress", { hidden: true });
  const abort = new AbortController();
  const name = field("Its name on Hugging Face", "model", "", {
    required: true,
    autocapitalize: "off",
    spellcheck: false,
    placeholder: "owner/name:Q4_K_M",
  });
  await ask("Add a model", [name, bar, stage], "Download", async (fields) => {
    stage.textContent = "Keep this open. A download that is cut short goes on from there next time.";
    let last;
    try {
      const response = await request(
        "POST",
        "/api/pull",
        { model: fields.model.value },
        { signal: abort.signal },
      );
      for await (last of events(response)) {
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
  refreshModels();
  refresh();
}

function row(model, refresh) {
  const { name, state } = model;
  const change = (verb) => async (event) => {
    event.target.disabled = true;
    await call("POST", `/admin/models/${verb}`, { model: name }, { seconds: 600 }).catch((error) =>
      confirm(name, error.message),
    );
    refresh();
  };
  const remove = () =>
    confirm(
      `Remove ${name}?`,
      "What hearthd downloaded for it is deleted. Your own files are not.",
      "Remove",
      () => call("DELETE", "/api/delete", { model: name }).then(refreshModels).then(refresh),
    );
  const memory = Object.entries(model.memory).map(([device, size]) => `${sizeInWords(size)} of ${device}`);
  const facts = [
    model.default ? `default ${model.kind} model` : model.kind,
    sizeInWords(model.size),
    STATES[state] ?? state,
    ...memory,
    model.problem,
  ];
  return listRow(
    name,
    facts.filter(Boolean).join(" · "),
    state === "ready"
      ? button("Unload", change("unload"))
      : state === "stopped" && button("Load", change("load")),
    iconButton("delete", `Remove ${name}`, remove),
  );
}

function draw(reply, refresh) {
  const meter = ([device, limit]) => {
    const used = reply.used[device] ?? 0;
    const text = `${device}: ${sizeInWords(used)} of ${sizeInWords(limit)} in use`;
    return el("label", { className: "memory" }, text, el("meter", { max: limit, value: used }));
  };
  return [
    el(
      "div",
      { className: "buttons" },
      button("Add a model", () => add(refresh), "primary"),
    ),
    ...Object.entries(reply.limits).map(meter),
    el("ul", { className: "list" }, ...reply.models.map((model) => row(model, refresh))),
  ];
}

export const models = { path: "/admin/models", polls: true, draw };
