"""Counts usage in memory, and writes it out away from requests."""

import asyncio
import logging
from collections import Counter, defaultdict
from datetime import date
from typing import Literal

from hearthd.errors import HearthError
from hearthd.protocol.updates import Usage
from hearthd.store.database import Database
from hearthd.store.keys import Key
from hearthd.store.usage import UsageRow, add_usage, read_usage

log = logging.getLogger(__name__)

Account = tuple[Literal["key", "person"], str]  # See `accounts_of`.

_DELAY_SECONDS = 1.0
_RETRY_SECONDS = 30.0


class Ledger:
    """For the event loop only. Days are the server's local ones."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        self._writer: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._tokens: Counter[tuple[Account, str]] = Counter()
        self._read_ahead: Counter[tuple[Account, str]] = Counter()
        self._unreadable = False

    def tokens_today(self, account: Account) -> int:
        return self._tokens[account, date.today().isoformat()]

    def read_ahead_today(self, account: Account) -> int:
        """Tokens that were read ahead, and that no answer has been charged for."""
        return self._read_ahead[account, date.today().isoformat()]

    def record_read_ahead(self, key: Key, tokens: int) -> None:
        for account in accounts_of(key.name, key.person):
            self._read_ahead[account, date.today().isoformat()] += tokens

    def read_today(self) -> list[UsageRow]:
        """This call blocks. Damage in the usage table must not keep the server from serving."""
        try:
            rows = read_usage(self._database, days=1)
            self._unreadable = False
        except HearthError as error:
            if not self._unreadable:
                log.warning("Today's usage cannot be read: %s", error)
            rows = []
            self._unreadable = True
        return rows

    def catch_up(self, rows: list[UsageRow]) -> None:
        """Take in what was counted before this start, or by another server on the same folder."""
        saved: Counter[tuple[Account, str]] = Counter()
        for row in rows:
            for account in accounts_of(row.name, row.person):
                saved[account, row.day] += row.prompt_tokens + row.completion_tokens
        self._tokens |= saved

    def record(self, key: Key, usage: Usage, *, requests: int = 1) -> None:
        # A cancelled prompt counts as far as it got.
        prompt = usage.cached_tokens + usage.prefill_tokens
        day = date.today().isoformat()
        for account in accounts_of(key.name, key.person):
            self._tokens[account, day] += prompt + usage.completion_tokens
            self._read_ahead[account, day] -= min(self._read_ahead[account, day], usage.cached_tokens)
        self._unwritten[key.name, day, key.person].update(
            requests=requests,
            prompt_tokens=prompt,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_soon())

    async def close(self) -> None:
        self._closing.set()
        if self._writer:
            await self._writer

    async def _write_soon(self) -> None:
        delay = _DELAY_SECONDS
        while self._unwritten:
            closing = asyncio.create_task(self._closing.wait())
            await asyncio.wait([closing], timeout=delay)
            closing.cancel()
            batch = self._unwritten
            self._unwritten = defaultdict(Counter)
            rows = [
                UsageRow(name, day, **counts, person=person) for (name, day, person), counts in batch.items()
            ]
            try:
                await asyncio.to_thread(add_usage, self._database, rows)
                delay = _DELAY_SECONDS
            except HearthError as error:
                log.warning("Usage is not saved yet: %s", error)
                if self._closing.is_set():
                    return
                for key, counts in batch.items():
                    self._unwritten[key].update(counts)
                delay = _RETRY_SECONDS


def accounts_of(key_name: str, person: str) -> tuple[Account, Account]:
    """`person` is an id. A revoked key's name may be given to someone else, who starts from nothing."""
    return ("key", f"{person} {key_name}"), ("person", person)
