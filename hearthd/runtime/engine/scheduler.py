"""One step of the engine: schedule, run, deliver."""

from __future__ import annotations

import logging
import math
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hearthd.errors import HearthError, internal_error
from hearthd.runtime.engine.admission import Roster, Run
from hearthd.runtime.engine.backend import Backend, Feed, Logits
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.coalescer import Outbox
from hearthd.runtime.engine.decoder import Answer
from hearthd.runtime.engine.drafts import WIDEST
from hearthd.runtime.engine.fairness import Turns
from hearthd.runtime.engine.job import Job, Progress, Reason
from hearthd.runtime.engine.pool import Pool
from hearthd.runtime.engine.prefill import Pace
from hearthd.runtime.engine.restorer import Reuse
from hearthd.stats import Stats

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Share:
    """A job's part of one batch."""

    run: Run
    count: int
    draft: array[int] = field(default_factory=lambda: array("i"))

    @property
    def complete(self) -> bool:
        return self.count == self.run.pending

    def feed(self) -> Feed:
        start = len(self.run.slot.tokens)
        tokens = self.run.job.tokens[start : start + self.count] + self.draft
        return Feed(self.run.slot.id, start, tokens, 1 + len(self.draft) if self.complete else 0)


class Scheduler:
    """For the engine thread only. `wake` is called from others when the disk has done something."""

    def __init__(
        self, backend: Backend, cache: PromptCache, stats: Stats, wake: Callable[[], None], *, drafts: bool
    ) -> None:
        self.backend = backend
        self._cache = cache
        self._stats = stats
        self._wake = wake
        self._drafts = drafts and backend.can_rewind
        self._turns = Turns()
        self._outbox = Outbox()
        self._pace = Pace(backend)
        self.pool = Pool(backend, cache)
        self.roster = Roster(backend, self.pool, Reuse(backend, self.pool, cache, wake), self._turns, stats)
        self._answers: dict[Job, Answer] = {}
        self._saving: Iterator[None] | None = None

    @property
    def idle(self) -> bool:
        return not self.roster.running and not self.roster.waiting

    def submit(self, job: Job) -> None:
        self.roster.add(job)

    def finish(self, job: Job, reason: Reason, error: HearthError | None = None) -> None:
        """Does nothing if the job has already ended."""
        if self.roster.remove(job):
            if answer := self._answers.pop(job, None):
                answer.sampler.close()
            job.finish(reason, error)

    def step(self) -> bool:
        """Returns False when there is nothing to do until a message arrives."""
        if self.idle:
            self._outbox.send()
            moved = self._save_a_block()
        else:
            started = time.perf_counter()
            self._saving = None
            if self.roster.waiting:
                self.roster.admit()
            moved = self.roster.restore()
            present = len(self.roster.running)
            shares = self._schedule()
            if shares:
                self._run(shares)
            else:
                self._outbox.send()
            moved = moved or bool(shares) or len(self.roster.running) != present
            self._stats.step_seconds += time.perf_counter() - started
        self._publish()
        return moved

    def close(self, error: HearthError) -> None:
        """End every job, then save the pool and free the model."""
        self.fail_all(error)
        for _ in self.pool.save_idle():
            self._cache.wait_for_disk()
        self._cache.close()
        self.backend.close()

    def fail_all(self, error: HearthError) -> None:
        for job in [*self.roster.running, *self.roster.waiting]:
            self.finish(job, "error", error.copy())

    def _schedule(self) -> list[Share]:
        while True:
            runs = self.roster.in_order()
            ready = [run for run in runs if run.slot.whole]
            room = self.pool.room
            answers = self._answer_shares([run for run in ready if run.answering])
            room -= sum(share.count for share in answers)
            prompts = self._prompt_shares([run for run in ready if not run.answering], answers, room)
            if not ready or room > 0 or (room == 0 and answers):
                break
            self.roster.pause(runs[-1])
        shares = answers + prompts
        if self._drafts and (not prompts or len(shares) == 1):
            self._add_drafts(shares, room - sum(share.count for share in prompts))
        self.pool.make_room(sum(share.count + len(share.draft) for share in shares))
        return shares

    def _answer_shares(self, runs: Sequence[Run]) -> list[Share]:
        # More than one token is pending when a grammar has forced some.
        most = self.backend.batch // self.backend.sequences
        return [Share(run, min(run.pending, most)) for run in runs]

    def _prompt_shares(self, runs: Sequence[Run], answers: Sequence[Share], room: int) -> list[Share]:
        if not runs:
            return []
        if not all(job.background for job in self.roster.running):
            runs = [run for run in runs if not run.job.background]
        taken = sum(share.count for share in answers)
        small = self._pace.slice(shared=True)
        shared = bool(answers) or len({run.job.owner for run in runs}) > 1
        # Answers' rows count towards the slice, but cannot squeeze it out.
        budget = max(self._pace.slice(shared=shared) - taken, small // 2)
        budget = min(budget, room, self.backend.batch - taken)
        shares: list[Share] = []
        for run in runs:
            done = len(run.slot.tokens)
            long = run.pending > budget
            count = min([budget, run.pending, *(place - done for place in run.checkpoints)])
            # A first token that is about to come is not held up by a slice of something long.
            if count < 1 or (long and (shares or (answers and self._pace.answers_turn))):
                break
            shares.append(Share(run, count))
            budget = min(budget - count, max(small, 2 * count))
        return shares

    def _add_drafts(self, shares: list[Share], room: int) -> None:
        rows = sum(share.count for share in shares)
        spare = min(room, WIDEST + 1 - len(shares), self.backend.batch - rows)

        def slowdown(more: int) -> float:
            return self.backend.costs.seconds(rows + more) / self.backend.costs.seconds(rows)

        for share in [share for share in shares if share.complete]:
            try:
                share.draft = self._answer(share.run.job).draft(spare, slowdown, len(shares))
                rows += len(share.draft)
                spare -= len(share.draft)
            except Exception as error:
                shares.remove(share)
                self._fail(share.run, error)

    def _answer(self, job: Job) -> Answer:
        if job not in self._answers:
            self._answers[job] = Answer(job, self.backend.sampler(job.sampling, job.prompt))
        return self._answers[job]

    def _run(self, shares: Sequence[Share]) -> None:
        feeds = [share.feed() for share in shares]
        rows = sum(len(feed.tokens) for feed in feeds)
        answers = any(share.run.answering for share in shares)
        prompts = [share for share in shares if not share.run.answering]
        if prompts:
            self._outbox.send()  # The run may be long.
        started = time.perf_counter()
        try:
            results = self.backend.run(feeds, 0.0 if answers else self._pace.interruptible_for(rows))
        except HearthError as error:
            log.error("A step failed: %s", error)
            for share in shares:
                self._fail(share.run, error.copy())
            return
        seconds = time.perf_counter() - started
        self._stats.model_seconds += seconds
        if results is None:
            self._pace.interrupted(seconds)
            return
        held_up = answers and any(not share.complete for share in prompts)
        self._pace.ran(rows, seconds, prompts=bool(prompts), held_up_answers=held_up)
        self._turns.charge([(share.run.job, share.count) for share in shares])
        for share, feed, logits in zip(shares, feeds, results, strict=True):
            share.run.slot.tokens.extend(feed.tokens)
            try:
                self._deliver(share, feed, logits)
            except Exception as error:
                self._fail(share.run, error)
        # A first token is never held.
        self._outbox.add((share.run.job for share in shares), math.inf if prompts else seconds)

    def _deliver(self, share: Share, feed: Feed, logits: Sequence[Logits]) -> None:
        run, job, usage = share.run, share.run.job, share.run.job.usage
        done = feed.position + share.count
        if feed.position < len(job.prompt):
            read = min(done, len(job.prompt))
            self._stats.prompt_tokens += read - feed.position
            usage.read_tokens = max(usage.read_tokens, read - usage.cached_tokens)
            job.emit(Progress(read, len(job.prompt)))
        if done in run.checkpoints:
            run.checkpoints.remove(done)
            self.pool.checkpoint(run.slot)
        if not logits:
            return
        run.answering = True
        answer = self._answer(job)
        before = usage.completion_tokens
        accepted = answer.advance(logits, share.draft)
        self._stats.completion_tokens += usage.completion_tokens - before
        if share.draft:
            self.pool.cut(run.slot, done + accepted)
            self._stats.drafted_tokens += len(share.draft)
            self._stats.accepted_draft_tokens += accepted
        if answer.ended:
            self.finish(job, answer.ended)

    def _fail(self, run: Run, error: Exception) -> None:
        if not isinstance(error, HearthError):
            log.error("An answer failed", exc_info=error)
            error = internal_error()
        self.pool.cut(run.slot, 0)  # Its state cannot be trusted.
        self.finish(run.job, "error", error)

    def _save_a_block(self) -> bool:
        """Saving waits for a quiet moment, or for an eviction, so that it delays nobody."""
        if backlog := self._cache.backlog():
            backlog.add_done_callback(lambda _: self._wake())
            return False
        self._saving = self._saving or self.pool.save_idle()
        for _ in self._saving:
            return True
        self._saving = None
        return False

    def _publish(self) -> None:
        stats = self._stats
        stats.waiting, stats.running = len(self.roster.waiting), len(self.roster.running)
        stats.pool_tokens = self.pool.used(busy_only=True)
        stats.ram_cache_bytes, stats.disk_cache_bytes = self._cache.ram.used, self._cache.files.used
