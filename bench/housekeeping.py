"""Measure what a delete and a backup cost in a large database, and what another person notices of them."""

import contextlib
import os
import random
import secrets
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from bench import models, servers
from bench.__main__ import hardware, say
from bench.prompts import Prose
from hearthd.store.chat_parts import StoredMessage
from hearthd.store.chats import ChatStore
from hearthd.store.copies import filling
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from scripts import native

_SIZES = (2_000, 20_000)  # Chats of 10 messages.
_FILE_EVERY, _FILE_BYTES = 40, 2_000_000  # 1 GB in the larger.
_PEOPLE = 4
_SAMPLES = 40


class _OneTransaction(Database):
    """Filling the file a synced commit at a time would take many minutes."""

    db: sqlite3.Connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        yield self.db


def fill(state_dir: Path, chats: int) -> list[str]:
    """Returns each person's key. Chat N is the person N % _PEOPLE's."""
    keys = [KeyStore(Database(state_dir).prepare()).add(f"key{number}") for number in range(_PEOPLE)]
    database, generator, paragraphs = _OneTransaction(state_dir), random.Random(0), Prose("").paragraphs
    with filling(database.path) as database.db:
        for number in range(chats):
            # A quota would be summed at each step, which only makes the filling slow.
            store, chat = ChatStore(database, keys[number % _PEOPLE].person.id, None), f"chat{number}"
            messages = [
                StoredMessage(
                    id=str(at),
                    parent=str(at - 1) if at else None,
                    role="assistant" if at % 2 else "user",
                    content=f"{generator.choice(paragraphs)} {secrets.token_hex(4)}",
                )
                for at in range(10)
            ]
            if number % _FILE_EVERY == 0:
                messages[0].files = [store.add_file(chat, "a.jpg", os.urandom(_FILE_BYTES), picture=True)]
            store.add(chat, messages)
    os.sync()
    return [key.secret for key in keys]


def send(http: httpx.Client) -> float:
    """The seconds until a message is acknowledged, which is when it is on the disk."""
    chat = f"/chats/{secrets.token_hex(8)}"
    reply = http.post(f"{chat}/answers", json={"id": "a", "question": "q", "content": "Hello"})
    while reply.raise_for_status() and http.get(chat).json()["writing"]:
        time.sleep(0.05)
    return reply.elapsed.total_seconds()


def sends_during(http: httpx.Client, work: Callable[[], object]) -> list[float]:
    with ThreadPoolExecutor(1) as pool:
        working, seconds = pool.submit(work), []
        while not working.done():
            seconds.append(send(http))
    working.result()
    return seconds


def measure(home: Path, chats: int) -> dict[str, list[float]]:
    keys, figures = fill(home / "state", chats), {}
    server = servers.Hearthd(sys.executable, models.find_file(models.SECOND), 1, home)
    owner, other = (
        httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=120, trust_env=False)
        for key in keys[:2]
    )

    def delete(numbers: range) -> list[float]:
        replies = (owner.delete(f"/chats/chat{number}").raise_for_status() for number in numbers)
        return [reply.elapsed.total_seconds() for reply in replies]

    def back_up() -> None:
        command = [native.ROOT / "app.py", "backup", home / "copy.db", "--state-dir", home / "state"]
        started = time.monotonic()
        subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
        figures["The backup itself"] = [time.monotonic() - started]

    server.start()
    try:
        other.patch("/me/preferences", json={"length": 1})
        figures["Another's send, when quiet"] = [send(other) for _ in range(_SAMPLES)]
        counters = server.tree()[0].io_counters
        before = counters().write_bytes
        figures["Deleting a chat"] = delete(range(_PEOPLE, _SAMPLES * _FILE_EVERY, _FILE_EVERY))
        say(f"{chats:,} chats: a delete wrote {(counters().write_bytes - before) / _SAMPLES / 1e6:.2f} MB")
        with_files = range(0, _SAMPLES * _FILE_EVERY, _FILE_EVERY)
        figures["Deleting one with a 2 MB file"] = delete(with_files[:10])
        figures["The send, while such chats are deleted"] = sends_during(
            other, lambda: delete(with_files[10:])
        )
        figures["The send, during a backup"] = sends_during(other, back_up)
    finally:
        server.stop()
    return figures


def main() -> None:
    columns = []
    for chats in _SIZES:
        with tempfile.TemporaryDirectory(dir=native.build_home()) as home:  # /tmp may be in RAM.
            columns.append(measure(Path(home), chats))
    print(f"Milliseconds: the median, and the longest. Hardware: {hardware()}.\n")
    print("| |", *(f"{chats:,} chats |" for chats in _SIZES))
    print("|---|" + "--:|" * len(_SIZES))
    for name in columns[0]:
        samples = ([seconds * 1000 for seconds in column[name]] for column in columns)
        print(f"| {name} |", *(f"{statistics.median(each):,.0f} ({max(each):,.0f}) |" for each in samples))


if __name__ == "__main__":
    main()
