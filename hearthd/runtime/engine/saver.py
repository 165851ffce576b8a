"""Copies idle slots to the prompt cache a block at a time, so that nobody waits for a whole chat."""

import time
from collections.abc import Callable, Iterator

from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.pool import Pool

_BUSY_SHARE = 0.05  # The share of the time that goes to saving while jobs run.
_DELAY_SECONDS = 0.25  # A chat that has just ended often goes on at once.
_URGENT_SECONDS = 0.05  # Saving time in each step, while a job waits for the room.


class IdleSaver:
    def __init__(self, pool: Pool, cache: PromptCache, wake: Callable[[], None]) -> None:
        self._pool = pool
        self._cache = cache
        self._wake = wake
        self._saving: Iterator[None] | None = None
        self._next_at: float | None = None

    def save_a_block(self) -> bool:
        """Returns False if no block is unsaved, or the disk is behind."""
        if backlog := self._cache.backlog():
            backlog.add_done_callback(lambda _: self._wake())
            return False
        self._saving = self._saving or self._pool.save_idle()
        for _ in self._saving:
            return True
        self._saving = self._next_at = None
        return False

    def save_between_steps(self, *, urgent: bool) -> bool:
        """A step changes the pool, so each call starts afresh and finds the first block that is missing."""
        started, self._saving, saved = time.monotonic(), None, False
        if not self._pool.unsaved():
            self._next_at = None
        elif urgent:
            # Even if the disk is behind. The blocks then go to RAM alone, as they do in an eviction.
            saved, saving = True, self._pool.save_idle()
            while next(saving, True) is None and time.monotonic() < started + _URGENT_SECONDS:
                pass
        elif self._next_at is None:
            self._next_at = started + _DELAY_SECONDS
        elif started >= self._next_at and not self._cache.backlog():
            saved = self.save_a_block()
            self._next_at = started + (time.monotonic() - started) / _BUSY_SHARE
        self._saving = None
        return saved
