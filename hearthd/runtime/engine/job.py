"""One answer in the engine, and the events that it emits."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.protocol.requests import Sampling
from hearthd.protocol.updates import Finished, FinishReason, PrefillProgress, Queued, Usage
from hearthd.runtime.engine.tiles import Tile


class Guide(Protocol):
    """Called on the engine thread, so each call must be quick. An exception fails this answer alone."""

    def is_free(self) -> bool:
        """Whether the next token is sure to have no mask."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """One flag per token of the vocabulary: may it come next? None allows all."""

    def invited(self) -> NDArray[np.bool_] | None:
        """Further tokens that may come next, but only if the model picks one with no mask at all."""

    def forced(self) -> Sequence[int]:
        """Tokens that must come next. The engine may feed them through `take` without sampling."""

    def likely(self) -> Sequence[int] | None:
        """Tokens that will probably come next, to be checked like any draft. None while unconstrained."""

    def take(self, token: int) -> bool:
        """Record the next token of the answer, end tokens included. True ends the answer."""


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
