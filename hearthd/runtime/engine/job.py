"""One answer in the engine, and the events that it emits."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hearthd.errors import HearthError
from hearthd.protocol.requests import Sampling
from hearthd.protocol.updates import Finished, FinishReason, PrefillProgress, Queued, Usage
from hearthd.runtime.engine.guide import Guide
from hearthd.runtime.engine.tiles import Tile


@dataclass(frozen=True, slots=True)
class SampledToken:
    """Sent just after the job's guide has taken the token."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


Event = Queued | PrefillProgress | SampledToken | Finished


@dataclass(eq=False)
class Job:
    person_id: str  # People get equal shares.
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    guide: Guide
    emit: Callable[[Event], None]  # Called on the engine thread; must not block.
    logprobs: int | None = None
    background: bool = False
    tiles: dict[int, Tile] = field(default_factory=dict)  # Keyed by the index of their first cell, in order.
    scope: str = ""  # Jobs share cached work only within a scope. The default is the person's scope.
    after: Job | None = None  # A job that must end before this job starts.
    spare: bool = False  # See spare_work.py. A spare job's steps are short, and any newcomer interrupts them.

    # The rest belongs to the engine.
    tokens: array[int] = field(init=False)  # The prompt, then the answer so far.
    usage: Usage = field(init=False)
    submitted_at: float = field(init=False, default_factory=time.monotonic)
    started_at: float | None = field(init=False, default=None)
    first_token_at: float | None = field(init=False, default=None)
    ended: bool = field(init=False, default=False)
    position: int = field(init=False, default=0)  # The queue position last reported.

    def __post_init__(self) -> None:
        self.scope = self.scope or self.person_id
        self.tokens = array("i", self.prompt)
        self.usage = Usage(prompt_tokens=len(self.prompt))

    def tile_from(self, index: int) -> tuple[int, Tile] | None:
        """The first tile that has cells at or after `index`, and where it starts."""
        for start, tile in self.tiles.items():
            if start + len(tile.ids) > index:
                return start, tile
        return None

    def finish(self, reason: FinishReason, error: HearthError | None = None) -> None:
        now = time.monotonic()
        self.ended = True
        started = self.started_at or now
        answered = self.first_token_at or now
        self.usage.queue_seconds = started - self.submitted_at
        self.usage.prompt_seconds = answered - started
        self.usage.answer_seconds = now - answered
        self.emit(Finished(reason, self.usage, error))
