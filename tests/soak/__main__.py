import argparse
import asyncio
import contextlib
import http.client
import json
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.harness import Server
from tests.soak.client import Client, Tally

CLIENTS = 32
MEAN_SECONDS_BETWEEN_KILLS = 10
MOST_REQUESTS = 50_000
# Small, so that the pool and both caches fill early and the rest of the run is spent evicting.
FLAGS = ["--threads", "auto", "--ctx", 512, "--queue", 20, "--cache-ram", "64M", "--cache-disk", "128M"]
FLAGS += ["--embedding-model", "sentence-transformers/all-MiniLM-L6-v2"]
KEYS = {
    "one": [],
    "two": [],
    "three": ["--person", "two"],
    "narrow": ["--max-parallel", 2, "--tokens-per-day", 20_000],
    "limited": ["--requests-per-minute", 20],
    "batch": ["--background"],
}


def probe(url, pid, seconds):
    """In a process of its own, so that the clients' event loop is not in the figures."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    process, waits, sizes = psutil.Process(pid), [], []
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        connection.request("GET", "/health")
        assert json.load(connection.getresponse())["status"] in ("ok", "failing")
        waits.append(time.monotonic() - started)
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes.append(sum(each.memory_info().rss for each in [process, *process.children()]) / 1e6)
        time.sleep(0.25)
    return waits, sizes


async def load(server, keys, seconds, least):
    tally, started = Tally(), time.monotonic()

    def going():
        done, elapsed = tally.outcomes.total(), time.monotonic() - started
        return done < MOST_REQUESTS and (elapsed < seconds or (done < least and elapsed < 3 * seconds))

    async def live(number):
        async with httpx.AsyncClient(base_url=server.url, timeout=3 * seconds, trust_env=False) as session:
            client = Client(number, session, keys[number % len(keys)], tally)
            while going():
                await client.act()

    async def kill_models():
        """In the first half only. The second then shows whether a process that lives on grows."""
        rng = random.Random(0)
        while (
            wait := rng.expovariate(1 / MEAN_SECONDS_BETWEEN_KILLS)
        ) < started + seconds / 2 - time.monotonic():
            await asyncio.sleep(wait)
            with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                rng.choice(server.model_processes()).send_signal(rng.choice([signal.SIGKILL, signal.SIGSEGV]))
                tally.kills += 1

    await asyncio.gather(kill_models(), *map(live, range(CLIENTS)))
    return tally


def soak(server, seconds, least):
    keys = [
        json.loads(server.cli("key", "add", name, "--json", *flags).stdout)["key"]
        for name, flags in KEYS.items()
    ]
    time.sleep(1.1)
    process = psutil.Process(server.process.pid)
    server.wait_idle()
    descriptors = process.num_fds()
    with ProcessPoolExecutor(1) as pool:
        probing = pool.submit(probe, server.url, process.pid, seconds)
        tally = asyncio.run(load(server, keys, seconds, least))
        waits, sizes = probing.result()
    server.wait_idle()
    time.sleep(2)

    late = [statistics.median(sizes[len(sizes) * n // 6 : len(sizes) * (n + 1) // 6]) for n in (4, 5)]
    errors = [line for line in server.log.splitlines() if " ERROR " in line]
    unexplained = [line for line in errors if not re.search("was ended by SIG(KILL|SEGV)", line)]
    health = statistics.quantiles(waits, n=100)[-1] * 1000
    print(dict(tally.outcomes.most_common()), *tally.faults[:20], sep="\n")
    print({name: server.metric(f"{name}_total") for name in ("pauses", "prompt_tokens", "completion_tokens")})
    print({tier: server.metric("reused_tokens_total", tier=tier) for tier in ("pool", "ram", "disk")})
    return {
        f"{tally.outcomes.total()} requests": tally.outcomes.total() >= least,
        f"{len(tally.faults)} invalid answers, undocumented refusals or foreign code words": not tally.faults,
        f"{tally.own_word_answers} answers held their own code word": tally.own_word_answers > least / 10,
        f"median memory in the last two sixths: {late[0]:.0f} and {late[1]:.0f} MB": late[1] < late[0] * 1.02,
        f"descriptors: {descriptors} before, {process.num_fds()} after": process.num_fds() <= descriptors,
        f"pool cells still held: {server.metric('pool_tokens'):.0f}": server.metric("pool_tokens") == 0,
        f"/health: {health:.1f} ms at the 99th percentile, {max(waits) * 1000:.0f} ms at most": health <= 100,
        f"{tally.kills} model processes killed, {len(errors)} errors logged": 0 < len(errors) <= tally.kills,
        f"{len(unexplained)} other errors in the log": not unexplained,
    }


def main():
    parser = argparse.ArgumentParser(description="A bounded, mixed load on a loopback server.")
    parser.add_argument("--minutes", type=float, default=15)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), "HuggingFaceTB/SmolLM2-135M-Instruct", *FLAGS)
        try:
            checks = soak(server, minutes * 60, int(2000 * minutes / 15))
        finally:
            status = server.stop()
            print(*[line for line in server.log.splitlines() if " INFO " not in line][:60], sep="\n")
    checks[f"exit status {status}"] = status == 0
    for finding, passed in checks.items():
        print("ok    " if passed else "FAILED", finding)
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
