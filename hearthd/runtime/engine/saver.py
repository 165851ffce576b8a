"""Copies idle slots to the prompt cache a block at a time, so that nobody waits for a whole chat."""

import time
from collections.abc import Callable, Iterator

from hearthd.runtime.engine.cache.tiers import BLOCK, PromptCache
from hearthd.runtime.engine.pool import Pool, Slot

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

    def start_afresh(self) -> None:
        self._saving = None

    def save_a_block(self) -> bool:
        """Returns False if no block is unsaved, or the disk is behind."""
        if backlog := self._cache.backlog():
            backlog.add_done_callback(lambda _: self._wake())
            return False
        self._saving = self._saving or self._pool.save(self._pool.unsaved())
        for _ in self._saving:
            return True
        self._saving = self._next_at = None
        return False

    def save_between_steps(self, awaited: list[Slot]) -> bool:
        """A step changes the pool, so each call starts afresh and finds the first block that is missing."""
        started = time.monotonic()
        self._saving = None
        pool = self._pool
        unsaved = pool.unsaved()
        if urgent := [slot for slot in awaited if slot in unsaved]:
            # This goes on even if the disk is behind. The blocks then go to RAM alone, as in an eviction.
            for _ in pool.save(urgent):
                if time.monotonic() > started + _URGENT_SECONDS:
                    break
            return True
        # What a slot shares with a running job is saved when that job ends.
        due = [slot for slot in unsaved if len(slot.tokens) - pool.shared_with_busy(slot) > BLOCK]
        if not due:
            self._next_at = None
        elif self._next_at is None:
            self._next_at = started + _DELAY_SECONDS
        elif started >= self._next_at and not self._cache.backlog():
            next(pool.save(due), None)
            self._next_at = started + (time.monotonic() - started) / _BUSY_SHARE
        return False
