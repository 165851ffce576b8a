"""Compare hearthd with its peers on one model file, or measure any OpenAI-compatible URL."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import platform
import secrets
import signal
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from bench import bandwidth, builds, chart, depth, models, report, servers, twins
from bench.chats import CHATS
from bench.client import Answer, Client, Unmeasured, connect
from bench.depth import DEPTH
from bench.models import find_file
from bench.pictures import PICTURES
from bench.prompts import Prose
from bench.report import ROWS, Results, Sample
from bench.scaling import SCALING
from bench.two_models import PAIR, SWAP
from bench.workloads import WORKLOADS, Trial
from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import side_files
from scripts import native

CHOICES = WORKLOADS | DEPTH | SWAP | PAIR | PICTURES | CHATS


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        help=f"as for hearthd (default {models.DEFAULT}), {models.LARGE}, or {twins.PREFIX}NAME[:FORMAT] "
        f"for random weights in the shape of {', '.join(twins.TWINS)}; with --url, the name to ask for",
    )
    add("--servers", help=f"some of {','.join(servers.KINDS)} (default all)")
    add("--only", help=f"some of {','.join(CHOICES)} (default all)")
    add("--scaling", action="store_true", help="instead, hearthd alone at 10x clients and cache entries")
    add("--rounds", type=int, default=3, help="default 3")
    add("--threads", type=int, default=machine.thread_count(), help="default: what hearthd would choose")
    add("--avx2", action="store_true", help="run hearthd and llama-server as built for a CPU with only AVX2")
    add("--seed", default=secrets.token_hex(4), help="repeat an earlier run's prompts")
    add("--url", help="measure this running server and start none")
    add("--key", default="", help="the API key for --url")
    add("--llama-server", metavar="PATH", help="default: a CPU build from the pinned source archive")
    add("--ollama", metavar="PATH", help="default: the one on PATH")
    add("--python", metavar="PATH", help="an interpreter that has llama-cpp-python[server]")
    add("--json", type=Path, metavar="FILE", help="write every sample")
    add("--chart", type=Path, metavar="FILE", help="write an SVG chart")
    add("--from-json", type=Path, metavar="FILE", help="report on an earlier run and measure nothing")
    options = parser.parse_args(argv)

    def chosen(given: str | None, known: list[str]) -> list[str]:
        names = given.split(",") if given else known
        if unknown := sorted(set(names) - set(known)):
            parser.error(f"unknown name {', '.join(unknown)}: choose from {', '.join(known)}")
        return [name for name in known if name in names]

    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if options.scaling and (options.only or options.servers or options.url):
        parser.error("--scaling cannot be combined with --only, --servers or --url")
    if options.url and (options.servers or not options.url.startswith(("http://", "https://"))):
        parser.error("--url must start with http:// or https://, and cannot be combined with --servers")
    if options.avx2 and (options.url or options.llama_server or platform.machine() != "x86_64"):
        parser.error("--avx2 needs an x86 machine, and cannot be combined with --url or --llama-server")
    for output in filter(None, (options.json, options.chart)):
        if not output.parent.is_dir():
            parser.error(f"there is no folder {output.parent} to write {output.name} in")
    options.only = list(SCALING) if options.scaling else chosen(options.only, list(CHOICES))
    known = ["hearthd", *report.PEERS] if options.avx2 else list(servers.KINDS)
    options.servers = ["hearthd"] if options.scaling else chosen(options.servers, known)
    return options


def say(text: str) -> None:
    print(text, file=sys.stderr)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().total / 2**30
    return f"{names[0] if names else platform.machine()}, {cores} CPUs, {memory:.0f} GiB, {platform.system()}"


def evidence(answer: Answer) -> dict[str, Any]:
    seconds = answer.ended - answer.sent
    return {"first_token": answer.wait, "seconds": seconds, "usage": answer.usage, "text": answer.text}


@dataclass
class Entrant:
    """One server in one round, with the workloads that it will run."""

    name: str
    workloads: list[str]
    server: servers.Server | None
    trial: Trial | None = None
    problem: str = ""  # Why it has no trial.


def new_server(
    options: argparse.Namespace, name: str, program: str, workload: str, home: Path
) -> servers.Server:
    context = depth.CONTEXT if workload in DEPTH else servers.CONTEXT
    extras: dict[str, Any] = {"build_variables": builds.avx2_variables()} if options.avx2 else {}
    file = options.file
    if workload in PICTURES:
        file = find_file(models.VISION)
        extras |= {"projector": side_files.projector_of(file)}
    if workload in SWAP | PAIR:
        extras |= {"second": find_file(models.SECOND), "room_for": 1 if workload in SWAP else 2}
    return servers.KINDS[name](program, file, options.threads, home, context, **extras)


async def get_ready(
    options: argparse.Namespace, entrant: Entrant, number: int, stack: contextlib.AsyncExitStack
) -> None:
    server = entrant.server
    try:
        if server:
            stack.callback(server.stop)
            server.start()
            http = await stack.enter_async_context(connect(server.url, server.key))
            client = Client(http, servers.MODEL_NAME, server.request_options(), server.old_schema_format)
        else:
            http = await stack.enter_async_context(connect(options.url, options.key))
            client = Client(http, options.model or servers.MODEL_NAME)
        trial = Trial(client, Prose(f"{options.seed} {number}"), server)
        await trial.warm_up()
    except Unmeasured as problem:
        entrant.problem = str(problem)
    else:
        entrant.trial = trial


async def measure(entrant: Entrant, workload: str, number: int) -> Sample:
    sample = Sample(entrant.name, workload, number)
    row = ROWS[workload]
    try:
        if not entrant.trial:
            raise Unmeasured(entrant.problem)
        sample.value, answers = await row.run(entrant.trial)
    except Unmeasured as problem:
        sample.problem = str(problem)
        say(f"  {workload}, {report.label(entrant.name)}: not measured: {problem}")
        if entrant.server and sample.problem.startswith(("HTTP", "error")):
            say(f"  The end of its log:\n{entrant.server.log_tail(1500)}")
    else:
        sample.answers = [evidence(answer) for answer in answers]
        say(f"  {workload}, {report.label(entrant.name)}: {report.amount(sample.value, row.unit)}")
    return sample


async def take_turns(
    options: argparse.Namespace, programs: dict[str, str], number: int, groups: list[list[str]]
) -> list[Sample]:
    """The machine's speed drifts, so the servers take turns at each workload, while the others are quiet.

    Each group of workloads gets a new process of each server, with empty state.
    """
    async with contextlib.AsyncExitStack() as stack:
        entrants = []
        for workloads, (name, program) in itertools.product(groups, programs.items()):
            if workloads[0] in CHATS and name != "hearthd":
                continue
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hearthd-bench-")))
            server = None if options.url else new_server(options, name, program, workloads[0], home)
            entrants.append(Entrant(name, workloads, server))
        running = [entrant.server for entrant in entrants if entrant.server]
        for entrant in entrants:
            servers.wait_until_quiet(running)
            await get_ready(options, entrant, number, stack)
        samples = []
        for workload, entrant in itertools.product(in_order(groups), entrants):
            if workload in entrant.workloads:
                servers.wait_until_quiet(running)
                samples.append(await measure(entrant, workload, number))
        return samples


def in_order(groups: list[list[str]]) -> list[str]:
    """A deep chat writes right after a shallow one, so that the two can be compared."""
    workloads = list(itertools.chain(*groups))
    if "one" in workloads and "deep-one" in workloads:
        for workload, after in (("deep-cold", 0), ("deep-one", 1)):
            if workload in workloads:
                workloads.remove(workload)
                workloads.insert(workloads.index("one") + after, workload)
    return workloads


def find_programs(options: argparse.Namespace, results: Results) -> dict[str, str]:
    paths = dict.fromkeys(report.PEERS, options.llama_server)
    paths |= {"ollama": options.ollama, "python": options.python}
    programs = {}
    for name in options.servers:
        try:
            programs[name] = servers.find_program(name, paths.get(name))
        except native.SetupError as reason:
            results.skipped[name] = str(reason)
            say(f"Skipping {report.label(name)}: {reason}")
    return programs


def run(options: argparse.Namespace) -> Results:
    results = Results({"rounds": options.rounds, "seed": options.seed, "hardware": hardware()})
    if options.url:
        results.setting["subject"] = f"{options.url} (the hardware is the client's)"
        programs = {"url": ""}
    else:
        options.file = find_file(options.model or models.DEFAULT)
        results.setting["subject"] = (
            f"{options.file.name}, threads {options.threads}, llama-cpp-python {native.version()}"
        ) + (", built for AVX2" if options.avx2 else "")
        if "one" in options.only:
            results.setting["bytes_a_token"] = bandwidth.bytes_a_token(options.file)
        programs = find_programs(options, results)
    # Each group gets processes of its own. More context or a second model would distort the memory figures.
    # The groups of one heat are loaded at the same time.
    heats = [[WORKLOADS | SCALING, DEPTH], [SWAP], [PAIR], [PICTURES], [CHATS]]
    speeds = []
    for number in range(1, options.rounds + 1):
        say(f"Round {number} of {options.rounds}")
        if "bytes_a_token" in results.setting:
            speeds.append(bandwidth.bytes_a_second(options.threads))
            results.setting["bytes_a_second"] = statistics.median(speeds)
        for heat in heats:
            groups = [[name for name in options.only if name in group] for group in heat]
            results.samples += asyncio.run(take_turns(options, programs, number, list(filter(None, groups))))
            if options.json:  # After every heat, so that an interrupted run leaves what it had.
                options.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
        order = list(programs.items())
        programs = dict(order[1:] + order[:1])  # No server is always first.
    return results


def load(file: Path) -> Results:
    raw = json.loads(file.read_text())
    return Results(raw["setting"], raw["skipped"], [Sample(**sample) for sample in raw["samples"]])


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    try:
        results = load(options.from_json) if options.from_json else run(options)
    except (HearthError, native.SetupError, OSError) as error:
        say(str(error))
        return 1
    print(report.markdown(results))
    if options.chart:
        options.chart.write_text(chart.svg(results))
    return 0 if any(sample.value is not None for sample in results.samples) else 1


if __name__ == "__main__":
    # Both signals unwind the stack, which stops the running server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
