"""Turn the raw samples into a Markdown report."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from bench.chats import CHATS
from bench.depth import DEPTH
from bench.pictures import PICTURES
from bench.scaling import SCALING
from bench.two_models import PAIR, SWAP
from bench.workloads import WORKLOADS, Workload

ROWS = WORKLOADS | DEPTH | SWAP | PAIR | PICTURES | CHATS | SCALING
LABELS = {
    "fa-off": "llama-server, -fa off",
    "no-repack": "llama-server, --no-repack",
    "tuned": "llama-server, tuned",
    "ollama": "Ollama",
    "python": "llama_cpp.server",
    "url": "Server",
}
PEERS = {"llama-server": "default", "fa-off": "-fa off", "no-repack": "--no-repack", "tuned": "tuned"}
COMPARED = PEERS | {"ollama": "Ollama"}


@dataclass
class Sample:
    server: str
    workload: str
    round: int
    value: float | None = None
    problem: str = ""
    answers: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Results:
    setting: dict[str, Any]
    skipped: dict[str, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    def servers(self) -> list[str]:
        return list(dict.fromkeys(sample.server for sample in self.samples))

    def workloads(self) -> list[str]:
        return [name for name in ROWS if any(sample.workload == name for sample in self.samples)]

    def measured(self, server: str, workload: str) -> list[Sample]:
        key = (server, workload)
        return [
            each for each in self.samples if (each.server, each.workload) == key and each.value is not None
        ]

    def median(self, server: str, workload: str) -> float | None:
        values = [sample.value or 0.0 for sample in self.measured(server, workload)]
        return statistics.median(values) if values else None

    def tokens(self, server: str, workload: str, kind: str) -> float | None:
        """The median count for the workload's first request, where the server gave one."""
        firsts = [sample.answers[0] for sample in self.measured(server, workload) if sample.answers]
        counts = [answer["usage"][kind] for answer in firsts if answer["usage"].get(kind)]
        return statistics.median(counts) if counts else None


def label(server: str) -> str:
    return LABELS.get(server, server)


def amount(value: float, unit: str) -> str:
    digits = {"MB": 0, "tokens/s": 1}.get(unit, 2 if value >= 0.1 else 3)
    return f"{value:.{digits}f} {unit}"


def comparison(row: Workload, ours: float | None, theirs: float | None) -> str:
    if not ours or not theirs:
        return "not measured"
    if row.unit == "MB":
        return f"{ours - theirs:+.0f} MB"
    return f"{ours / theirs if row.unit == 'tokens/s' else theirs / ours:.2f}x"


def cell(results: Results, server: str, workload: str) -> str:
    value = results.median(server, workload)
    if value is None:
        return "-"
    tokens = results.tokens(server, workload, "completion_tokens") if workload == "schema" else None
    return amount(value, ROWS[workload].unit) + (f", {tokens:.0f} tokens" if tokens else "")


def table(results: Results) -> list[str]:
    servers = results.servers()
    peers = [peer for peer in COMPARED if peer in servers and "hearthd" in servers]
    heads = [f"Against {COMPARED[peer]}" for peer in peers]
    rows = [["Workload", *map(label, servers), *heads], ["---"] + ["---:"] * (len(servers) + len(peers))]
    for name in results.workloads():
        row, ours = ROWS[name], results.median("hearthd", name)
        verdicts = [comparison(row, ours, results.median(peer, name)) for peer in peers]
        rows.append([row.title, *(cell(results, server, name) for server in servers), *verdicts])
    return [f"| {' | '.join(row)} |" for row in rows]


def notes(results: Results) -> list[str]:
    lines = []
    if "hearthd" in results.servers() and COMPARED.keys() & results.servers():
        lines.append("A ratio above 1 favours hearthd.")
    sized = {
        "cold": "The cold prompt",
        "shared": "A request with the shared prefix",
        "deep-cold": "The long chat",
        "picture": "The picture and its question",
    }
    for name, what in sized.items():
        counts = {server: results.tokens(server, name, "prompt_tokens") for server in results.servers()}
        if known := [f"{count:.0f} on {label(server)}" for server, count in counts.items() if count]:
            lines.append(f"{what}, in tokens: {'; '.join(known)}.")
    for what, small, large in (
        ("cached chats", "entries-8", "entries-80"),
        ("clients", "clients-4", "clients-40"),
    ):
        before, after = results.median("hearthd", small), results.median("hearthd", large)
        if before and after:
            lines.append(f"At ten times the {what}, a request takes {after / before:.2f} times as long.")
    for server in results.servers():
        if (apart := results.median(server, "apart")) and (together := results.median(server, "together")):
            lines.append(f"On {label(server)}, answering at once takes {together / apart:.2f} times as long.")
    bandwidth, weights = results.setting.get("bytes_a_second"), results.setting.get("bytes_a_token")
    rates = {server: rate for server in results.servers() if (rate := results.median(server, "one"))}
    if bandwidth and weights and rates:
        shares = "; ".join(
            f"{rate * weights / bandwidth:.0%} on {label(name)}" for name, rate in rates.items()
        )
        lines.append(
            f"Without a shortlist or drafts, a token reads {weights / 1e9:.2f} GB of weights. "
            f"A plain read of memory gives {bandwidth / 1e9:.1f} GB/s. One stream reaches {shares}."
        )
    uncounted = {each.server for each in results.samples if any(not a["usage"] for a in each.answers)}
    lines += [f"{label(name)} streams no usage, so its pieces count as tokens." for name in sorted(uncounted)]
    problems = Counter((each.server, each.workload, each.problem) for each in results.samples if each.problem)
    for (server, workload, problem), count in problems.items():
        rounds = f"{count} of {results.setting['rounds']} rounds"
        lines.append(f"{label(server)}, `{workload}`, not measured in {rounds}: {' '.join(problem.split())}")
    lines += [f"{label(server)} was skipped: {reason}" for server, reason in results.skipped.items()]
    return [f"- {line}" for line in lines]


def markdown(results: Results) -> str:
    setting = results.setting
    rounds = f"Medians of {setting['rounds']} rounds" if setting["rounds"] > 1 else "One round"
    summary = f"{setting['subject']}. {rounds}. Hardware: {setting['hardware']}."
    return "\n".join([summary, "", *table(results), "", *notes(results)]).rstrip()
