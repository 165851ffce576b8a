"""Measures what large requests cost, and whether a refused one delays a stream. Linux only."""

import json
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

from tests.harness import Server, sse_data, user

SENTENCE = "The kettle is on and the bread is in the oven. "
COUNT, CHAT = "/v1/messages/count_tokens", "/v1/chat/completions"


def fields(count, salt):
    properties = {f"field_{salt}_{number}": {"type": "string"} for number in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def chat(**extra):
    return CHAT, {"messages": user("Hi"), "max_tokens": 1, **extra}


def turns(count):
    return [{"role": ("user", "assistant")[n % 2], "content": SENTENCE} for n in range(count + 1)]


def tools(count, salt):
    return [
        {"name": f"tool_{n}", "description": SENTENCE, "input_schema": fields(4, salt)} for n in range(count)
    ]


# The usual size, and a request of any size. Counting tokens keeps the model's own time out of the figures.
GROWING = {
    "sentences in a message": (1000, lambda n, _: (COUNT, {"messages": user(SENTENCE * n)})),
    "messages": (200, lambda n, _: (COUNT, {"messages": turns(n)})),
    "tools": (40, lambda n, salt: (COUNT, {"messages": user("Hi"), "tools": tools(n, salt)})),
    "stop strings": (20, lambda n, salt: chat(stop=[f"end {salt} {at}" for at in range(n)])),
    "schema fields": (100, lambda n, salt: chat(json_schema=fields(n, salt))),
}
REFUSED = {
    "a 7 MB prompt": chat(messages=user(SENTENCE * 149_000)),
    "7 MB with no spaces": chat(messages=user("a" * 7_000_000)),
    "7 MB of brackets": chat(extra=[[]] * 1_750_000),
    "a 34 MB body": chat(messages=user("a" * 34_000_000)),
}


def cost(server, path, content, at_once=1):
    """Seconds, how many MB the peak rose above the start, and the highest status."""
    folders = [Path(f"/proc/{process.pid}") for process in (server.process, *server.model_processes())]

    def peak():
        statuses = [(folder / "status").read_text() for folder in folders]
        return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1000

    for folder in folders:
        (folder / "clear_refs").write_text("5")
    before, started = peak(), time.monotonic()
    with ThreadPoolExecutor(at_once) as pool:
        status = max(pool.map(lambda _: server.http.post(path, content=content).status_code, range(at_once)))
    return time.monotonic() - started, max(0, peak() - before), status


def longest_pause(server, meanwhile):
    body = {"messages": user("Tell a story."), "max_tokens": 100, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", CHAT, json=body) as response, ThreadPoolExecutor(1) as pool:
        arrivals = []
        for _ in sse_data(response):
            arrivals.append(time.monotonic())
            if len(arrivals) == 10:
                result = pool.submit(meanwhile)
    return max(b - a for a, b in pairwise(arrivals[5:])), result.result()


def main(server):
    for name, (usual, make) in GROWING.items():
        for size in (usual, 10 * usual):
            requests = [make(size, salt) for salt in range(6)]
            runs = [cost(server, path, json.dumps(body)) for path, body in requests][1:]
            assert {status for *_, status in runs} == {200}
            seconds, megabytes = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
            print(f"{size} {name}: {seconds * 1000:.0f} ms, +{megabytes:.0f} MB")
    print(f"An undisturbed stream's longest pause: {longest_pause(server, lambda: None)[0] * 1000:.0f} ms")
    for name, (path, body) in REFUSED.items():
        content = json.dumps(body).encode()
        pause, (seconds, megabytes, status) = longest_pause(server, partial(cost, server, path, content))
        result = f"{status} in {seconds * 1000:.0f} ms, +{megabytes:.0f} MB"
        print(f"{name}: {result}; a stream paused {pause * 1000:.0f} ms")
    path, body = REFUSED["a 7 MB prompt"]
    seconds, megabytes, status = cost(server, path, json.dumps(body).encode(), 60)
    print(f"60 prompts of 7 MB at once: {status} in {seconds:.1f} s, +{megabytes:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        running = Server(Path(home), "HuggingFaceTB/SmolLM2-135M-Instruct", "--threads", "auto")
        try:
            main(running)
        finally:
            running.stop()
