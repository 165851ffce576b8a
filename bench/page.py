"""Measure what the chat page costs: the server's own tokens/s with the page open and with a bare client."""

import argparse
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from playwright.sync_api import Page, Playwright, sync_playwright

from bench import servers
from bench.__main__ import hardware, say
from bench.client import Unmeasured
from bench.models import find_file
from hearthd import machine
from hearthd.errors import HearthError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The faster the model, the more the page has to draw.
PROMPT = "Explain in detail how to sort a list in Python, with a numbered list of steps and code examples."
QUIET_SECONDS = 0.7  # Before each answer, for the browser to fall idle.

FLAGS = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    # Only names under .test resolve, to loopback.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def find_chromium() -> str:
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if program := shutil.which(name):
            return program
    raise HearthError("Chromium is not on PATH. On Debian: sudo apt-get install chromium")


def wait_for(condition: Callable[[], object], what: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Unmeasured(f"Gave up waiting for {what}.")
        time.sleep(0.2)


@contextmanager
def chromium(profile: Path) -> Iterator[str]:
    """Yields the address to attach to."""
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    window = ["--headless", "--window-size=1280,800", "--remote-debugging-port=0"]
    command = [find_chromium(), *FLAGS, *sandbox, *window, f"--user-data-dir={profile}", "about:blank"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = profile / "DevToolsActivePort"
            wait_for(lambda: port.exists() and port.read_text(), "Chromium to start", 60)
            yield f"http://127.0.0.1:{port.read_text().split()[0]}"
        finally:
            process.terminate()


@contextmanager
def attached(playwright: Playwright, address: str) -> Iterator[Page]:
    """Never during an answer: Playwright is told of every chunk, and that work would be measured too."""
    with playwright.chromium.connect_over_cdp(address) as browser:
        yield browser.contexts[0].pages[0]


def totals(http: httpx.Client) -> tuple[float, float]:
    """The sum and the count of the server's own seconds per token, one entry for each answer."""
    values = dict(line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines())
    return float(values["hearthd_per_token_seconds_sum"]), float(values["hearthd_per_token_seconds_count"])


def ask_bare(http: httpx.Client, tokens: int) -> None:
    body: dict[str, Any] = {"messages": [{"role": "user", "content": PROMPT}], "stream": True}
    http.post("/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": tokens}).raise_for_status()


def set_up(page: Page, server: servers.Server, tokens: int) -> None:
    page.goto(f"{server.url}/#key={server.key}")
    page.wait_for_selector("#model")
    page.get_by_role("button", name="Settings", exact=True).click()
    page.get_by_text("Advanced").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Output length").fill(str(tokens))
    page.get_by_role("button", name="Save").click()


def ask_soon(page: Page) -> None:
    page.get_by_role("link", name="New chat").click()
    page.get_by_role("textbox", name="Message").fill(PROMPT)
    page.evaluate(f"setTimeout(() => document.querySelector('#send').click(), {QUIET_SECONDS * 1000})")


def measure(server: servers.Server, rounds: int, tokens: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {"bare client": [], "page": []}
    headers = {"authorization": f"Bearer {server.key}"}
    http = httpx.Client(base_url=server.url, headers=headers, timeout=900, trust_env=False)

    def rate(name: str) -> float:
        seconds, answers = totals(http)
        if name == "page":
            ended = answers_logged()
            with attached(playwright, address) as page:
                ask_soon(page)
            wait_for(lambda: answers_logged() > ended, "the page's answer", 900)
        else:
            time.sleep(QUIET_SECONDS)
            ask_bare(http, tokens)
        seconds_after, answers_after = totals(http)
        if answers_after != answers + 1:
            raise Unmeasured(f"The {name} got no answer: {server.log_tail(400)}")
        return 1 / (seconds_after - seconds)

    def answers_logged() -> int:
        """Reading the log costs the server nothing. Polling /metrics would."""
        return (server.home / "server.log").read_text().count("/answers ")

    with http, chromium(server.home / "profile") as address, sync_playwright() as playwright:
        with attached(playwright, address) as page:
            set_up(page, server, tokens)
        rate("page")  # Fills the prompt cache and starts the Markdown process.
        for number in range(1, rounds + 1):
            for name in sorted(rates, reverse=number % 2 == 0):
                rates[name].append(rate(name))
                say(f"Round {number} of {rounds}, {name}: {rates[name][-1]:.1f} tokens/s")
    return rates


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.page", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"as for hearthd (default {DEFAULT_MODEL})")
    parser.add_argument("--rounds", type=int, default=7, help="default 7")
    parser.add_argument("--tokens", type=int, default=300, help="in each answer; default 300")
    parser.add_argument("--threads", type=int, default=machine.thread_count(), help="default: hearthd's own")
    options = parser.parse_args(argv)
    if min(options.rounds, options.threads, options.tokens - 1) < 1:
        parser.error("--rounds and --threads must be at least 1, and --tokens at least 2")
    try:
        file = find_file(options.model)
        with tempfile.TemporaryDirectory(prefix="hearthd-bench-", ignore_cleanup_errors=True) as home:
            server = servers.Hearthd(sys.executable, file, options.threads, Path(home))
            try:
                server.start()
                rates = measure(server, options.rounds, options.tokens)
            finally:
                server.stop()
    except (HearthError, Unmeasured) as error:
        say(str(error))
        return 1
    print(f"{file.name}, threads {options.threads}, with the browser on the same machine: {hardware()}\n")
    print("| Client | Median tokens/s | Range |\n|---|---|---|")
    for name, values in rates.items():
        print(f"| {name} | {statistics.median(values):.1f} | {min(values):.1f} to {max(values):.1f} |")
    share = statistics.median(rates["page"]) / statistics.median(rates["bare client"])
    print(f"\nWith the page open, the server runs at {share:.1%} of its speed for a bare client.")
    return 0


if __name__ == "__main__":
    # Both signals unwind the stack, which stops the server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
