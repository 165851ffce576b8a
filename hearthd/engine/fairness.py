"""Whose work goes first, and how much of a prompt fits in one step."""

import time
from collections.abc import Iterable

from hearthd.engine.job import Job

# A job is overtaken by later ones until the engine has done this many times its size in other work.
_PATIENCE = 4
_MOST_CREDIT = 128  # Tokens

_TILE = 64  # The CPU's fast attention kernel starts at this many rows.
_SMALLEST_SLICE = 8
_SHARED_SECONDS = 0.2  # A step's length while someone else waits for it.
_ALONE_SECONDS = 0.5
_INTERRUPTIBLE_SECONDS = 2.0
_TILE_SECONDS = 2.0  # A whole tile is worth waiting this long for.
_WARY_SECONDS = 1.0
_ANSWER_SHARE = 0.25


class Turns:
    """Owners take turns by tokens served. Within one owner, short jobs go first and waiting ones age."""

    def __init__(self) -> None:
        self._served: dict[str, int] = {}
        self._arrived: dict[Job, int] = {}
        self._clock = 0

    def join(self, job: Job) -> None:
        # An owner who was away goes next, with neither credit nor debt.
        self._served.setdefault(job.owner, min(self._served.values(), default=1) - 1)
        self._arrived[job] = self._clock

    def leave(self, job: Job) -> None:
        del self._arrived[job]
        if all(other.owner != job.owner for other in self._arrived):
            del self._served[job.owner]

    def charge(self, work: Iterable[tuple[Job, int]]) -> None:
        most = 0
        for job, tokens in work:
            self._served[job.owner] += tokens
            most = max(most, tokens)
        self._clock += most
        # Or a slow answer would fall far behind a paste, and its owner's next prompt could block everyone.
        floor = max(self._served.values()) - _MOST_CREDIT
        self._served = {owner: max(served, floor) for owner, served in self._served.items()}

    def rank(self, job: Job, computed: int) -> tuple[bool, int, int]:
        """Lower goes first."""
        size = max(0, len(job.prompt) - computed) + job.usage.completion_tokens
        return job.background, self._served[job.owner], self._arrived[job] + _PATIENCE * size


class Pace:
    """Sizes prompt slices by the time that recent ones took, so that it suits any machine."""

    def __init__(self, batch: int, can_interrupt: bool) -> None:
        self._batch = batch
        self._can_interrupt = can_interrupt
        self._token_seconds = _SHARED_SECONDS / _TILE
        self._measured = False
        self._wary_until = 0.0
        self._owed_to_answers = 0.0

    def slice(self, *, shared: bool) -> int:
        if shared or not self._measured or time.monotonic() < self._wary_until:
            seconds = _SHARED_SECONDS
        else:
            seconds = _INTERRUPTIBLE_SECONDS if self._can_interrupt else _ALONE_SECONDS
        tokens = int(seconds / self._token_seconds) // _TILE * _TILE
        least = max(_SMALLEST_SLICE, min(_TILE, int(_TILE_SECONDS / self._token_seconds)))
        return min(self._batch, max(least, tokens))

    @staticmethod
    def first_slice(budget: int, pending: int, other_rows: int) -> int:
        """Leaves whole tiles. The odd tokens need the slow kernel, which is slowest at a prompt's end."""
        tile = _TILE - other_rows
        return budget if not _TILE // 2 <= tile <= budget else budget - (budget - pending) % tile

    def interruptible_for(self, tokens: int) -> float:
        """An interrupted step is lost, so one that is short or nearly done is left to finish."""
        if not self._can_interrupt or tokens <= _TILE:
            return 0.0
        return max(0.0, tokens * self._token_seconds - _SHARED_SECONDS)

    @property
    def answers_turn(self) -> bool:
        """Between the slices of a long prompt, running answers get some steps to themselves."""
        return self._owed_to_answers > 0

    def ran(self, tokens: int, seconds: float, *, prompts: bool, held_up_answers: bool) -> None:
        self._owed_to_answers = (
            seconds * _ANSWER_SHARE if held_up_answers else self._owed_to_answers - seconds
        )
        # Small batches cost more per token, and would talk the slices down for good.
        if prompts and tokens >= min(self.slice(shared=True), _TILE // 2):
            weight = 0.5 if self._measured else 1.0
            self._token_seconds += weight * (max(seconds, 1e-6) / tokens - self._token_seconds)
            self._measured = True

    def interrupted(self, lost_seconds: float) -> None:
        """Keep slices short for a while, so that a run of newcomers cannot undo a prompt again and again."""
        self._wary_until = time.monotonic() + _WARY_SECONDS + 3 * lost_seconds
