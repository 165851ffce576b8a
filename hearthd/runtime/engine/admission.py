"""Admits waiting jobs to the KV pool, and preempts running ones."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hearthd.protocol.scopes import readable_from
from hearthd.protocol.stats import Stats
from hearthd.protocol.updates import PrefillProgress, Queued
from hearthd.runtime.engine.backend import Backend
from hearthd.runtime.engine.cache.tiers import BLOCK
from hearthd.runtime.engine.fairness import FairShare
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.pool import Pool, Slot
from hearthd.runtime.engine.restorer import PrefixRestorer, RestorePlan
from hearthd.runtime.engine.tiles import Tile, before_tile
from hearthd.runtime.engine.tokens import common_prefix

_QUANTUM = 128  # A job may decode this many tokens before it can be preempted.
_WORTH_SHARING = 32  # Tokens. A job waits for another's prefill if that would save it this many.
_RESTORE_SECONDS = 0.05  # The most of each step that goes to loading cached KV.


@dataclass(eq=False)
class Sequence:
    """A job that is running, with its slot."""

    job: Job
    slot: Slot
    plan: RestorePlan
    checkpoints: set[int]  # Positions at which to end a slice and save a checkpoint.
    decoded_before: int  # The job's completion tokens when it was admitted.
    decoding: bool = False

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - len(self.slot.tokens)

    @property
    def tile(self) -> tuple[int, Tile] | None:
        """The tile that holds the sequence's next cell, if any, with the index at which the tile starts."""
        next_tile = self.job.tile_from(len(self.slot.tokens))
        return next_tile if next_tile and next_tile[0] <= len(self.slot.tokens) else None


