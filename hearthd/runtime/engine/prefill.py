"""How much of a prompt goes into one step."""

import time

from hearthd.runtime.engine.backend import Backend

_MULTIPLE = 16  # Rows that fill a vector.
_SHARED_SECONDS = 0.2  # A step's length while someone else waits for it.
_SHARED_OVERHEAD = 0.25  # The most of such a step that may go to its fixed cost.
_HIGHEST_FLOOR = 64  # So that one noisy measurement cannot make every shared step long.
_ALONE_SECONDS = 0.5  # A lone prompt's step, if a newcomer could not interrupt it.
_MOST_ALONE_SECONDS = 10.0
_ALONE_OVERHEAD = 0.03
_LONGEST_SECONDS = 60.0  # Progress is reported only between steps.
_WARY_SECONDS = 1.0
_DECODE_SHARE = 0.25


class PrefillSizer:
    """Sizes a slice by time, but never under the width at which this model runs efficiently.

    That floor comes from ratios of costs, so it is the same on a slow machine. Otherwise a slow machine
    would narrow its slices, slow down further, and narrow them again.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._token_seconds = backend.costs.per_row
        efficient = min(_HIGHEST_FLOOR, _round_up(backend.costs.rows_for_overhead(_SHARED_OVERHEAD)))
        # Copying weights to a GPU takes as long as hundreds of rows. The measured costs do not show that,
        # since narrow steps skip the copy.
        self._floor = backend.batch if backend.copies_weights else max(backend.narrowest_slice, efficient)
        self._wary_until = 0.0
        self._owed_to_decodes = 0.0

    def slice(self, *, shared: bool) -> int:
        backend = self._backend
        if shared or time.monotonic() < self._wary_until:
            rows = self._rows_in(_SHARED_SECONDS)
        elif backend.can_interrupt or not backend.on_cpu:
            rows = self._rows_in(_LONGEST_SECONDS)
        else:
            efficient = _round_up(backend.costs.rows_for_overhead(_ALONE_OVERHEAD))
            rows = min(max(self._rows_in(_ALONE_SECONDS), efficient), self._rows_in(_MOST_ALONE_SECONDS))
        return min(backend.batch, max(self._floor, rows))

    def interruptible_for(self, tokens: int) -> float:
        """How long a step stays interruptible. Its work would be lost, so a nearly finished step goes on."""
        if not self._backend.can_interrupt or tokens <= self._floor:
            return 0.0
        return max(0.0, tokens * self._token_seconds - _SHARED_SECONDS)

    @property
    def decodes_due(self) -> bool:
        """Between the slices of a long prompt, decoding sequences get some steps to themselves."""
        return self._owed_to_decodes > 0

    def ran(self, tokens: int, seconds: float, *, prefills: bool, delayed_decodes: bool) -> None:
        if delayed_decodes:
            self._owed_to_decodes = seconds * _DECODE_SHARE
        else:
            self._owed_to_decodes -= seconds
        # A narrower step is mostly fixed cost, and says little about a slice.
        if prefills and tokens >= min(self._floor, self._backend.batch):
            self._token_seconds += (max(seconds, 1e-6) / tokens - self._token_seconds) / 2

    def interrupted(self, lost_seconds: float) -> None:
        """Keep slices short for a while, so that repeated interruptions cannot starve a prefill."""
        self._wary_until = time.monotonic() + _WARY_SECONDS + 3 * lost_seconds

    def _rows_in(self, seconds: float) -> int:
        return int(seconds / self._token_seconds) // _MULTIPLE * _MULTIPLE


def _round_up(rows: int) -> int:
    return -(-rows // _MULTIPLE) * _MULTIPLE
