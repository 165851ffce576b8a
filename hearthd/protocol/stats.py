"""A model's counters. Both processes map them, so they cost no messages and outlive a crash."""

import ctypes
import mmap
import os
import sys
import tempfile
import time
from typing import Self

TIERS = ("pool", "ram", "disk")
# A cache entry's share of the index and of a file system's blocks, so that tiny states still count.
CACHE_ENTRY_OVERHEAD = 4096

_INTEGERS = (
    "waiting",
    "running",
    "ram_cache_bytes",
    "disk_cache_bytes",
    "pool_tokens",  # Cells that running jobs hold.
    "prompt_tokens",  # Computed, not reused.
    "completion_tokens",
    "pauses",
    "drafted_tokens",
    "accepted_draft_tokens",
    "encoded_tiles",
)
_SECONDS = (
    "step_seconds",
    "model_seconds",  # The part of the steps spent evaluating the model.
    "progress_at",  # When the model last moved on. time.monotonic() is the same in every process.
)


class Stats(ctypes.Structure):
    """The model's process writes them, and the web process reads them."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _INTEGERS),
        *((name, ctypes.c_double) for name in _SECONDS),
        ("reused", ctypes.c_int64 * len(TIERS)),
        # The web process writes this one: the model's share of the CPU, or 0 while no other model wants it.
        ("cpu_share", ctypes.c_double),
    )

    @classmethod
    def in_file(cls, descriptor: int) -> Self:
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))

    @property
    def reused_tokens(self) -> dict[str, int]:
        return dict(zip(TIERS, self.reused, strict=True))

    def count_reused(self, tier: str, tokens: int) -> None:
        self.reused[TIERS.index(tier)] += tokens

    def add_counters(self, other: "Stats") -> None:
        for name in (*_INTEGERS, *_SECONDS):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for tier, tokens in other.reused_tokens.items():
            self.count_reused(tier, tokens)

    def record_progress(self) -> None:
        self.progress_at = time.monotonic()


def shared_file() -> int:
    """The descriptor of a file with no name, large enough for Stats."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("hearthd")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, ctypes.sizeof(Stats))
    return descriptor
