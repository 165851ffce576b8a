"""Which jobs hold a place in the pool, and which wait for one."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hearthd.runtime.engine.backend import Backend
from hearthd.runtime.engine.cache.tiers import BLOCK
from hearthd.runtime.engine.fairness import Turns
from hearthd.runtime.engine.job import Job, Progress, Queued
from hearthd.runtime.engine.pool import Pool, Slot
from hearthd.runtime.engine.restorer import Plan, Reuse
from hearthd.runtime.engine.tokens import common_prefix
from hearthd.stats import Stats

_TURN_TOKENS = 128  # A job may write this much before it has to give way.
_WORTH_SHARING = 32
_RESTORE_SECONDS = 0.05  # Of each step.


@dataclass(eq=False)
class Run:
    """A job's stay in a slot."""

    job: Job
    slot: Slot
    plan: Plan
    checkpoints: set[int]  # Positions at which to end a slice and save one.
    written_before: int
    answering: bool = False

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - len(self.slot.tokens)


class Roster:
    def __init__(self, backend: Backend, pool: Pool, reuse: Reuse, turns: Turns, stats: Stats) -> None:
        self._backend = backend
        self._pool = pool
        self._reuse = reuse
        self._turns = turns
        self._stats = stats
        self.waiting: list[Job] = []
        self.running: dict[Job, Run] = {}
        # What a job could reuse when last planned, so that the next turn of a long chat counts as short.
        self._known: dict[Job, int] = {}

    def add(self, job: Job) -> None:
        self._turns.join(job)
        self._known[job] = self._reuse.plan(job).length
        self.waiting.append(job)

    def remove(self, job: Job) -> bool:
        if job not in self._known:
            return False
        if run := self.running.pop(job, None):
            self._pool.release(run.slot)
        else:
            self.waiting.remove(job)
        del self._known[job]
        self._turns.leave(job)
        return True

    def rank(self, job: Job) -> tuple[bool, int, int]:
        run = self.running.get(job)
        return self._turns.rank(job, max(self._known[job], len(run.slot.tokens) if run else 0))

    def in_order(self) -> list[Run]:
        return sorted(self.running.values(), key=lambda run: self.rank(run.job))

    def pause(self, run: Run) -> None:
        """The slot goes idle. When its cells are needed it moves to the cache, like any other."""
        del self.running[run.job]
        self._known[run.job] = len(run.slot.tokens)
        self._pool.release(run.slot)
        self.waiting.append(run.job)
        self._stats.pauses += 1

    def admit(self) -> None:
        self.waiting.sort(key=self.rank)
        for job in list(self.waiting):
            if len(self.running) == self._backend.sequences and not self._must_give_way(job):
                break
            plan = self._reuse.plan(job)
            if self._follows(job, plan):
                continue
            while not self._fits(job, plan) and (runs := self._must_give_way(job)):
                self.pause(runs[-1])
                plan = self._reuse.plan(job)
            if not self._fits(job, plan):
                break  # Letting others pass could starve it.
            self._start(job, plan)
        for position, job in enumerate(self.waiting, 1):
            if job.position != position:
                job.position = position
                job.emit(Queued(position))

    def restore(self) -> bool:
        """Load cached state for a moment. Returns whether anything happened."""
        deadline = time.monotonic() + _RESTORE_SECONDS
        moved = False
        for run in [run for run in self.running.values() if not run.slot.whole]:
            while not run.slot.whole and not (moved and time.monotonic() > deadline):
                loaded = self._reuse.load(run.plan, run.slot)
                if loaded is None:
                    break
                moved = True
                if not loaded:
                    self._pool.cut(run.slot, 0)
                    self.pause(run)  # It is planned again, without what was lost.
                    break
                if run.slot.whole:
                    self._restored(run)
        return moved

    def _follows(self, job: Job, plan: Plan) -> bool:
        """Whether to wait for a running job that is about to compute this one's beginning."""
        wanted = job.tokens[:-1]
        for run in self.running.values():
            if run.job.owner == job.owner and not run.answering:
                shared = common_prefix(wanted, run.job.tokens[:-1])
                worthwhile = shared - plan.length >= _WORTH_SHARING or plan.length < shared == len(wanted)
                if worthwhile and max(len(run.slot.tokens), run.plan.length) < shared:
                    if self._backend.needs_checkpoints:
                        run.checkpoints.add(shared)
                    return True
        return False

    def _fits(self, job: Job, plan: Plan) -> bool:
        if not self.running:
            return True
        shared = min(plan.shared, self._pool.shared_with_busy(plan.source)) if plan.source else 0
        rank = self.rank(job)
        promised = sum(run.pending for run in self.running.values() if self.rank(run.job) <= rank)
        # The spare block lets answers grow a while before anyone has to pause.
        needed = len(job.tokens) - self._pool.saved_by_sharing(shared) + BLOCK
        return len(self.running) < self._backend.sequences and needed <= self._pool.room - promised

    def _must_give_way(self, job: Job) -> list[Run]:
        rank, unread = self.rank(job), len(job.tokens) - self._known[job]

        def must(run: Run) -> bool:
            if run.job.background > job.background:
                return True
            if run.answering:
                return run.job.usage.completion_tokens - run.written_before >= _TURN_TOKENS
            # With nowhere to keep what it has read, a long prompt could be set back for ever.
            return self._reuse.keeps_work and run.slot.whole and run.pending > 2 * unread + _TURN_TOKENS

        return [run for run in self.in_order() if rank < self.rank(run.job) and must(run)]

    def _start(self, job: Job, plan: Plan) -> None:
        slot = self._pool.acquire(job.owner, plan.source, plan.shared)
        slot.whole = not plan.entries
        places = self._reuse.checkpoint_places(job.tokens[: len(job.prompt)], plan)
        run = Run(job, slot, plan, places, job.usage.completion_tokens)
        self.waiting.remove(job)
        self.running[job] = run
        self._known[job] = plan.length
        job.position = 0
        if slot.whole:
            self._restored(run)

    def _restored(self, run: Run) -> None:
        job = run.job
        if job.started_at is None:
            job.started_at = time.monotonic()
            job.usage.cached_tokens = run.plan.length
            for tier, tokens in run.plan.tiers.items():
                self._stats.reused_tokens[tier] += tokens
            job.emit(Progress(run.plan.length, len(job.prompt)))
