"""Accounts for the KV pool: which sequence holds which tokens, and how many cells are free."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from hearthd.protocol.scopes import is_unsent, tag_of
from hearthd.runtime.engine.backend import Backend
from hearthd.runtime.engine.cache.tiers import BLOCK, PromptCache
from hearthd.runtime.engine.tiles import position_of

_QUICK_SAVE = 4 * BLOCK  # Tokens. A slot no longer than this may be saved in one go.
_CHECKPOINT_BYTES_A_TOKEN = 256 << 10  # The most that checkpoints should add to the cache, on average.
CLOSEST_CHECKPOINTS = 64  # Tokens. Each checkpoint also ends a slice of the prefill.


@dataclass(eq=False)
class Slot:
    """One of the pool's sequences. When its job ends it keeps its tokens for the chat's next turn."""

    id: int
    scope: str = ""
    tokens: array[int] = field(default_factory=lambda: array("i"))
    busy: bool = False
    restored: bool = True  # False while it is being restored, when its state is not yet usable.
    saved: bool = True
    last_used: int = 0


class Pool:
    def __init__(self, backend: Backend, cache: PromptCache) -> None:
        self._backend = backend
        self._cache = cache
        self._clock = itertools.count(1)
        self.slots = [Slot(number) for number in range(backend.sequences)]
        self.checkpoint_gap = max(CLOSEST_CHECKPOINTS, backend.checkpoint_bytes // _CHECKPOINT_BYTES_A_TOKEN)
        # How many leading cells each pair of slots has in common.
        self._shared = [[0] * len(self.slots) for _ in self.slots]

    def used(self, *, busy_only: bool = False) -> int:
        return self._cells_of([slot for slot in self.slots if slot.tokens and (slot.busy or not busy_only)])

    def saved_by_sharing(self, tokens: int) -> int:
        """The cells that a copy of this many tokens shares. The copy needs a sliding window of its own."""
        return max(0, tokens - self._backend.window)

    @property
    def free_cells(self) -> int:
        """Cells that are free, or can be freed without disturbing a job."""
        return self._backend.cells - self.used(busy_only=True)

    def shared_with_busy(self, slot: Slot) -> int:
        if slot.busy:
            return len(slot.tokens)
        return max((self._shared[slot.id][other.id] for other in self.slots if other.busy), default=0)

    def evict_for(self, cells: int, keep: Slot | None = None) -> bool:
        """Evict idle slots, oldest first, until `cells` are free."""
        for slot in self._victims(cells, keep):
            self._evict(slot)
        return self._backend.cells - self.used() >= cells

    def evict_saved(self) -> None:
        """Empty the idle slots that the cache already holds."""
        for slot in self.slots:
            if slot.tokens and slot.saved and not slot.busy:
                self.cut(slot, 0)

    def acquire(self, scope: str, source: Slot | None, length: int) -> Slot:
        """A slot with the first `length` tokens of `source`: a copy, or else `source` itself."""
        slot = self._slot_for(source, length)
        if slot is source and is_unsent(scope) and not is_unsent(slot.scope):
            self._save(slot)  # The chat's own work must outlast its unsent files.
        takes_over = slot is source and length == len(source.tokens)
        if not takes_over:
            if slot is not source:
                self._evict(slot)
            if source and not self.evict_for(length - self.saved_by_sharing(length), keep=source):
                slot = source  # There is no room for a second window, so the source is saved and truncated.
            if slot is source:
                self._save(slot)
            if source:
                self._copy(source, slot, length)
        slot.scope = scope
        slot.busy = True
        return slot

    def release(self, slot: Slot) -> None:
        if not slot.restored:
            self.cut(slot, 0)
        slot.busy = False
        slot.restored = True
        slot.saved = not slot.tokens
        slot.last_used = next(self._clock)

    def forget(self, prefix: bytes) -> None:
        """Empty the idle slots whose scope's tag starts with `prefix`, without saving them."""
        for slot in self.slots:
            if not slot.busy and tag_of(slot.scope).startswith(prefix):
                self.cut(slot, 0)
                slot.saved = True

    def position(self, slot: Slot, index: int) -> int:
        return position_of(slot.tokens, index) if self._backend.mrope else index

    def cut(self, slot: Slot, length: int) -> None:
        self._backend.cut(slot.id, self.position(slot, length))
        del slot.tokens[length:]
        self._share(slot, [min(length, shared) for shared in self._shared[slot.id]])

    def checkpoint(self, slot: Slot) -> None:
        # A negative id is within a tile, where no sequence can resume.
        if self._backend.needs_checkpoints and self._cache.enabled and slot.tokens[-1] >= 0:
            self._cache.add_checkpoint(
                slot.scope, slot.tokens, lambda: self._backend.save_checkpoint(slot.id)
            )

    def unsaved(self) -> list[Slot]:
        """Idle slots that the cache lacks, oldest first."""
        slots = [slot for slot in self.slots if not (slot.busy or slot.saved) and self._cache.enabled]
        return sorted(slots, key=lambda slot: slot.last_used)

    def slow_evictions(self, source: Slot | None, length: int, cells: int) -> list[Slot]:
        """The long chats that `acquire`, and then `evict_for`, would each save in one go."""
        target = self._slot_for(source, length)
        taken_over = target if target is source and length == len(target.tokens) else None
        evicted = [target, *self._victims(cells, taken_over)]
        long_unsaved = [slot for slot in self.unsaved() if len(slot.tokens) > _QUICK_SAVE]
        return [slot for slot in long_unsaved if slot in evicted and slot is not taken_over]

    def save(self, slots: list[Slot]) -> Iterator[None]:
        """Copy idle slots to the cache a block at a time. Drop the iterator once anything else has run."""
        for slot in slots:
            yield from self._saving(slot)

    def _cells_of(self, slots: list[Slot]) -> int:
        """The cells that these slots hold together, with shared cells counted once."""
        cells = 0
        for index, slot in enumerate(slots):
            shared = max((self._shared[slot.id][earlier.id] for earlier in slots[:index]), default=0)
            cells += len(slot.tokens) - self.saved_by_sharing(shared)
        return cells

    def _slot_for(self, source: Slot | None, length: int) -> Slot:
        if source and not source.busy and length == len(source.tokens):
            return source
        idle = [slot for slot in self.slots if not slot.busy]
        return min(idle, key=lambda slot: (slot is source, bool(slot.tokens), slot.last_used))

    def _victims(self, cells: int, keep: Slot | None) -> list[Slot]:
        """The idle slots that must go for `cells` to be free, oldest first."""
        staying = [slot for slot in self.slots if slot.tokens]
        victims = []
        for slot in sorted(staying, key=lambda slot: slot.last_used):
            if self._backend.cells - self._cells_of(staying) >= cells:
                break
            if not slot.busy and slot is not keep:
                staying.remove(slot)
                victims.append(slot)
        return victims

    def _saving(self, slot: Slot) -> Iterator[None]:
        if not slot.saved and self._cache.enabled:
            if not self._near_a_large_checkpoint(slot):
                self.checkpoint(slot)
            yield from self._cache.add_spans(slot.scope, slot.tokens, partial(self._span, slot))
        slot.saved = True

    def _span(self, slot: Slot, start: int, end: int) -> bytearray:
        """An M-RoPE tile cannot be divided, so all of it goes with the block in which it ends."""
        return self._backend.save_span(slot.id, self.position(slot, start), self.position(slot, end))

    def _near_a_large_checkpoint(self, slot: Slot) -> bool:
        """Whether a large checkpoint is so near that recomputing from it costs less than keeping another."""
        if self.checkpoint_gap == CLOSEST_CHECKPOINTS:
            return False
        latest = self._cache.find_checkpoint(slot.scope, slot.tokens)
        if latest is None:
            return False
        _, position = latest
        return len(slot.tokens) - position < self.checkpoint_gap

    def _save(self, slot: Slot) -> None:
        for _ in self._saving(slot):
            pass

    def _evict(self, slot: Slot) -> None:
        self._save(slot)
        self.cut(slot, 0)

    def _copy(self, source: Slot, target: Slot, length: int) -> None:
        assert not target.busy
        self._backend.copy(source.id, target.id, self.position(source, length))
        target.tokens = source.tokens[:length]
        shared = [min(length, cells) for cells in self._shared[source.id]]
        shared[source.id] = length
        self._share(target, shared)

    def _share(self, slot: Slot, shared: list[int]) -> None:
        self._shared[slot.id] = shared
        for other, cells in enumerate(shared):
            self._shared[other][slot.id] = cells
