"""Measure what SmolLM2 135M gains as a draft model for the 1.7B, on open questions that quote nothing."""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import gguf
import numpy as np

from bench import builds, models, prompts
from bench.__main__ import hardware, say
from bench.client import Client, connect
from bench.servers import MODEL_NAME, Hearthd, LlamaServer, Server, wait_until_quiet
from bench.workloads import finish, span

_TOKENS = 128
_TEMPERATURES = {"greedy": 0.0, "temperature 0.7": 0.7}
_FOUR = "four streams"
_SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}


def useless(draft: Path, folder: Path) -> Path:
    """As costly and as sure of itself, but with its words shuffled."""
    (path := folder / "useless.gguf").write_bytes(draft.read_bytes())
    [words] = [each.data for each in gguf.GGUFReader(path, "r+").tensors if each.name == "token_embd.weight"]
    words[:] = np.random.default_rng(0).permutation(words)
    return path


async def measure(servers: dict[str, Server], workload: str) -> dict[str, float]:
    """Tokens a second. The servers take turns at each question, since the machine's speed drifts."""
    rates: defaultdict[str, list[float]] = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        clients = {}
        for name, server in servers.items():
            # A server that had seen these questions would draft from its earlier answers.
            stack.callback(server.stop)
            server.start()
            http = await stack.enter_async_context(connect(server.url, server.key))
            clients[name] = Client(http, MODEL_NAME, _SAMPLING)
            await clients[name].ask(prompts.WARM_UP, 8)
        if workload == _FOUR:
            for name, client in clients.items():
                wait_until_quiet(list(servers.values()))
                answers = await finish(*(client.ask(chat, _TOKENS // 2) for chat in prompts.FOUR_QUESTIONS))
                rates[name].append(sum(each.tokens for each in answers) / span(answers))
        else:
            for chat, name in product(prompts.FOUR_QUESTIONS, clients):
                wait_until_quiet(list(servers.values()))
                answer = await clients[name].ask(chat, _TOKENS, temperature=_TEMPERATURES[workload])
                rates[name].append(answer.rate)
    return {name: statistics.harmonic_mean(each) for name, each in rates.items()}


def one_round(servers: dict[str, Server]) -> dict[tuple[str, str], float]:
    rates = {}
    for workload in (*_TEMPERATURES, _FOUR):
        chosen = {
            name: each for name, each in servers.items() if workload != _FOUR or name in ("none", "draft")
        }
        for name, rate in asyncio.run(measure(chosen, workload)).items():
            rates[name, workload] = rate
    return rates


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.drafts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draft", default=models.SECOND)
    parser.add_argument(
        "--peer",
        action="append",
        help="llama-server's most tokens and least confidence: 3,0.5. 0,0 is no draft",
    )
    parser.add_argument("--only", nargs="+", help="of none, draft, useless, 'no drafts' and the peers")
    args = parser.parse_args()
    say(hardware())
    model, draft, threads = (
        models.find_file(models.LARGE),
        models.find_file(args.draft),
        len(os.sched_getaffinity(0)),
    )
    with tempfile.TemporaryDirectory() as folder:
        home, servers = Path(folder), dict[str, Server]()
        for name, file in (("none", "none"), ("draft", draft), ("useless", useless(draft, home))):
            servers[name] = Hearthd(
                sys.executable, model, threads, home / name, flags=("--draft-model", file)
            )
        for peer in args.peer or ["0,0", "1,0.6"]:
            most, least = peer.split(",")
            flags = ("--spec-type", "draft-simple", "--spec-draft-model", draft, "--spec-draft-n-max", most)
            more = (*flags, "--spec-draft-p-min", least) if int(most) else ()
            servers[peer] = LlamaServer(builds.llama_server(), model, threads, home / peer, flags=more)
        servers["no drafts"] = Hearthd(sys.executable, model, threads, home / "plain", flags=("--no-drafts",))
        servers = {name: servers[name] for name in args.only or servers}
        for server in servers.values():
            server.home.mkdir()
        rounds = [one_round(servers) for _ in range(args.rounds)]
    for name, workload in rounds[0]:
        rate = statistics.median(each[name, workload] for each in rounds)
        ratios = [round(each[name, workload] / each.get(("none", workload), rate), 3) for each in rounds]
        gain = statistics.median(ratios)
        print(f"{name}, {workload}: {rate:.1f} tokens a second, and {gain} times none's, of {ratios}")


if __name__ == "__main__":
    main()
