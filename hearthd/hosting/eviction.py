"""What must leave to make room for a model, and when. These are pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hearthd.protocol.plans import Memory, total

# A model that is in use stays loaded for this many times its load time, so that most time goes to answers.
_STAY_LOADS = 5
_SHORTEST_STAY = 5.0
_LONGEST_STAY = 60.0
# An agent's requests follow each other at once, so a model counts as idle only after half its load time.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 2.0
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
    keep_loaded: bool = False


def victims(residents: Sequence[Resident], needs: Memory, limits: Memory) -> list[Resident]:
    """The models to evict so that `needs` fits.

    Models that are leaving anyway go first, then idle ones, then busy ones, and within each group the least
    recently used. If evicting them all is not enough, the result is the models whose eviction helps. The new
    model's process has already checked that it can run beside the models that are kept loaded.
    """

    def shortfall(evicted: Sequence[Resident]) -> Memory:
        used = total(resident.memory for resident in residents if resident not in evicted)
        lacking = {name: used.get(name, 0) + size - limits[name] for name, size in needs.items()}
        return {name: size for name, size in lacking.items() if size > 0}

    candidates = [resident for resident in residents if resident.leaving or not resident.keep_loaded]
    candidates.sort(key=lambda resident: (not resident.leaving, resident.busy, resident.used_at))
    least_shortfall = shortfall(candidates)
    # Start with every candidate, and spare each that makes no difference, the most valuable first.
    chosen = candidates
    for spared in reversed(candidates):
        others = [resident for resident in chosen if resident is not spared]
        if shortfall(others) == least_shortfall:
            chosen = others
    return chosen


def protected_until(resident: Resident, *, for_background: bool) -> float:
    """The time from which `resident` must give way to a waiting model.

    `for_background` means that only background keys want the waiting model.
    """
    if resident.leaving:
        return 0.0
    if resident.ready_at == math.inf:
        return math.inf
    pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, resident.load_seconds / 2))
    stay = min(_LONGEST_STAY, max(_SHORTEST_STAY, _STAY_LOADS * resident.load_seconds))
    if for_background and not resident.background:
        pause = _PAUSE_FOR_BACKGROUND
        stay = math.inf
    elif resident.background and not for_background:
        pause = 0.0
        stay = 0.0
    idle_at = math.inf if resident.busy else resident.used_at + pause
    return min(idle_at, resident.ready_at + stay)
