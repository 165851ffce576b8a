"""Checks hearthd on this machine's GPU, and prints a report to paste into a bug.

The first run downloads two small models, writes two twins and compiles llama-server. Later ones need no
network.
"""

import argparse
import asyncio
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bench import builds, models, prompts, servers
from bench.__main__ import hardware
from bench.client import Client, connect
from hearthd import __version__
from scripts import native
from tests.harness import ROOT, Server
from tests.ops.test_workers import worker
from tests.pictures.kit import asking, picture_part, word

FRANCE, PASTE = "What is the capital of France?", prompts.Prose("gpu").paste("paste")
THREADS = len(os.sched_getaffinity(0))
LIST_DEVICES = """
from hearthd.runtime.llama.devices import all_devices, choose_devices
for each in choose_devices((), all_devices()):
    print(each.free_memory, each.name, each.description)
"""


def gpus():
    """Each one's free bytes, and its name."""
    lines = subprocess.check_output([sys.executable, "-c", LIST_DEVICES], cwd=ROOT, text=True).splitlines()
    return [(int(line.split()[0]), line.split(maxsplit=1)[1]) for line in lines]


class Checks:
    def __init__(self, folder, stand_in):
        self.folder, self.stand_in = folder, stand_in
        self.flags = ("--rpc", stand_in.address) if stand_in else ()
        self.devices = ["RPC0"] if stand_in else [name.split()[0] for _, name in gpus()]
        names = (
            models.SECOND,
            models.VISION,
            "twin:gemma-4-e2b",
            "twin:gemma-4-e2b-head",
            "twin:qwen3-30b-a3b",
        )
        self.small, self.vision, self.gemma, self.head, self.mixture = map(models.find_file, names)
        self.peer = builds.llama_server()

    @contextlib.contextmanager
    def serving(self, model, *flags):
        server = Server(
            self.folder / model.stem, model, "--threads", THREADS, "--ctx", 4096, *self.flags, *flags
        )
        try:
            yield server
        finally:
            assert server.stop() == 0, server.log[-500:]

    def room(self, size):
        return "--model-memory", ",".join(
            f"{name}={int(size / len(self.devices)) >> 20}M" for name in self.devices
        )

    def in_use(self):
        if self.stand_in:
            return psutil.Process(self.stand_in.process.pid).memory_info().rss
        return -sum(free for free, _ in gpus())

    def whole_offload(self):
        with self.serving(self.small) as server:
            assert "Paris" in answer(server, FRANCE)
            assert (on := layers(server))[0] == on[1], on
            return plan(server)

    def partial_offload(self):
        with self.serving(self.small, "--gpu-layers", 15) as server:
            assert "Paris" in answer(server, FRANCE) and layers(server)[0] == 15
        with self.serving(self.gemma, *self.room(1.5e9)) as server:
            assert answer(server, PASTE) and 0 < (on := layers(server))[0] < on[1], plan(server)
            return plan(server)

    def experts_in_ram(self):
        with self.serving(self.mixture, *self.room(0.7 * self.mixture.stat().st_size)) as server:
            assert answer(server, PASTE) and "experts" in plan(server), plan(server)
            return plan(server)

    def a_picture(self):
        with self.serving(self.vision) as server:
            said = answer(server, asking(picture_part(word("GARDEN")), "What word is written?"))
            assert "garden" in said.lower(), said
            return plan(server)

    def drafts(self):
        with self.serving(self.gemma, "--draft-model", self.head) as server:
            assert answer(server, FRANCE) and "drafts with" in server.log
        with self.serving(self.small, "--draft-model", self.small) as server:
            assert "drafts with" in server.log and "Paris" in answer(server, FRANCE)
            answer(server, f"Repeat exactly:\n{PASTE[1]['content'][:900]}", max_tokens=128)
            right, all_ = (server.metric(f"{name}_tokens_total") for name in ("accepted_draft", "drafted"))
            assert right > 0
            return f"{right:.0f} of {all_:.0f} guesses were right"

    def the_cache_across_a_restart(self):
        replies = []
        for _ in range(2):
            with self.serving(self.small) as server:
                replies.append(server.chat(PASTE, temperature=0).json())
        usage = replies[1]["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert cached > 0.9 * usage["prompt_tokens"], usage
        assert replies[0]["choices"] == replies[1]["choices"], replies
        return f"{cached} of {usage['prompt_tokens']} tokens came from the disk"

    def the_plan_against_real_use(self):
        before = self.in_use()
        with self.serving(self.gemma, "--no-drafts") as server:
            answer(server, prompts.Prose("plan").paste("paste"))
            planned = server.http.get("/api/ps").json()["models"][0]["size_vram"]
            used = self.in_use() - before
        said = f"{planned / 1e6:.0f} MB were planned, and {used / 1e6:.0f} used"
        assert 0.6 * planned < used < 1.1 * planned, said
        return said

    def against_llama_server(self):
        figures = []
        for kind, program in ((servers.Hearthd, sys.executable), (servers.LlamaServer, self.peer)):
            (home := self.folder / kind.__name__).mkdir()
            server = kind(program, self.gemma, THREADS, home, flags=self.flags)
            try:
                server.start()
                figures.append(asyncio.run(race(server)))
            finally:
                server.stop()
        pairs = zip(("writing", "reading"), *figures, strict=True)
        return "; ".join(f"{name} {ours:.0f} tokens/s against {theirs:.0f}" for name, ours, theirs in pairs)


async def race(server):
    async with connect(server.url, server.key) as http:
        client = Client(http, servers.MODEL_NAME)
        await client.ask(prompts.WARM_UP, 8)
        written = [(await client.ask(chat, 48)).rate for chat in prompts.FOUR_QUESTIONS[:3]]
        read = await client.ask(PASTE, 2)
        return statistics.median(written), read.usage["prompt_tokens"] / read.wait


def answer(server, messages, **fields):
    reply = server.chat(messages, **{"temperature": 0, "max_tokens": 12} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def plan(server):
    return re.search(r"context \d+, parallel.*", server.log)[0]


def layers(server):
    return tuple(map(int, re.search(r"(\d+) of (\d+) layers", plan(server)).groups()))


def main():
    names = [name for name in vars(Checks) if name[0] != "_" and name not in ("serving", "room", "in_use")]
    parser = argparse.ArgumentParser("make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--worker", action="store_true", help="use a worker on loopback as the device")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args, failed = parser.parse_args(), False
    if not (args.worker or gpus()):
        sys.exit("This build sees no GPU. `python app.py doctor` says why. ARGS=--worker runs without one.")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stand_in = args.worker and stack.enter_context(worker(Path(folder, "worker.log"), threads=THREADS))
        checks = Checks(Path(folder), stand_in)
        print(
            f"hearthd {__version__}, llama-cpp-python {native.version()} {builds.cmake_args()}\n{hardware()}"
        )
        print(
            *["A worker on loopback"]
            if stand_in
            else (f"{name}, {free >> 20} MiB free" for free, name in gpus()),
            sep="\n",
        )
        for name in args.only:
            began = time.monotonic()
            try:
                result = f"ok. {getattr(checks, name)()}"
            except Exception as error:
                failed, result = True, f"FAILED. {type(error).__name__}: {str(error)[-1500:]}"
            line = f"- {name.replace('_', ' ')} ({time.monotonic() - began:.0f} s): {result}"
            print(line.replace(str(Path.home()), "~"), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
