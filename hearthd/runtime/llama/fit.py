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
    """Each sequence goes from the most modest choice to the best. One that the user has fixed has one."""

    contexts: Sequence[int]
    gpu_layers: Sequence[int]
    cpu_experts: Sequence[int]
    shares: Memory
    fixed_shares: bool = False  # Otherwise they only say where the search begins.
    extras: Layout = field(default_factory=lambda: Layout(0))  # Its other fields are passed on.


def contexts_between(least: int, most: int) -> list[int]:
    steps = [_SHORTEST, *range(_STEP, most, _STEP)]
    return sorted(
        {least or min(most, _SHORTEST), *(each for each in steps if least < each < most), max(least, most)}
    )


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
        layout = _last(longer, lambda each: on_devices(each) and in_ram(spread(each), 0.5)) or best
    layout = spread(layout)
    shorter = [replace(layout, context=context) for context in choices.contexts if context <= layout.context]
    return _last(shorter, in_ram) or shorter[0]


def _spread(layout: Layout, overflowing: Callable[[Layout], set[str]]) -> Layout:
    """With a number of layers as each device's share, such that all fit if that can be."""
    if len(names := list(layout.shares)) < 2 or not layout.gpu_layers:
        return layout

    def having(counts: Mapping[str, int]) -> Layout:
        return replace(layout, shares={name: counts[name] for name in names if counts.get(name)})

    sums = [0, *accumulate(layout.shares.values())]
    edges = [round(layout.gpu_layers * each / sums[-1]) for each in sums]
    even = having({name: end - start for name, (start, end) in zip(names, pairwise(edges), strict=True)})
    if len(overflowing(even)) in (0, len(names)):  # If all overflow, any other split leaves one as full.
        return even
    counts, left = dict[str, int](), layout.gpu_layers
    for name in names[:0:-1]:  # Each takes as many as it can, and the first gets the rest.

        def fits(count: int, name: str = name, left: int = left) -> bool:
            return name not in overflowing(having(counts | {name: count, names[0]: left - count}))

        counts[name] = (_last(range(1, left + 1), fits) or 0) if left else 0
        left -= counts[name]
    return having(counts | {names[0]: left})


def _last(candidates: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """By bisection, after trying the best. What it returns has been tried, even if the order is not exact."""
    low, high, at = -1, len(candidates), len(candidates) - 1
    while high - low > 1:
        low, high = (at, high) if fits(candidates[at]) else (low, at)
        at = (low + high) // 2
    return candidates[low] if low >= 0 else None
