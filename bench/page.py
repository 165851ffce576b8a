"""Measure what the chat page costs: the server's own tokens/s with the page open and with a bare client."""

import argparse
import shutil
import signal
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
from playwright.sync_api import Browser, Page, Playwright, sync_playwright

from bench import servers
from bench.__main__ import DEFAULT_MODEL, find_file, hardware, say
from bench.client import Unmeasured
from hearthd import machine
from hearthd.errors import HearthError

PROMPT = "Explain in detail how to sort a list in Python, with a numbered list of steps and code examples."

# Watching the buttons from outside would poll the page, and that work would be measured too.
_FINISHED = """() => new Promise((resolve) => {
    const stop = document.querySelector("#stop");
    new MutationObserver(() => stop.hidden && resolve()).observe(stop, { attributes: true });
    document.querySelector("#send").click();
})"""


def launch(playwright: Playwright, *flags: str) -> Browser:
    """The Chromium on PATH, with its own background traffic turned off."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        raise HearthError("Chromium is not on PATH. On Debian: sudo apt-get install chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    plain = ["--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"]
    return playwright.chromium.launch(executable_path=program, args=[*quiet, *plain, *flags])


def totals(http: httpx.Client) -> tuple[float, float]:
    """The sum and the count of the server's own seconds per token, one entry for each answer."""
    values = dict(line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines())
    return float(values["hearthd_per_token_seconds_sum"]), float(values["hearthd_per_token_seconds_count"])


def ask_bare(http: httpx.Client, tokens: int) -> None:
    body: dict[str, Any] = {"messages": [{"role": "user", "content": PROMPT}], "stream": True}
    http.post("/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": tokens}).raise_for_status()


def ask_page(page: Page) -> None:
    page.get_by_role("textbox", name="Message").fill(PROMPT)
    page.wait_for_timeout(300)
    page.evaluate(_FINISHED)
    page.get_by_role("link", name="New chat").click()


def open_page(browser: Browser, server: servers.Server, tokens: int) -> Page:
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto(f"{server.url}/#key={server.key}")
    page.get_by_role("button", name="Settings", exact=True).click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Output length").fill(str(tokens))
    page.get_by_role("button", name="Save").click()
    return page


def measure(server: servers.Server, rounds: int, tokens: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {"bare client": [], "page": []}
    headers = {"authorization": f"Bearer {server.key}"}
    http = httpx.Client(base_url=server.url, headers=headers, timeout=900, trust_env=False)
    with http, sync_playwright() as playwright, launch(playwright) as browser:
        page = open_page(browser, server, tokens)
        # Round 0 is not counted. It fills the prompt cache and starts the Markdown process.
        for number in range(rounds + 1):
            for name in sorted(rates, reverse=bool(number % 2)):
                page.wait_for_timeout(1000)  # For the browser to fall quiet.
                seconds, answers = totals(http)
                if name == "page":
                    ask_page(page)
                else:
                    ask_bare(http, tokens)
                seconds_after, answers_after = totals(http)
                if answers_after != answers + 1:
                    raise Unmeasured(f"The {name} got no answer: {server.log_tail(400)}")
                if number:
                    rates[name].append(1 / (seconds_after - seconds))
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
        with tempfile.TemporaryDirectory(prefix="hearthd-bench-") as home:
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
