"""Measure what SmolLM2 135M gains as a draft model for the 1.7B, on open questions that quote nothing."""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
from collections import defaultdict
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


async def measure(server: Server, *, crowd: bool) -> dict[str, float]:
    figures, chats = {}, list(prompts.FOUR_QUESTIONS)
    async with connect(server.url, server.key) as http:
        client = Client(http, MODEL_NAME, _SAMPLING)
        await client.ask(prompts.WARM_UP, 8)
        for name, temperature in (("greedy", 0), ("0.7", 0.7)):
            answers = [await client.ask(chat, _TOKENS, temperature=temperature) for chat in chats]
            figures[name] = statistics.harmonic_mean([each.rate for each in answers])
        if crowd:
            answers = await finish(*(client.ask(chat, _TOKENS // 2) for chat in chats))
            figures["four"] = sum(each.tokens for each in answers) / span(answers)
    return figures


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
    figures: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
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
        for _ in range(args.rounds):
            for name, server in servers.items():
                figures[name].append(asyncio.run(measure(server, crowd=name in ("none", "draft"))))
    for name, rounds in figures.items():
        for key in rounds[0]:
            rates = [round(each[key], 1) for each in rounds]
            print(f"{name}, {key}: {statistics.median(rates)} tokens a second, of {rates}")


if __name__ == "__main__":
    main()
