"""Pictures in a prompt. A picture is one or more tiles, each a run of cells that is fed as embeddings.

A tile's cells hold negative ids that come from the picture's hash, so that the prompt cache tells pictures
apart with no knowledge of them. An id's low bits say how far the cell advances the position. That is 1, but
with M-RoPE all of a tile's cells share a position, and the last one advances it by the tile's longer side.
"""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_ADVANCE_BITS = 10

Embeddings = NDArray[np.float32]


@dataclass(eq=False)
class Tile:
    ids: list[int]
    whole: bool  # Its cells attend to each other both ways, so they must be in one batch.
    # Calls its argument between operations, and returns None if that has returned False.
    encode: Callable[[Callable[[], bool]], Embeddings | None]
    positions: Callable[[int], NDArray[np.int32]]  # Four for each cell, given the position of the first.
    embeddings: Embeddings | None = None


def cell_ids(seed: bytes, cells: int, span: int) -> list[int]:
    """`span` is the number of positions that the tile takes."""
    advances = np.ones(cells, np.int64) if span == cells else np.array([0] * (cells - 1) + [span])
    hashes = np.frombuffer(hashlib.shake_128(seed).digest(4 * cells), "<u4") >> (_ADVANCE_BITS + 1)
    ids: list[int] = (-1 - (hashes.astype(np.int64) << _ADVANCE_BITS | advances)).tolist()
    return ids


def position_of(tokens: array[int], index: int) -> int:
    """The position of the cell at `index`. Inside an M-RoPE tile, that is where the tile starts."""
    cells = np.frombuffer(tokens[:index], np.int32)
    advances = (-1 - cells[cells < 0]) & ((1 << _ADVANCE_BITS) - 1)
    return index - len(advances) + int(advances.sum())


def before_tile(tokens: Sequence[int], length: int) -> int:
    """The longest prefix within `length` that ends in text. A sequence cannot resume inside a tile."""
    while length and tokens[length - 1] < 0:
        length -= 1
    return length