class AdmissionQueue:
    def __init__(
        self, backend: Backend, pool: Pool, restorer: PrefixRestorer, fair_share: FairShare, stats: Stats
    ) -> None:
        self._backend = backend
        self._pool = pool
        self._restorer = restorer
        self._fair_share = fair_share
        self._stats = stats
        self.waiting: list[Job] = []
        self.running: dict[Job, Sequence] = {}
        # Each job's cached prefix length, so that the next turn of a long chat ranks as short work.
        self._known: dict[Job, int] = {}
        # Plans of jobs that did not fit. Planning takes milliseconds, so it is redone only on a change.
        self._last_plans: dict[Job, RestorePlan] = {}
        self.awaited_saves: list[Slot] = []  # Idle slots that must be saved before the next job can start.

    def add(self, job: Job) -> None:
        self._fair_share.join(job)
        self._known[job] = self._restorer.plan(job).length
        self.waiting.append(job)

    def is_cached(self, job: Job) -> bool:
        """Whether the whole prompt is cached, apart from the last token, which always runs again."""
        return self._restorer.plan(job).fork >= len(job.tokens) - 1

    def remove(self, job: Job) -> bool:
        if job not in self._known:
            return False
        if seq := self.running.pop(job, None):
            self._pool.release(seq.slot)
        else:
            self.waiting.remove(job)
        del self._known[job]
        self._last_plans.clear()
        self._fair_share.leave(job)
        return True

    def rank(self, job: Job) -> tuple[bool, int, int]:
        seq = self.running.get(job)
        in_pool = len(seq.slot.tokens) if seq else 0
        return self._fair_share.rank(job, max(self._known[job], in_pool))

    def in_order(self) -> list[Sequence]:
        return sorted(self.running.values(), key=lambda seq: self.rank(seq.job))

    def preempt(self, seq: Sequence) -> None:
        """Requeue a job. Its slot goes idle, and moves to the cache when its cells are needed."""
        del self.running[seq.job]
        self._known[seq.job] = len(seq.slot.tokens)
        self._pool.release(seq.slot)
        self.waiting.append(seq.job)
        self._last_plans.clear()
        self._stats.pauses += 1

    def admit(self) -> None:
        self.awaited_saves = []
        if not all(seq.decoding for seq in self.running.values()):
            self._last_plans.clear()  # A prefill adds to what others can reuse.
        self.waiting.sort(key=self.rank)
        for job in list(self.waiting):
            if job.after and not job.after.ended:
                continue
            if len(self.running) == self._backend.sequences and not self._preemptible_for(job):
                break
            last_plan = self._last_plans.get(job)
            if last_plan and not self._fits(job, last_plan) and not self._preemptible_for(job):
                break
            plan = self._restorer.plan(job)
            if self._awaits_shared_prefill(job, plan):
                continue
            while not self._fits(job, plan):
                victims = self._preemptible_for(job)
                if not victims:
                    break
                self.preempt(victims[-1])
                plan = self._restorer.plan(job)
            if not self._fits(job, plan):
                self._last_plans[job] = plan
                break  # Admitting smaller jobs ahead of this one could starve it.
            self.awaited_saves = self._stalling_evictions(job, plan)
            if self.awaited_saves:
                break
            self._start(job, plan)
        for position, job in enumerate(self.waiting, 1):
            if job.position != position:
                job.position = position
                job.emit(Queued(position))

    def restore(self) -> bool:
        """Load cached KV for admitted jobs, for a limited time. Returns whether anything happened."""
        deadline = time.monotonic() + _RESTORE_SECONDS
        moved = False
        for seq in [seq for seq in self.running.values() if not seq.slot.restored]:
            while not seq.slot.restored and not (moved and time.monotonic() > deadline):
                loaded = self._restorer.load(seq.plan, seq.slot)
                if loaded is None:
                    break
                moved = True
                if not loaded:
                    self._pool.cut(seq.slot, 0)
                    self.preempt(seq)  # A cache entry was unreadable, so the job is planned again.
                    break
                if seq.slot.restored:
                    self._report_start(seq)
        return moved

    def _awaits_shared_prefill(self, job: Job, plan: RestorePlan) -> bool:
        """Whether `job` should wait for a running job that is about to prefill a prefix of its prompt."""
        wanted = job.tokens[:-1]
        scopes = readable_from(job.scope)
        for seq in self.running.values():
            if seq.job.scope not in scopes or seq.decoding or seq.job.background > job.background:
                continue
            shared = before_tile(wanted, common_prefix(wanted, seq.job.tokens[:-1]))
            covers_the_rest = plan.length < shared == len(wanted)
            worthwhile = shared - plan.length >= _WORTH_SHARING or covers_the_rest
            computed = max(len(seq.slot.tokens), seq.plan.length)
            if worthwhile and computed < shared:
                if self._backend.needs_checkpoints:
                    seq.checkpoints.add(shared)
                return True
        return False

    def _fits(self, job: Job, plan: RestorePlan) -> bool:
        if not self.running:
            return True
        shared = min(plan.shared, self._pool.shared_with_busy(plan.source)) if plan.source else 0
        rank = self.rank(job)
        promised = sum(seq.pending for seq in self.running.values() if self.rank(seq.job) <= rank)
        # The spare block lets answers grow a while before anyone is preempted.
        needed = len(job.tokens) - self._pool.saved_by_sharing(shared) + BLOCK
        return len(self.running) < self._backend.sequences and needed <= self._pool.free_cells - promised

    def _stalling_evictions(self, job: Job, plan: RestorePlan) -> list[Slot]:
        """The slots that starting this job would evict, and whose saving would hold up running answers."""
        if not any(seq.decoding and seq.job.background <= job.background for seq in self.running.values()):
            return []
        promised = sum(seq.pending for seq in self.running.values())
        cells = len(job.tokens) - self._pool.saved_by_sharing(plan.shared) + promised
        return self._pool.slow_evictions(plan.source, plan.shared, cells)

    def _preemptible_for(self, job: Job) -> list[Sequence]:
        rank = self.rank(job)
        to_prefill = len(job.tokens) - self._known[job]

        def preemptible(seq: Sequence) -> bool:
            if seq.job.background > job.background:
                return True
            if seq.decoding:
                return seq.job.usage.completion_tokens - seq.decoded_before >= _QUANTUM
            # Without a prompt cache, a preempted prefill starts over and might never finish.
            return self._restorer.keeps_work and seq.slot.restored and seq.pending > 2 * to_prefill + _QUANTUM

        return [seq for seq in self.in_order() if rank < self.rank(seq.job) and preemptible(seq)]

    def _start(self, job: Job, plan: RestorePlan) -> None:
        slot = self._pool.acquire(job.scope, plan.source, plan.shared)
        slot.restored = not plan.entries
        positions = self._restorer.checkpoint_positions(job.tokens[: len(job.prompt)], plan)
        seq = Sequence(job, slot, plan, positions, job.usage.completion_tokens)
        self.waiting.remove(job)
        self.running[job] = seq
        self._known[job] = plan.length
        job.position = 0
        if slot.restored:
            self._report_start(seq)

    def _report_start(self, seq: Sequence) -> None:
        job = seq.job
        if job.started_at is None:
            job.started_at = time.monotonic()
            job.usage.cached_tokens = seq.plan.length
            for tier, tokens in seq.plan.tiers.items():
                self._stats.count_reused(tier, tokens)
            job.emit(PrefillProgress(seq.plan.length, len(job.prompt)))
