// The owner's view of usage: tokens by person and day.

import { el } from "./dom.js";

const COLOURS = 7; // The last is for everyone else.

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
const sum = (rows, value = tokensOf) => rows.reduce((total, row) => total + value(row), 0);
const short = (number) => number.toLocaleString(undefined, { notation: "compact" });
const dayName = (day) =>
  new Date(`${day}T12:00`).toLocaleDateString(undefined, { day: "numeric", month: "short" });

function draw(_, { today, days: count, usage: rows }) {
  if (!rows.length) return [el("p", { className: "quiet" }, "Nobody has used the models yet.")];
  const days = Array.from({ length: count }, (_, at) =>
    new Date(Date.parse(today) - (count - 1 - at) * 86_400_000).toISOString().slice(0, 10),
  );
  const of = (name, value) => rows.filter((row) => row[name] === value);
  const names = [...new Set(rows.map(({ person }) => person))].sort(
    (a, b) => sum(of("person", b)) - sum(of("person", a)),
  );
  const colour = (person) => `colour-${Math.min(names.indexOf(person) + 1, COLOURS)}`;
  const most = Math.max(1, ...days.map((day) => sum(of("day", day))));
  const table = el("div", { className: "table" });

  function showTable(day) {
    const chosen = day ? of("day", day) : rows;
    const line = (person) => {
      const own = chosen.filter((row) => row.person === person);
      const figures = [sum(own, (row) => row.requests), sum(own), sum(own, (row) => row.completion_tokens)];
      const cells = figures.map((figure) => el("td", { className: "align-right" }, figure.toLocaleString()));
      return (
        own.length && el("tr", {}, el("td", {}, el("i", { className: colour(person) }), person), ...cells)
      );
    };
    const heads = ["Requests", "Tokens", "Written"].map((head) =>
      el("th", { className: "align-right" }, head),
    );
    table.replaceChildren(
      el(
        "table",
        {},
        el("tr", {}, el("th", {}, day ? dayName(day) : `${count} days`), ...heads),
        ...names.map(line),
      ),
    );
    bars.forEach((bar, at) => (bar.ariaPressed = days[at] === day));
  }

  const bars = days.map((day) => {
    const parts = of("day", day).sort((a, b) => names.indexOf(a.person) - names.indexOf(b.person));
    const label = `${dayName(day)}: ${sum(parts).toLocaleString()} tokens`;
    const bar = el("button", { title: label, ariaLabel: label, disabled: !parts.length });
    bar.onclick = () => showTable(bar.ariaPressed === "true" ? null : day);
    for (const row of parts) {
      bar.appendChild(el("i", { className: colour(row.person) })).style.height =
        `${(100 * tokensOf(row)) / most}%`;
    }
    return bar;
  });
  showTable(null);
  return [
    el(
      "div",
      { className: "axis" },
      el("span", {}, `${short(most)} tokens a day`),
      el("span", {}, "Pick a day for its figures"),
    ),
    el("div", { className: "chart", role: "group", ariaLabel: "Tokens by day and person" }, ...bars),
    el(
      "div",
      { className: "axis" },
      ...[days[0], days[count >> 1], today].map((day) => el("span", {}, dayName(day))),
    ),
    table,
  ];
}

export const usage = { path: "/admin/usage", draw };
