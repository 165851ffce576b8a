"""Gives each busy model its share of the CPU, so that people are treated alike whichever models they use."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

from hearthd.hosting.supervisor import Tenant

K = TypeVar("K")

_BACKGROUND_WEIGHT = 0.05


def cpu_shares(tenants: Mapping[K, Collection[Tenant]]) -> dict[K, float]:
    """Each tenant counts once, divided between their models. With one busy model there are no shares."""
    users = {model: set(each) for model, each in tenants.items() if each}
    spread = Counter(tenant for each in users.values() for tenant in each)
    weights = {
        model: sum((_BACKGROUND_WEIGHT if tenant.background else 1) / spread[tenant] for tenant in each)
        for model, each in users.items()
    }
    return {model: weight / sum(weights.values()) for model, weight in weights.items() if len(weights) > 1}
