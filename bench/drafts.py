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
from bench.servers import MODEL_NAME, Hearthd, LlamaServer, Server
from bench.workloads import finish, span

_TOKENS = 128
_SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}


def useless(draft: Path, folder: Path) -> Path:
    """As costly and as sure of itself, but with its words shuffled."""
    (path := folder / "useless.gguf").write_bytes(draft.read_bytes())
    [words] = [each.data for each in gguf.GGUFReader(path, "r+").tensors if each.name == "token_embd.weight"]
    words[:] = np.random.default_rng(0).permutation(words)
    return path


async def measure(servers: dict[str, Server]) -> dict[tuple[str, str], float]:
    """Tokens a second. The servers take turns at each question, since the machine's speed drifts."""
    rates: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        clients = {
            name: Client(await stack.enter_async_context(connect(each.url, each.key)), MODEL_NAME, _SAMPLING)
            for name, each in servers.items()
        }
        for client in clients.values():
            await client.ask(prompts.WARM_UP, 8)
        for temperature, chat, name in product((0, 0.7), prompts.FOUR_QUESTIONS, clients):
            answer = await clients[name].ask(chat, _TOKENS, temperature=temperature)
            rates[name, f"temperature {temperature}"].append(answer.rate)
        for name in [name for name in ("none", "draft", "draft", "none") if name in clients]:
            answers = await finish(
                *(clients[name].ask(chat, _TOKENS // 2) for chat in prompts.FOUR_QUESTIONS)
            )
            rates[name, "four streams"].append(sum(each.tokens for each in answers) / span(answers))
    return {key: statistics.harmonic_mean(each) for key, each in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.drafts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draft", default=models.SECOND)
    parser.add_argument(
        "--peer",
        action="append",
        help="llama-server's most tokens and least confidence: 3,0.5. 0,0 is no draft",
    )
    parser.add_argument("--only", nargs="+", help="of none, draft, useless and the peers")
    args = parser.parse_args()
    say(hardware())
    model, draft, threads = (
        models.find_file(models.LARGE),
        models.find_file(args.draft),
        len(os.sched_getaffinity(0)),
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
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
        servers = {name: servers[name] for name in args.only or servers}
        for server in servers.values():
            server.home.mkdir()
            running.callback(server.stop)
            server.start()
        rounds = [asyncio.run(measure(servers)) for _ in range(args.rounds)]
    for name, workload in rounds[0]:
        rate = statistics.median(each[name, workload] for each in rounds)
        ratios = [round(each[name, workload] / each.get(("none", workload), rate), 3) for each in rounds]
        gain = statistics.median(ratios)
        print(f"{name}, {workload}: {rate:.1f} tokens a second, and {gain} times none's, of {ratios}")


if __name__ == "__main__":
    main()
