"""One step of the engine: admit, schedule a batch, run it, and deliver its tokens."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from hearthd.errors import HearthError, internal_error
from hearthd.protocol.messages import CacheBudget
from hearthd.protocol.scopes import tag_of
from hearthd.protocol.stats import Stats
from hearthd.protocol.updates import FinishReason, PrefillProgress
from hearthd.runtime.engine.admission import AdmissionQueue, Sequence
from hearthd.runtime.engine.backend import Backend, BatchInput, Logits, PictureRows
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.coalescer import TokenCoalescer
from hearthd.runtime.engine.costs import DepthCosts
from hearthd.runtime.engine.decoder import Decoder
from hearthd.runtime.engine.drafters import WIDEST, Chat
from hearthd.runtime.engine.drafts import Step
from hearthd.runtime.engine.encoder import TileEncoder
from hearthd.runtime.engine.fairness import FairShare
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.pool import Pool
from hearthd.runtime.engine.predictions import PredictionTables
from hearthd.runtime.engine.prefill import PrefillSizer
from hearthd.runtime.engine.restorer import PrefixRestorer
from hearthd.runtime.engine.saver import IdleSaver
from hearthd.runtime.engine.tiles import Tile

log = logging.getLogger(__name__)


@dataclass(slots=True)
class BatchEntry:
    """A job's part of one batch."""

    seq: Sequence
    count: int
    draft: array[int] = field(default_factory=lambda: array("i"))
    exact: int = 1  # As for BatchInput. A job that only reads its prompt has no use for any logit.

    @property
    def complete(self) -> bool:
        return self.count == self.seq.pending

    def batch_input(self, pool: Pool) -> BatchInput:
        slot = self.seq.slot
        start = len(slot.tokens)
        tokens = self.seq.job.tokens[start : start + self.count] + self.draft
        picture = None
        if current_tile := self.seq.tile:
            first, tile = current_tile
            assert tile.embeddings is not None
            rows = slice(start - first, start - first + self.count)
            positions = tile.positions(pool.position(slot, first))
            picture = PictureRows(tile.embeddings[rows], positions[rows], causal=not tile.whole)
        outputs = 1 + len(self.draft) if self.complete else 0
        position = pool.position(slot, start)
        return BatchInput(slot.id, position, tokens, outputs, picture, len(self.draft), self.exact)


def _awaits_encoding(seq: Sequence) -> bool:
    """Whether the sequence has reached a tile that has no embeddings yet."""
    if not seq.tile:
        return False
    _, tile = seq.tile
    return tile.embeddings is None


def _about_to_sample(entries: list[BatchEntry]) -> list[BatchEntry]:
    return [entry for entry in entries if entry.complete and entry.seq.job.max_tokens]


