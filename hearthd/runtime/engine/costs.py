"""What a step of each width costs on this machine. Drafts and prefill slices are sized from it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

_WIDTHS = (1, 2, 4, 8)
_SHALLOW = 1024  # Tokens.
_SAMPLES = 5
_SECOND_TRY_SECONDS = 1.0  # A model that is slower than this is timed once, unless the times look wrong.


@dataclass(frozen=True)
class StepCosts:
    """Measured once, at load. Costs that drifted would change batch shapes, and on a GPU, seeded answers."""

    measured: tuple[float, ...]  # Seconds, for each of _WIDTHS.

    @classmethod
    def measure(cls, seconds_for: Callable[[int], float]) -> Self:
        """Noise only slows a step, so the quicker try counts, and no step costs more than a wider step."""
        times = [seconds_for(rows) for rows in _WIDTHS]
        implausible = any(not narrower * 0.9 <= wider <= narrower * 2 for narrower, wider in pairwise(times))
        if implausible or sum(times) < _SECOND_TRY_SECONDS:
            times = [min(first, seconds_for(rows)) for first, rows in zip(times, _WIDTHS, strict=True)]
        return cls(tuple(min(times[index:]) for index in range(len(times))))

    @property
    def per_row(self) -> float:
        """Seconds for each row of a step that is too wide for reading the weights to matter."""
        least = self.measured[-1] / 256  # A GPU's narrow steps all cost the same.
        return max(least, (self.measured[-1] - self.measured[0]) / (_WIDTHS[-1] - 1))

    def seconds(self, rows: int) -> float:
        """Between two measured widths, the cost lies on the line that joins them."""
        for index, width in enumerate(_WIDTHS[1:]):
            if rows <= width:
                share = (rows - _WIDTHS[index]) / (width - _WIDTHS[index])
                return self.measured[index] + share * (self.measured[index + 1] - self.measured[index])
        return self.measured[-1] + (rows - _WIDTHS[-1]) * self.per_row

    def rows_for_overhead(self, share: float) -> int:
        """The fewest rows at which a step's fixed cost, such as reading weights, is at most `share` of it."""
        fixed = max(0.0, self.measured[0] - self.per_row)
        return max(1, math.ceil(fixed * (1 - share) / share / self.per_row))


class DepthCosts:
    """The time that attention adds deep in a chat.

    Depths are grouped in octaves. The first few steps of each width in an octave settle its cost.
    """

    def __init__(self, shallow: StepCosts) -> None:
        self._shallow = shallow
        self._samples: defaultdict[int, dict[int, list[float]]] = defaultdict(dict)

    def ran(self, depth: int, rows: int, seconds: float) -> None:
        if octave := (depth // _SHALLOW).bit_length():
            samples = self._samples[octave].setdefault(rows, [])
            if len(samples) < _SAMPLES:
                samples.append(seconds - self._shallow.seconds(rows))

    def at(self, depth: int) -> Callable[[int], float]:
        """A function that gives a step's seconds at this depth, from its number of rows."""
        samples = self._samples.get((depth // _SHALLOW).bit_length(), {})
        added = {rows: max(0.0, min(times)) for rows, times in samples.items() if len(times) == _SAMPLES}
        if not added:
            return self._shallow.seconds
        few = min(added)
        many = max(added)
        slope = min(added[many] / many, max(0.0, added[many] - added[few]) / max(1, many - few))
        return lambda rows: self._shallow.seconds(rows) + max(0.0, added[few] + slope * (rows - few))
