"""Finds the most that a job can reuse, from the pool, RAM or disk, and loads it."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from hearthd.protocol.scopes import readable_from
from hearthd.runtime.engine.backend import Backend
from hearthd.runtime.engine.cache.disk import Address
from hearthd.runtime.engine.cache.tiers import BLOCK, PromptCache
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.pool import CLOSEST_CHECKPOINTS, Pool, Slot
from hearthd.runtime.engine.tiles import before_tile
from hearthd.runtime.engine.tokens import common_prefix

_READ_AHEAD = 4
_LONGEST_GAP = 1024
_NEAR = 32  # A checkpoint splits a step in two, which costs about as much as reading this many tokens.
_GENERATION_PROMPT = 32
_REWRITTEN_END = 4  # After a tool's result, Gemma's template ends with tokens that the next prompt lacks.


@dataclass
class RestorePlan:
    """Take `shared` tokens from `source`, then load `entries` to reach `length`."""

    source: Slot | None = None
    shared: int = 0
    length: int = 0
    entries: deque[Address] = field(default_factory=deque)
    fork: int = 0  # Where the job diverges from cached tokens: past `length` if no checkpoint is there.
    reads: deque[tuple[str, Future[bytearray | None]]] = field(default_factory=deque)
    tiers: Counter[str] = field(default_factory=Counter)  # Tokens by where they came from.


class PrefixRestorer:
    def __init__(self, backend: Backend, pool: Pool, cache: PromptCache, wake: Callable[[], None]) -> None:
        self._backend = backend
        self._pool = pool
        self._cache = cache
        self._wake = wake
        self.keeps_work = cache.enabled

    def plan(self, job: Job) -> RestorePlan:
        plans = [self._plan(job, scope) for scope in readable_from(job.scope)]
        return max(plans, key=lambda plan: plan.length)

    def _plan(self, job: Job, scope: str) -> RestorePlan:
        wanted = job.tokens[:-1]  # The last token must run again to give logits.
        slots = [slot for slot in self._pool.slots if slot.scope == scope and slot.restored]
        matches = [(before_tile(wanted, common_prefix(slot.tokens, wanted)), slot) for slot in slots]
        in_pool, source = _longest(matches)
        spans, in_cache = self._cache.find_spans(scope, wanted)
        fork = max(in_pool, before_tile(wanted, in_cache))
        length = fork
        checkpoints = []
        if self._backend.needs_checkpoints:
            # Such a model resumes only at the end of a slot, or at a saved checkpoint.
            whole_matches = [(count, slot) for count, slot in matches if count == len(slot.tokens)]
            slot_end, whole_slot = _longest(whole_matches)
            address, position = self._cache.find_checkpoint(scope, wanted[:fork]) or (None, 0)
            if address and position > slot_end:
                checkpoints = [address]
                length = position
            else:
                source = whole_slot
                length = slot_end
        if length <= in_pool:
            shared = length
            spans = []
        else:
            shared = in_pool - in_pool % BLOCK
            while shared and wanted[shared - 1] < 0:  # A tile is shared whole or not at all.
                shared -= BLOCK
            block_count = (length + BLOCK - 1) // BLOCK
            spans = spans[shared // BLOCK : block_count]
        plan = RestorePlan(source if shared else None, shared, length, deque(spans + checkpoints), fork)
        plan.tiers["pool"] = shared
        return plan

    def load(self, plan: RestorePlan, slot: Slot) -> bool | None:
        """Load the plan's next entry. Returns None while the disk is reading it, or False on failure."""
        while len(plan.reads) < min(_READ_AHEAD, len(plan.entries)):
            address = plan.entries[len(plan.reads)]
            read = self._cache.read(address)
            plan.reads.append(("ram" if address in self._cache.ram.sizes else "disk", read))
            read.add_done_callback(lambda _: self._wake())
        tier, read = plan.reads[0]
        if not read.done():
            return None
        plan.reads.popleft()
        address = plan.entries.popleft()
        tokens = array("i", b"" if address.checkpoint else address.tokens)
        if not self._pool.evict_for(len(tokens)):
            return False
        load = self._backend.load_checkpoint if address.checkpoint else self._backend.load_span
        state = read.result()
        if state == bytearray():  # An I/O error. The file may be sound, so it is not deleted.
            self._cache.unlist_files([address])
            return False
        if state is None or not load(slot.id, state):
            self._cache.discard(address)
            # The later files are probably gone too. Unlisting them lets them be written again.
            self._cache.distrust_files(plan.entries)
            return False
        self._cache.promote(address, state)
        self._cache.touch([address])
        plan.tiers[tier] += min(len(tokens), plan.length - len(slot.tokens)) if tokens else 0
        slot.tokens.extend(tokens)
        if not plan.entries:
            self._pool.cut(slot, plan.length)
            slot.restored = True
        return True

    def checkpoint_positions(self, tokens: array[int], plan: RestorePlan) -> set[int]:
        """Where a later request is likely to diverge from these tokens.

        An edit or a regeneration begins after a turn's end, and so does the next turn when the template
        rewrites the last answer. Where this prompt diverged from a cached one, others may too.
        Large checkpoints are kept further apart, so that most turns write only one.
        """
        if not (self._backend.needs_checkpoints and self._cache.enabled):
            return set()
        is_end = np.isin(np.frombuffer(tokens, np.int32), list(self._backend.end_tokens))
        turn_ends = [int(index) + 1 for index in np.flatnonzero(is_end)]
        gap = self._pool.checkpoint_gap
        positions = turn_ends[-1:] or [len(tokens) - 1]
        if len(tokens) - positions[0] > _GENERATION_PROMPT:
            positions = [len(tokens) - _REWRITTEN_END]
        if gap == CLOSEST_CHECKPOINTS:
            positions += reversed(turn_ends[-2:])
        for position in reversed(turn_ends):
            if positions[-1] - position >= gap:
                positions.append(position)
        # The first turn's end and the fork are probably the end of a system prompt, which many chats share.
        if turn_ends and turn_ends[0] >= CLOSEST_CHECKPOINTS:
            positions.append(turn_ends[0])
        if plan.fork - plan.length >= CLOSEST_CHECKPOINTS:
            positions.append(plan.fork)
        interval = max(gap, _LONGEST_GAP)
        positions += range(interval, len(tokens), interval)
        picture_cells = np.flatnonzero(np.frombuffer(tokens, np.int32) < 0)
        if len(picture_cells):
            positions.append(int(picture_cells[-1]) + 2)  # For another question about the same pictures.
        positions = [before_tile(tokens, min(position, len(tokens))) for position in positions]
        return {position for position in positions if plan.length + _NEAR <= position < len(tokens)}


def _longest(matches: Sequence[tuple[int, Slot]]) -> tuple[int, Slot | None]:
    """The longest match. A tie goes to an idle slot with the least beyond the match, to take it over."""
    if not matches:
        return 0, None
    return max(matches, key=lambda match: (match[0], not match[1].busy, -len(match[1].tokens)))