class Scheduler:
    """For the engine thread only.

    `wake` is called from other threads when the disk has done something. `flush` delivers the jobs' events.
    """

    def __init__(
        self,
        backend: Backend,
        cache: PromptCache,
        stats: Stats,
        wake: Callable[[], None],
        flush: Callable[[], None],
        *,
        drafts: bool,
    ) -> None:
        self.backend = backend
        self._cache = cache
        self._stats = stats
        self._drafts = drafts and backend.can_draft
        self._costs = DepthCosts(backend.costs)
        self._fair_share = FairShare()
        self._coalescer = TokenCoalescer(flush)
        self._sizer = PrefillSizer(backend)
        self.pool = Pool(backend, cache)
        self.admission = AdmissionQueue(
            backend, self.pool, PrefixRestorer(backend, self.pool, cache, wake), self._fair_share, stats
        )
        self._decoders: dict[Job, Decoder] = {}
        self._predictions = PredictionTables()
        self.encoder = TileEncoder(cache, stats)
        self._saver = IdleSaver(self.pool, cache, wake)

    @property
    def idle(self) -> bool:
        return not self.admission.running and not self.admission.waiting

    def submit(self, job: Job) -> None:
        self.admission.add(job)

    def finish(self, job: Job, reason: FinishReason, error: HearthError | None = None) -> None:
        """Does nothing if the job has already ended."""
        if self.admission.remove(job):
            if decoder := self._decoders.pop(job, None):
                decoder.sampler.close()
            job.finish(reason, error)

    def forget(self, prefix: bytes) -> Future[None]:
        """End the jobs of the scopes whose tag starts with `prefix`, and drop all that is cached for them."""
        for job in [*self.admission.running, *self.admission.waiting]:
            if tag_of(job.scope).startswith(prefix):
                self.finish(job, "cancelled")
        self._saver.start_afresh()
        self._predictions.forget(prefix)
        self.pool.forget(prefix)
        return self._cache.forget(prefix)

    def resize_cache(self, budget: CacheBudget) -> None:
        self._cache.resize(budget.ram, budget.disk)

    def prefilling(self) -> list[Sequence]:
        """The sequences that may prefill in this step, in order of rank."""
        seqs = [seq for seq in self.admission.in_order() if seq.slot.restored and not seq.decoding]
        in_foreground = not all(job.background for job in self.admission.running)
        return [seq for seq in seqs if not (in_foreground and seq.job.background)]

    def step(self) -> bool:
        """Returns False when there is nothing to do until a message arrives."""
        if self.idle:
            moved = self._saver.save_a_block()
            may_hold = False
        else:
            started = time.perf_counter()
            saved = self._saver.save_between_steps(self.admission.awaited_saves)
            self.admission.admit()
            moved = self.admission.restore()
            if self.backend.idle_cells_cost and not self.admission.waiting:
                self.pool.evict_saved()
            running_before = len(self.admission.running)
            entries = self._schedule()
            self._ask_for_logits(entries)
            # Only tokens in the middle of an answer may be held back for coalescing.
            may_hold = bool(entries) and all(entry.seq.decoding for entry in entries)
            if entries:
                self._run(entries)
            running_changed = len(self.admission.running) != running_before
            may_hold = may_hold and not running_changed
            moved = moved or saved or bool(entries) or running_changed
            seconds = time.perf_counter() - started
            self._stats.step_seconds += seconds
        self._publish()
        self._coalescer.send_if_due(seconds if may_hold else math.inf)
        return moved

    def encode(self, meanwhile: Callable[[], bool]) -> bool:
        """Encode a tile that a prefill has reached, if there is one.

        `meanwhile` may take steps, and says whether it did anything.
        """
        seq = next(filter(_awaits_encoding, self.prefilling()), None)
        if not seq or not seq.tile:
            return False
        job = seq.job
        _, tile = seq.tile
        running = self.admission.running
        self._coalescer.send()

        def outranked() -> bool:
            return job.background and any(
                not other.job.background and not other.tile for other in running.values()
            )

        try:
            self.encoder.encode(job, tile, meanwhile, outranked)
        except HearthError as error:
            self.finish(job, "error", error)
        return True

    def close(self, error: HearthError) -> None:
        """End every job, then save the pool and free the model."""
        for job in [*self.admission.running, *self.admission.waiting]:
            self.finish(job, "error", error.copy())
        self._coalescer.send()
        for _ in self.pool.save(self.pool.unsaved()):
            self._cache.wait_for_disk()
            self._stats.record_progress()
        self._cache.close(self._stats.record_progress)
        self.backend.close()

    def _schedule(self) -> list[BatchEntry]:
        """Build the next batch, preempting the lowest-ranked sequence until the batch fits in the pool."""
        while True:
            seqs = self.admission.in_order()
            ready = [seq for seq in seqs if seq.slot.restored]
            free_cells = self.pool.free_cells
            decodes = self._decode_entries([seq for seq in ready if seq.decoding])
            free_cells -= sum(entry.count for entry in decodes)
            reading = [seq for seq in self.prefilling() if not _awaits_encoding(seq)]
            # A tile's rows need a batch to themselves, so they take turns with the decoding steps.
            if reading and reading[0].tile and not (decodes and self._sizer.decodes_due):
                entry = self._tile_entry(reading[0], *reading[0].tile)
                if self.pool.evict_for(entry.count):
                    return [entry]
            else:
                reading_text = [seq for seq in reading if not seq.tile]
                prefills = self._prefill_entries(reading_text, decodes, free_cells)
                if not ready or free_cells > 0 or (free_cells == 0 and decodes):
                    break
            self.admission.preempt(seqs[-1])
        entries = decodes + prefills
        if self._drafts and (not prefills or len(entries) == 1):
            self._add_drafts(entries, free_cells - sum(entry.count for entry in prefills))
        self.pool.evict_for(sum(entry.count + len(entry.draft) for entry in entries))
        return entries

    def _tile_entry(self, seq: Sequence, first: int, tile: Tile) -> BatchEntry:
        left = first + len(tile.ids) - len(seq.slot.tokens)
        shared = len(self.admission.running) > 1 or bool(self._stats.cpu_share)
        return BatchEntry(seq, left if tile.whole else min(left, self._sizer.slice(shared=shared)))

    def _decode_entries(self, seqs: list[Sequence]) -> list[BatchEntry]:
        # More than one token is pending when a grammar has forced some.
        most = self.backend.batch // self.backend.sequences
        return [BatchEntry(seq, min(seq.pending, most)) for seq in seqs]

    def _prefill_entries(
        self, seqs: list[Sequence], decodes: list[BatchEntry], free_cells: int
    ) -> list[BatchEntry]:
        if not seqs:
            return []
        decode_rows = sum(entry.count for entry in decodes)
        shared_slice = self._sizer.slice(shared=True)
        people = {seq.job.person_id for seq in self.prefilling()}  # Includes people who are at a picture.
        shared = bool(decodes or self._stats.cpu_share) or len(people) > 1 or seqs[0].job.spare
        # Decode rows count towards the slice, but cannot squeeze it out.
        budget = max(self._sizer.slice(shared=shared) - decode_rows, shared_slice // 2)
        budget = min(budget, free_cells, self.backend.batch - decode_rows)
        entries: list[BatchEntry] = []
        for seq in seqs:
            done = len(seq.slot.tokens)
            is_long = seq.pending > budget
            later_tiles = [start for start in seq.job.tiles if start > done]
            stops = [*seq.checkpoints, *later_tiles]
            count = min([budget, seq.pending, *(position - done for position in stops)])
            # A long prefill never joins a batch with a short one, whose first token it would delay.
            must_wait = bool(entries) or (bool(decodes) and self._sizer.decodes_due)
            if count < 1 or (is_long and must_wait):
                break
            entries.append(BatchEntry(seq, count))
            budget = min(budget - count, max(shared_slice, 2 * count))
        return entries

    def _add_drafts(self, entries: list[BatchEntry], free_cells: int) -> None:
        backend = self.backend
        alone = len(entries) == 1
        if not (backend.can_rewind or (alone and entries[0].seq.decoding)):
            return
        rows = sum(entry.count for entry in entries)
        spare_rows = min(free_cells, WIDEST + 1 - len(entries), backend.batch - rows)
        seconds = self._costs.at(sum(len(entry.seq.slot.tokens) for entry in entries))
        replay = 0.0 if backend.can_rewind else backend.costs.per_row
        for entry in _about_to_sample(entries):
            job = entry.seq.job
            slot = entry.seq.slot
            with self._failing_alone(entry, entries):
                position = self.pool.position(slot, len(slot.tokens)) + entry.count - 1
                step = Step(spare_rows, len(entries), rows, seconds, replay)
                drafter = backend.drafter if alone and entry.seq.decoding else None
                entry.draft = self._decoder(job).draft(Chat(slot.id, job.tokens, position), step, drafter)
                rows += len(entry.draft)
                spare_rows -= len(entry.draft)

    def _ask_for_logits(self, entries: list[BatchEntry]) -> None:
        for entry in _about_to_sample(entries):
            with self._failing_alone(entry, entries):
                entry.exact = self._decoder(entry.seq.job).exact_logits()

    @contextlib.contextmanager
    def _failing_alone(self, entry: BatchEntry, entries: list[BatchEntry]) -> Iterator[None]:
        """An error ends this entry's job and takes it out of the batch. The other jobs go on."""
        try:
            yield
        except Exception as error:
            entries.remove(entry)
            self._fail(entry.seq, error)

    def _decoder(self, job: Job) -> Decoder:
        if job not in self._decoders:
            text = [token for token in job.prompt if token >= 0] if job.tiles else job.prompt
            predictions = self._predictions.of(job.scope) if self._drafts else None
            self._decoders[job] = Decoder(job, self.backend.sampler(job.sampling, text), predictions)
        return self._decoders[job]

    def _run(self, entries: list[BatchEntry]) -> None:
        inputs = [entry.batch_input(self.pool) for entry in entries]
        rows = sum(len(batch_input.tokens) for batch_input in inputs)
        decodes = any(entry.seq.decoding for entry in entries)
        prefills = [entry for entry in entries if not entry.seq.decoding]
        if prefills:
            self._coalescer.send()  # A prefill step may take seconds.
        spare = entries[0].seq.job.spare
        if decodes or inputs[0].picture:
            interruptible_for = 0.0  # Undoing a step would also take out the earlier cells of an M-RoPE tile.
        elif spare and self.backend.can_interrupt:
            interruptible_for = math.inf
        else:
            interruptible_for = self._sizer.interruptible_for(rows)
        started = time.perf_counter()
        try:
            results = self.backend.run(inputs, interruptible_for)
        except HearthError as error:
            log.error("A step failed: %s", error)
            for entry in entries:
                self._fail(entry.seq, error.copy())
            return
        seconds = time.perf_counter() - started
        self._stats.model_seconds += seconds
        if results is None:
            if not spare:
                self._sizer.interrupted(seconds)
            return
        if not prefills:
            depth = sum(batch_input.position for batch_input in inputs)
            self._costs.ran(depth, rows, seconds)
        held_up = decodes and any(not entry.complete for entry in prefills)
        if inputs[0].picture:
            held_up = any(seq.decoding for seq in self.admission.running.values())
        self._sizer.ran(rows, seconds, prefills=bool(prefills), delayed_decodes=held_up)
        self._fair_share.charge([(entry.seq.job, entry.count) for entry in entries])
        for entry, batch_input, logits in zip(entries, inputs, results, strict=True):
            start = len(entry.seq.slot.tokens)
            entry.seq.slot.tokens.extend(batch_input.tokens)
            try:
                self._deliver(entry, start, logits)
            except Exception as error:
                self._fail(entry.seq, error)

    def _deliver(self, entry: BatchEntry, start: int, logits: list[Logits]) -> None:
        seq = entry.seq
        job = seq.job
        usage = job.usage
        done = start + entry.count
        if start < len(job.prompt):
            read = min(done, len(job.prompt))
            self._stats.prompt_tokens += read - start
            usage.prefill_tokens = max(usage.prefill_tokens, read - usage.cached_tokens)
            job.emit(PrefillProgress(read, len(job.prompt)))
        if done in seq.checkpoints:
            seq.checkpoints.remove(done)
            self.pool.checkpoint(seq.slot)
        if not logits:
            return
        if not job.max_tokens:
            self.finish(job, "length")
            return
        seq.decoding = True
        decoder = self._decoder(job)
        before = usage.completion_tokens
        accepted = decoder.advance(logits, entry.draft)
        self._stats.completion_tokens += usage.completion_tokens - before
        if entry.draft:
            # A recurrent state goes back to before the step, and the next step refeeds the accepted tokens.
            keeps_step = self.backend.can_rewind or accepted == len(entry.draft)
            self.pool.cut(seq.slot, done + accepted if keeps_step else start)
            self._stats.drafted_tokens += len(entry.draft)
            self._stats.accepted_draft_tokens += accepted
        if decoder.ended:
            self.finish(job, decoder.ended)

    def _fail(self, seq: Sequence, error: Exception) -> None:
        if not isinstance(error, HearthError):
            log.error("An answer failed", exc_info=error)
            error = internal_error()
        self.pool.cut(seq.slot, 0)  # Its state cannot be trusted.
        self.finish(seq.job, "error", error)

    def _publish(self) -> None:
        stats = self._stats
        stats.record_progress()
        stats.waiting = len(self.admission.waiting)
        stats.running = len(self.admission.running)
        stats.pool_tokens = self.pool.used(busy_only=True)
        stats.ram_cache_bytes = self._cache.ram.used
        stats.disk_cache_bytes = self._cache.files.used
