"""Gives each busy model its share of the CPU, so that people are treated alike whichever models they use."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

from hearthd.hosting.supervisor import Requester

K = TypeVar("K")

_BACKGROUND_WEIGHT = 0.05
_URGENT_WEIGHT = 20.0  # The other model's slice then ends with its step.


def cpu_shares(requesters: Mapping[K, Collection[Requester]]) -> dict[K, float]:
    """Each requester counts once, divided between their models. With one busy model there are no shares."""
    users = {model: set(each) for model, each in requesters.items() if each}
    spread = Counter(requester for each in users.values() for requester in each)
    weights = {model: sum(_weight(one) / spread[one] for one in each) for model, each in users.items()}
    return {model: weight / sum(weights.values()) for model, weight in weights.items() if len(weights) > 1}


def _weight(requester: Requester) -> float:
    return _BACKGROUND_WEIGHT if requester.background else _URGENT_WEIGHT if requester.urgent else 1.0
