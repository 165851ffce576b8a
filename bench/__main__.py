"""Compare hearthd with its peers on one model file, or measure any OpenAI-compatible URL."""

import argparse
import asyncio
import itertools
import json
import os
import platform
import secrets
import signal
import statistics
import sys
import tempfile
from dataclasses import asdict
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


async def measure(options: argparse.Namespace, samples: list[Sample], server: servers.Server | None) -> None:
    """Fill in one server's samples for one round."""
    async with connect(server.url if server else options.url, server.key if server else options.key) as http:
        client = Client(http, options.model or servers.MODEL_NAME)
        if server:
            client = Client(http, servers.MODEL_NAME, server.request_options(), server.old_schema_format)
        trial = Trial(client, Prose(f"{options.seed} {samples[0].round}"), server)
        await trial.warm_up()
        for sample in samples:
            row = ROWS[sample.workload]
            try:
                sample.value, answers = await row.run(trial)
            except Unmeasured as problem:
                sample.problem = str(problem)
                say(f"  {sample.workload}: not measured: {problem}")
            else:
                sample.answers = [evidence(answer) for answer in answers]
                say(f"  {sample.workload}: {report.amount(sample.value, row.unit)}")


def take_turn(
    options: argparse.Namespace, name: str, program: str, number: int, workloads: list[str]
) -> list[Sample]:
    """Each turn gets a new process and empty state, and runs while no other server does."""
    say(f"Round {number} of {options.rounds}: {report.label(name)}")
    samples = [Sample(name, workload, number) for workload in workloads]
    context = depth.CONTEXT if workloads[0] in DEPTH else servers.CONTEXT
    extras: dict[str, Any] = {"build_variables": builds.avx2_variables()} if options.avx2 else {}
    file = Path() if options.url else options.file
    if workloads[0] in PICTURES and not options.url:
        file = find_file(models.VISION)
        extras |= {"projector": side_files.projector_of(file)}
    if workloads[0] in SWAP | PAIR and not options.url:
        extras |= {"second": find_file(models.SECOND), "room_for": 1 if workloads[0] in SWAP else 2}
    with tempfile.TemporaryDirectory(prefix="hearthd-bench-") as home:
        server = (
            None
            if options.url
            else servers.KINDS[name](program, file, options.threads, Path(home), context, **extras)
        )
        try:
            if server:
                server.start()
            asyncio.run(measure(options, samples, server))
        except Unmeasured as problem:
            say(f"  not measured: {problem}")
            for sample in samples:
                sample.problem = str(problem)
        finally:
            if server:
                server.stop()
        if server and any(sample.problem.startswith(("HTTP", "error")) for sample in samples):
            say(f"  The end of its log:\n{server.log_tail(1500)}")
    return samples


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
    order = list(programs)
    # Each group gets processes of its own. More context or a second model would distort the memory figures.
    groups = [
        [name for name in options.only if name in group]
        for group in (WORKLOADS | SCALING, DEPTH, SWAP, PAIR, PICTURES, CHATS)
    ]
    speeds = []
    for number in range(1, options.rounds + 1):
        if "bytes_a_token" in results.setting:
            speeds.append(bandwidth.bytes_a_second(options.threads))
            results.setting["bytes_a_second"] = statistics.median(speeds)
        for workloads, name in itertools.product(filter(None, groups), order):
            if workloads[0] in CHATS and name != "hearthd":
                continue
            results.samples += take_turn(options, name, programs[name], number, workloads)
            if options.json:  # After every turn, so that an interrupted run leaves what it had.
                options.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
        order = order[1:] + order[:1]  # No server is always first, on the coolest machine.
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
