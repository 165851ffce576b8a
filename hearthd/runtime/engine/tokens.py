"""Comparing runs of tokens."""

from __future__ import annotations

from array import array

import numpy as np

TOKEN_BYTES = 4


def common_prefix(a: array[int] | bytes, b: array[int] | bytes) -> int:
    left = np.frombuffer(a, np.int32)
    right = np.frombuffer(b, np.int32)
    length = min(len(left), len(right))
    if not length:
        return 0
    differs = left[:length] != right[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
