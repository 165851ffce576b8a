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

from bench import builds, prompts, servers
from bench.__main__ import hardware
from bench.client import Client, connect
from hearthd import __version__
from scripts import native
from tests.gpu import models
from tests.harness import ROOT, Server
from tests.ops.test_workers import worker
from tests.pictures.kit import asking, picture_part, word

FRANCE = "What is the capital of France?"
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
    """Each public method is one check, and returns a line for the report."""

    def __init__(self, folder, inputs, stand_in):
        self._folder = folder
        self._inputs = inputs
        self._stand_in = stand_in
        self._flags = ("--rpc", stand_in.address) if stand_in else ()
        self._devices = ["RPC0"] if stand_in else [name.split()[0] for _, name in gpus()]

    @contextlib.contextmanager
    def _serving(self, model, *flags):
        flags = ("--threads", THREADS, "--ctx", 4096, *self._flags, *flags)
        server = Server(self._folder / model.stem, model, *flags)
        server.http.timeout = 900
        try:
            yield server
        finally:
            assert server.stop() == 0, server.log[-500:]

    def _room_for_all_but(self, share, model):
        """The flag that leaves the devices too little room for that share of the model's file."""
        with self._serving(model) as server:
            size = planned_on_devices(server) - share * model.stat().st_size
        each = int(size / len(self._devices)) >> 20
        return "--model-memory", ",".join(f"{name}={each}M" for name in self._devices)

    def _in_use(self):
        if self._stand_in:
            return psutil.Process(self._stand_in.process.pid).memory_info().rss
        return -sum(free for free, _ in gpus())

    def whole_offload(self):
        with self._serving(self._inputs.trained) as server:
            assert "Paris" in answer(server, FRANCE)
            offloaded, total = layers(server)
            assert offloaded == total, plan(server)
            assert "WARNING" not in server.log, server.log
            return plan(server)

    def partial_offload(self):
        with self._serving(self._inputs.trained, "--gpu-layers", 15) as server:
            assert "Paris" in answer(server, FRANCE)
            assert layers(server)[0] == 15, plan(server)
        model = self._inputs.dense
        with self._serving(model, *self._room_for_all_but(0.3, model)) as server:
            assert answer(server, self._inputs.paste)
            offloaded, total = layers(server)
            assert 0 < offloaded < total, plan(server)
            return plan(server)

    def experts_in_ram(self):
        model = self._inputs.mixture
        with self._serving(model, *self._room_for_all_but(0.3, model)) as server:
            assert answer(server, self._inputs.paste)
            assert "experts" in plan(server), plan(server)
            return plan(server)

    def a_picture(self):
        with self._serving(self._inputs.vision) as server:
            said = answer(server, asking(picture_part(word("GARDEN")), "What word is written?"))
            assert "garden" in said.lower(), said
            return plan(server)

    def drafts(self):
        model, head = self._inputs.with_head
        with self._serving(model, "--draft-model", head) as server:
            assert answer(server, FRANCE)
            assert "drafts with" in server.log, server.log
        trained = self._inputs.trained
        with self._serving(trained, "--draft-model", trained) as server:
            assert "drafts with" in server.log, server.log
            assert "Paris" in answer(server, FRANCE)
            answer(server, f"Repeat exactly:\n{self._inputs.paste[1]['content'][:900]}", max_tokens=128)
            accepted = server.metric("accepted_draft_tokens_total")
            assert accepted > 0
            return f"{accepted:.0f} of {server.metric('drafted_tokens_total'):.0f} guesses were right"

    def the_cache_across_a_restart(self):
        messages = [{"role": "system", "content": "This chat is kept."}, *self._inputs.paste[1:]]
        replies = []
        for _ in range(2):
            with self._serving(self._inputs.trained) as server:
                replies.append(server.chat(messages, temperature=0).json())
        usage = replies[1]["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert cached > 0.9 * usage["prompt_tokens"], usage
        assert replies[0]["choices"] == replies[1]["choices"], replies
        return f"{cached} of {usage['prompt_tokens']} tokens came from the disk"

    def the_plan_against_real_use(self):
        messages = [{"role": "system", "content": "This chat is new."}, *self._inputs.paste[1:]]
        before = self._in_use()
        with self._serving(self._inputs.dense, "--no-drafts") as server:
            answer(server, messages)
            planned = planned_on_devices(server)
            used = allocated_by_software_device(server) or self._in_use() - before
        said = f"{planned / 1e6:.0f} MB were planned, and {used / 1e6:.0f} used"
        assert 0.6 * planned < used < 1.1 * planned, said
        return said

    def against_llama_server(self):
        figures = []
        for kind, program in (
            (servers.Hearthd, sys.executable),
            (servers.LlamaServer, builds.llama_server()),
        ):
            home = self._folder / kind.__name__
            home.mkdir()
            server = kind(program, self._inputs.dense, THREADS, home, flags=self._flags)
            try:
                server.start()
                figures.append(asyncio.run(race(server, self._inputs.paste)))
            finally:
                server.stop()
        pairs = zip(("writing", "reading"), *figures, strict=True)
        return "; ".join(f"{name} {ours:.0f} tokens/s against {theirs:.0f}" for name, ours, theirs in pairs)


async def race(server, paste):
    async with connect(server.url, server.key) as http:
        client = Client(http, servers.MODEL_NAME)
        await client.ask(prompts.WARM_UP, 8)
        written = [(await client.ask(chat, 48)).rate for chat in prompts.FOUR_QUESTIONS[:3]]
        read = await client.ask(paste, 2)
        return statistics.median(written), read.usage["prompt_tokens"] / read.wait


def planned_on_devices(server):
    return server.http.get("/api/ps").json()["models"][0]["size_vram"]


def allocated_by_software_device(server):
    """Mesa's software device reports the whole machine's free memory, which says little about the model.

    It keeps all that it allocates in one mapped file, so that file is measured. A real GPU has none.
    """
    [process] = server.model_processes()
    return sum(mapping.size for mapping in process.memory_maps() if "allocation fd" in mapping.path)


def answer(server, messages, **fields):
    reply = server.chat(messages, **{"temperature": 0, "max_tokens": 12} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def plan(server):
    return re.search(r"context \d+, parallel.*", server.log)[0]


def layers(server):
    return tuple(map(int, re.search(r"(\d+) of (\d+) layers", plan(server)).groups()))


def main():
    names = [name for name in vars(Checks) if not name.startswith("_")]
    parser = argparse.ArgumentParser("make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--worker", action="store_true", help="use a worker on loopback as the device")
    parser.add_argument(
        "--small", action="store_true", help="small models and no race, for a software device"
    )
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    chosen = [name for name in args.only if not (args.small and name == "against_llama_server")]
    failed = False
    if not (args.worker or gpus()):
        sys.exit("This build sees no GPU. `python app.py doctor` says why. ARGS=--worker runs without one.")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stand_in = args.worker and stack.enter_context(worker(Path(folder, "worker.log"), threads=THREADS))
        inputs = models.small(Path(folder)) if args.small else models.full_size()
        checks = Checks(Path(folder), inputs, stand_in)
        print(
            f"hearthd {__version__}, llama-cpp-python {native.version()} {builds.cmake_args()}\n{hardware()}"
        )
        print(
            *["A worker on loopback"]
            if stand_in
            else (f"{name}, {free >> 20} MiB free" for free, name in gpus()),
            sep="\n",
        )
        for name in chosen:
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
