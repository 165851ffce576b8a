"""Makes, saves and loads the coarse copy of an output matrix. shortlist.h says what is in it."""

import ctypes
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hearthd.models.files import replace_file
from hearthd.runtime.llama.kernels.plugin import Kernels
from hearthd.runtime.llama.tensors import Matrix

VERSION = 1  # The file format's version. Raise it when shortlist.h reads the copy in another way.

_DIRECTIONS = 32
_ROUNDS = 3
_ALIGNMENT = 64  # Bytes. The kernel reads whole vectors.
_PIECE = 1024  # Rows. They take about 20 ms, which is the longest that a new request waits.
_SAMPLED_PIECES = 16
_POWER_ITERATIONS = 5


class KernelView(ctypes.Structure):
    """`Shortlist` in shortlist.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("mean", "directions", "order", "signs", "errors", "tiles")),
        *((name, ctypes.c_int32) for name in ("columns", "exact", "audit")),
        *((name, ctypes.c_int64) for name in ("missed", "scored")),
    )


def approximate_bytes(matrix: Matrix) -> int:
    """Each row has its codes, its coordinates in F16, a scale and an error."""
    return matrix.rows * (matrix.columns // 4 + 2 * _DIRECTIONS + 8)


class CoarseCopy:
    def __init__(self, matrix: Matrix, kernels: Kernels) -> None:
        self._matrix = matrix
        self._kernels = kernels
        rows = matrix.rows
        columns = matrix.columns
        layout = np.dtype(
            [
                ("mean", np.float32, columns),
                ("directions", np.float32, (_DIRECTIONS, columns)),
                ("order", np.int32, (_ROUNDS, columns)),
                ("signs", np.float32, (_ROUNDS, columns)),
                ("errors", np.float32, rows),
                ("tiles", np.uint8, kernels.coarse_bytes(rows, columns)),
                ("checksum", np.uint32),
            ]
        )
        memory = np.empty(layout.itemsize + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        self._bytes = memory[start : start + layout.itemsize]
        self._parts: NDArray[Any] = self._bytes.view(layout).reshape(())
        pointers = (self._parts[name].ctypes.data for name in (layout.names or ())[:-1])
        self.view = KernelView(*pointers, columns)

    def load(self, path: Path) -> bool:
        """False if the file is missing or damaged."""
        try:
            with path.open("rb") as file:
                is_whole = file.readinto(self._bytes.data) == len(self._bytes)
        except OSError:
            return False
        return is_whole and int(self._parts["checksum"]) == self._checksum()

    def save(self, path: Path) -> None:
        self._parts["checksum"] = self._checksum()
        replace_file(path, self._bytes.data)

    def make(self) -> Iterator[None]:
        """Yields after each small piece of the work."""
        random = np.random.default_rng(0)
        rows = self._matrix.rows
        columns = self._matrix.columns
        self._parts["order"] = [random.permutation(columns) for _ in range(_ROUNDS)]
        self._parts["signs"] = random.choice([-1, 1], (_ROUNDS, columns))
        yield from self._find_directions(random)
        for first in range(0, rows, _PIECE):
            piece = self._matrix.read(range(first, min(rows, first + _PIECE)))
            self._kernels.encode(self.view, first, piece)
            yield

    def _find_directions(self, random: "np.random.Generator") -> Iterator[None]:
        """The mean and the principal components of a sample of rows, by power iteration."""
        matrix = self._matrix
        sample = random.integers(matrix.rows, size=(_SAMPLED_PIECES, _PIECE)).tolist()
        mean = np.zeros(matrix.columns, np.float32)
        for rows in sample:
            mean += matrix.read(rows).mean(axis=0) / len(sample)
            yield
        directions = random.standard_normal((matrix.columns, _DIRECTIONS), np.float32)
        for _ in range(_POWER_ITERATIONS):
            stretched = np.zeros_like(directions)
            for rows in sample:
                centred = matrix.read(rows) - mean
                stretched += centred.T @ (centred @ directions)
                yield
            directions = np.linalg.qr(stretched).Q
        self._parts["mean"] = mean
        self._parts["directions"] = directions.T

    def _checksum(self) -> int:
        return zlib.crc32(self._bytes[: -self._parts["checksum"].nbytes].data)
