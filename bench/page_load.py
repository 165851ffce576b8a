"""Time the page with many chats and a long one, in a Chromium whose CPU is slowed to a cheap phone's."""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

import httpx
from playwright.sync_api import Browser, sync_playwright

from bench import servers
from bench.models import find_file
from bench.page import DEFAULT_MODEL, FLAGS, find_chromium

_CHATS = 2000
_MESSAGES = 1000
_KEYS = 20
_PARAGRAPHS = Path(__file__).with_name("prose.txt").read_text().split("\n\n")

# Each gives milliseconds, once the frame that shows its result has been drawn.
_UNTIL = """async (selector) => {
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    while (!document.querySelector(selector)) await frame();
    await frame();
    return performance.now();
}"""
_TYPE = """async () => {
    const start = performance.now();
    document.querySelector("#text").focus();
    document.execCommand("insertText", false, "a");
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - start;
}"""


def store_chats(http: httpx.Client) -> None:
    generator = random.Random(0)
    for number in range(_CHATS):
        length = _MESSAGES if number == 0 else 2
        messages = []
        for at in range(length):
            paragraph = generator.choice(_PARAGRAPHS)
            is_answer = at % 2 == 1
            messages.append(
                {
                    "id": str(at),
                    "parent": str(at - 1) if at else None,
                    "role": "assistant" if is_answer else "user",
                    "content": f"**Part {at}**\n\n{paragraph}\n\n- one\n- two"
                    if is_answer
                    else paragraph[:120],
                }
            )
        updated = 1_800_000_000_000 - number * 10_000_000
        chat = {"id": f"chat{number}", "title": f"Chat {number}", "updated": updated, "messages": messages}
        http.post("/chats", json=chat).raise_for_status()


def measure(browser: Browser, server: servers.Server, slowdown: int) -> dict[str, float]:
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{server.url}/#key={server.key}")
        page.wait_for_selector("#chats a")
        context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": slowdown})
        page.reload(wait_until="commit")
        listed = page.evaluate(_UNTIL, "#chats a")
        clicked = page.evaluate("location.hash = 'chat=chat0', performance.now()")
        opened = page.evaluate(_UNTIL, "#log article:last-child strong")
        finished = page.evaluate(_UNTIL, "#log article:nth-of-type(2) strong")
        keys = [page.evaluate(_TYPE) for _ in range(_KEYS)]
    return {
        f"Loading the page, with {_CHATS:,} chats": listed,
        f"Opening a chat of {_MESSAGES:,} messages": opened - clicked,
        "Until all that it shows is rendered": finished - clicked,
        "A key pressed there": statistics.median(keys),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.page_load", description=__doc__)
    parser.add_argument("--slowdown", type=int, default=4, help="default 4")
    parser.add_argument("--rounds", type=int, default=3, help="default 3")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hearthd-bench-") as home, sync_playwright() as playwright:
        server = servers.Hearthd(sys.executable, find_file(DEFAULT_MODEL), 1, Path(home))
        try:
            server.start()
            headers = {"authorization": f"Bearer {server.key}"}
            with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http:
                store_chats(http)
            browser = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
            rounds = [measure(browser, server, options.slowdown) for _ in range(options.rounds)]
        finally:
            server.stop()
    for name in rounds[0]:
        print(f"{name}: {statistics.median(figures[name] for figures in rounds):.0f} ms")


if __name__ == "__main__":
    main()
