"""Chooses a model's context, and its layers on each device, so that it fits in memory.

As llama-server does, it first shortens the context, then keeps a mixture's experts in RAM, and then whole
layers. It only compares what `measure` reports, so it knows nothing about architectures.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TypeVar

from hearthd.protocol.plans import RAM, Layout, Memory

T = TypeVar("T")

FLOOR = 4096  # Layers leave the GPU before the context gets shorter than this.
_STEP = 1024
_SHORTEST = 512


@dataclass(frozen=True)
class Needs:
    memory: Memory
    weights_in_ram: int


@dataclass(frozen=True)
class Choices:
    """Each sequence goes from the most modest choice to the best. A value that the user set stands alone."""

    contexts: Sequence[int]
    gpu_layers: Sequence[int]
    cpu_experts: Sequence[int]
    shares: Memory
    fixed_shares: bool = False  # If False, `shares` only says where the search begins.
    extras: Layout = field(default_factory=lambda: Layout(0))  # Gives the fields that are not chosen here.


def contexts_between(least: int, most: int) -> list[int]:
    steps = [_SHORTEST, *range(_STEP, most, _STEP)]
    shortest = least or min(most, _SHORTEST)
    between = [context for context in steps if least < context < most]
    return sorted({shortest, *between, max(least, most)})


def fit(choices: Choices, limits: Memory, measure: Callable[[Layout], Needs]) -> Layout:
    """The best layout within `limits`. If there is none, the most modest, which the caller refuses."""
    usual = [context for context in choices.contexts if context >= FLOOR] or choices.contexts[-1:]
    best = replace(
        choices.extras,
        context=usual[0],
        gpu_layers=choices.gpu_layers[-1],
        cpu_experts=choices.cpu_experts[-1],
        shares=choices.shares,
    )

    def overflowing(layout: Layout) -> set[str]:
        return {name for name in layout.shares if measure(layout).memory.get(name, 0) > limits[name]}

    def spread(layout: Layout) -> Layout:
        return layout if choices.fixed_shares else _spread(layout, overflowing)

    def on_devices(layout: Layout) -> bool:
        return not overflowing(spread(layout))

    def in_ram(layout: Layout, share: float = 1.0) -> bool:
        needs = measure(layout)
        return needs.memory[RAM] - needs.weights_in_ram <= share * (limits[RAM] - needs.weights_in_ram)

    layout = best
    if best.shares and not on_devices(best):
        lighter = [replace(best, cpu_experts=count) for count in choices.cpu_experts]
        most = choices.cpu_experts[0]
        fewer = [
            replace(best, gpu_layers=count, cpu_experts=min(count, most)) for count in choices.gpu_layers[:-1]
        ]
        layout = _last([*fewer, *lighter], on_devices) or (fewer or lighter)[0]
        if not layout.gpu_layers:
            return fit(replace(choices, gpu_layers=[0], cpu_experts=[0], shares={}), limits, measure)
    else:
        # Half of the RAM that the weights leave stays free, for the prompt cache and for other models.
        longer = [replace(best, context=context) for context in usual]
        layout = _last(longer, lambda option: on_devices(option) and in_ram(spread(option), 0.5)) or best
    layout = spread(layout)
    shorter = [replace(layout, context=context) for context in choices.contexts if context <= layout.context]
    return _last(shorter, in_ram) or shorter[0]


def _spread(layout: Layout, overflowing: Callable[[Layout], set[str]]) -> Layout:
    """The layout with each device's share as a number of layers, split so that all fit if possible."""
    names = list(layout.shares)
    if len(names) < 2 or not layout.gpu_layers:
        return layout

    def having(counts: Mapping[str, int]) -> Layout:
        return replace(layout, shares={name: counts[name] for name in names if counts.get(name)})

    sums = [0, *accumulate(layout.shares.values())]
    edges = [round(layout.gpu_layers * partial_sum / sums[-1]) for partial_sum in sums]
    even = having({name: end - start for name, (start, end) in zip(names, pairwise(edges), strict=True)})
    if len(overflowing(even)) in (0, len(names)):  # If every device overflows, no other split can fit.
        return even
    counts: dict[str, int] = {}
    left = layout.gpu_layers
    for name in reversed(names[1:]):  # Each device takes all the layers it can, and the first gets the rest.

        def fits(count: int, name: str = name, left: int = left) -> bool:
            return name not in overflowing(having(counts | {name: count, names[0]: left - count}))

        counts[name] = (_last(range(1, left + 1), fits) or 0) if left else 0
        left -= counts[name]
    return having(counts | {names[0]: left})


def _last(candidates: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """The last candidate that fits, found by bisection after trying the very last.

    The result has always been tried, so it fits even if the candidates are not exactly in order.
    """
    low = -1
    high = len(candidates)
    index = high - 1
    while high - low > 1:
        if fits(candidates[index]):
            low = index
        else:
            high = index
        index = (low + high) // 2
    return candidates[low] if low >= 0 else None
