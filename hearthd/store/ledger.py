"""Counts each key's usage in memory, and writes it out away from requests."""

import asyncio
import logging
from collections import Counter, defaultdict
from datetime import date

from hearthd.errors import HearthError
from hearthd.protocol.updates import Usage
from hearthd.store.keys import KeyStore, UsageRow

log = logging.getLogger(__name__)

_DELAY_SECONDS = 1.0
_RETRY_SECONDS = 30.0


class Ledger:
    """For the event loop only. Days are the server's local ones."""

    def __init__(self, store: KeyStore) -> None:
        self._store = store
        self._unwritten: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._writer: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        rows = store.usage(since=date.today().isoformat())
        self._tokens = Counter(
            {(row.name, row.day): row.prompt_tokens + row.completion_tokens for row in rows}
        )

    def tokens_today(self, name: str) -> int:
        return self._tokens[name, date.today().isoformat()]

    def record(self, name: str, usage: Usage) -> None:
        # A cancelled prompt counts as far as it got.
        prompt = usage.cached_tokens + usage.prefill_tokens
        key = name, date.today().isoformat()
        self._tokens[key] += prompt + usage.completion_tokens
        self._unwritten[key].update(
            requests=1,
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
            batch, self._unwritten = self._unwritten, defaultdict(Counter)
            rows = [UsageRow(name, day, **counts) for (name, day), counts in batch.items()]
            try:
                await asyncio.to_thread(self._store.add_usage, rows)
                delay = _DELAY_SECONDS
            except HearthError as error:
                log.warning("Usage is not saved yet: %s", error)
                if self._closing.is_set():
                    return
                for key, counts in batch.items():
                    self._unwritten[key].update(counts)
                delay = _RETRY_SECONDS
