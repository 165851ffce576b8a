"""What a step of each width costs on this machine. Drafts and prefill slices are sized from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

_WIDTHS = (1, 2, 4, 8)
_SECOND_TRY_SECONDS = 1.0  # A model that is slower than this is timed once, unless the times look wrong.


@dataclass(frozen=True)
class StepCosts:
    """Measured once, at load. Costs that drifted would change batch shapes, and so a seeded answer."""

    measured: tuple[float, ...]  # Seconds, for each of _WIDTHS.

    @classmethod
    def measure(cls, seconds_for: Callable[[int], float]) -> Self:
        """Noise only slows a step. So the quicker try counts, and no width costs more than a wider one."""
        times = [seconds_for(rows) for rows in _WIDTHS]
        implausible = any(not narrower * 0.9 <= wider <= narrower * 2 for narrower, wider in pairwise(times))
        if implausible or sum(times) < _SECOND_TRY_SECONDS:
            times = [min(first, seconds_for(rows)) for first, rows in zip(times, _WIDTHS, strict=True)]
        return cls(tuple(min(times[at:]) for at in range(len(times))))

    @property
    def per_row(self) -> float:
        """Of a step that is too wide for reading the weights to matter."""
        least = self.measured[-1] / 256  # A GPU's narrow steps all cost the same.
        return max(least, (self.measured[-1] - self.measured[0]) / (_WIDTHS[-1] - 1))

    def seconds(self, rows: int) -> float:
        """Between two measured widths, the cost lies on the line that joins them."""
        for at, width in enumerate(_WIDTHS[1:]):
            if rows <= width:
                share = (rows - _WIDTHS[at]) / (width - _WIDTHS[at])
                return self.measured[at] + share * (self.measured[at + 1] - self.measured[at])
        return self.measured[-1] + (rows - _WIDTHS[-1]) * self.per_row

    def rows_for_overhead(self, share: float) -> int:
        """The narrowest step whose fixed cost, such as reading the weights, is at most this share of it."""
        fixed = max(0.0, self.measured[0] - self.per_row)
        return max(1, math.ceil(fixed * (1 - share) / share / self.per_row))
