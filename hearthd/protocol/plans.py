"""Where a model goes, and the memory that this takes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

RAM = "RAM"
Memory = dict[str, int]  # Bytes by device name, and in RAM.


def total(parts: Iterable[Memory]) -> Memory:
    sums: Counter[str] = Counter()
    for part in parts:
        sums.update(part)
    return dict(sums)


@dataclass(frozen=True)
class MemoryLimits:
    """What one model could have if every other that may be evicted were gone."""

    by_device: Memory  # For all models together. The model's process measures a device that is missing here.
    paged_limit: int  # Of RAM, for a mapped model that is read from the disk as it runs.
    pinned: Memory = field(default_factory=dict)  # What the models that are kept loaded take.
    auxiliary: Memory = field(default_factory=dict)  # What auxiliary models take. Left free if possible.


@dataclass(frozen=True)
class Layout:
    context: int
    gpu_layers: int = 0  # Counted from the last. The output layer is one.
    cpu_experts: int = 0  # Of those layers, how many keep their experts in RAM.
    shares: Memory = field(default_factory=dict)  # The devices in use, and each one's share of the layers.
    paged: bool = False  # The weights are larger than RAM, so none is copied out of the mapped file.
    drafter: bool = False  # Whether there is room for its draft model or head.
    projector_in_ram: bool = False  # Although the model is on a GPU.
    shortlist: bool = False  # Whether there is room for a shortlist, if the model would gain from it.


@dataclass(frozen=True)
class Plan:
    layout: Layout
    layers: int
    parallel: int
    threads: int
    memory: Memory  # As llama.cpp counts it: weights, context and compute buffers.

    @property
    def context(self) -> int:
        return self.layout.context

    @property
    def uses_cpu(self) -> bool:
        return self.layout.gpu_layers < self.layers or self.layout.cpu_experts > 0


@dataclass(frozen=True)
class CpuSpeed:
    bytes_a_second: float  # Of 4-bit weights that one token is multiplied by, as in writing an answer.
    multiplications_a_second: float  # With many tokens at once, as in reading a prompt.
    was_quiet: bool  # No other program took the CPU meanwhile.
