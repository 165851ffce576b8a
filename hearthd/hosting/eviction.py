"""What must leave to make room for a model, and when. These are pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hearthd.protocol.plans import Memory, total

# A model that is in use stays loaded for this many times its load time, so that most time goes to answers.
_STAY_LOADS, _SHORTEST_STAY, _LONGEST_STAY = 5, 5.0, 60.0
# An agent's next request follows its last at once. A model is idle after half its load time without one.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_PAUSE_FOR_BACKGROUND = 10.0  # A person who is reading an answer will probably ask again.


@dataclass(frozen=True, eq=False)
class Resident:
    """A model that holds memory."""

    memory: Memory
    used_at: float
    ready_at: float = 0.0  # Infinite while it loads.
    load_seconds: float = 0.0
    busy: bool = False
    background: bool = False  # Whether it is used, or was last used, only by background keys.
    leaving: bool = False
    pinned: bool = False


def victims(residents: Sequence[Resident], needs: Memory, limits: Memory) -> list[Resident]:
    """Those that are leaving anyway, then idle ones, then busy ones; of each, the least recently used.

    If even all that may go are too few, it is those that help. The model's own process has already checked
    that it can run beside the pinned ones.
    """

    def shortfall(gone: Sequence[Resident]) -> Memory:
        used = total(each.memory for each in residents if each not in gone)
        lacking = {name: used.get(name, 0) + size - limits[name] for name, size in needs.items()}
        return {name: size for name, size in lacking.items() if size > 0}

    chosen = sorted(
        (each for each in residents if each.leaving or not each.pinned),
        key=lambda each: (not each.leaving, each.busy, each.used_at),
    )
    least = shortfall(chosen)
    for resident in reversed(chosen.copy()):
        if shortfall(spared := [each for each in chosen if each is not resident]) == least:
            chosen = spared
    return chosen


def protected_until(resident: Resident, *, for_background: bool) -> float:
    """When a model must give way to one that waits. `for_background`: only background keys want that one."""
    if resident.leaving:
        return 0.0
    if resident.ready_at == math.inf:
        return math.inf
    pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, resident.load_seconds / 2))
    stay = min(_LONGEST_STAY, max(_SHORTEST_STAY, _STAY_LOADS * resident.load_seconds))
    if for_background and not resident.background:
        pause, stay = _PAUSE_FOR_BACKGROUND, math.inf
    elif resident.background and not for_background:
        pause = stay = 0.0
    idle_at = math.inf if resident.busy else resident.used_at + pause
    return min(idle_at, resident.ready_at + stay)
