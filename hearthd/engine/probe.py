"""Finds out whether small batches pay on this machine.

llama.cpp changes kernel at two rows. On most CPUs the second row then costs a third of a step, but on some
it costs more than a whole one.
"""

from collections.abc import Callable

_ALWAYS_PAYS = 4  # That kernel works on four rows at a time.
_WORTHWHILE = 0.85  # A batch that only breaks even would lose with every wrong draft.
_TRIES = 3


def narrowest_batch(seconds_for: Callable[[int], float], widest: int) -> int:
    """One quick run is proof, since noise only slows a run. So most machines are done after three."""
    widest = min(widest, _ALWAYS_PAYS)
    single = min(seconds_for(1), seconds_for(1))
    for rows in range(2, widest):
        if any(seconds_for(rows) < _WORTHWHILE * rows * single for _ in range(_TRIES)):
            return rows
    return widest
