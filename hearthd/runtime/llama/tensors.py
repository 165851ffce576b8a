"""Reads a loaded model's weights, for which llama.cpp has no functions."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hearthd.runtime.llama.native import ggml


class _Tensor(ctypes.Structure):
    """The start of ggml_tensor."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
    )


class _TypeTraits(ctypes.Structure):
    """The start of ggml_type_traits."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("sizes", ctypes.c_int64 * 3),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class Matrix:
    def __init__(self, pointer: int) -> None:
        tensor = _Tensor.from_address(pointer)
        traits = ggml("ggml_get_type_traits", ctypes.c_void_p, ctypes.c_int)(tensor.type)
        self._traits = _TypeTraits.from_address(traits)
        self._data: int = ggml("ggml_get_data", ctypes.c_void_p, ctypes.c_void_p)(pointer)
        self.pointer = pointer
        self.type: int = tensor.type
        self.is_quantized: bool = self._traits.is_quantized
        self.columns: int = tensor.ne[0]
        self.rows: int = tensor.ne[1]
        self.row_bytes: int = tensor.nb[1]

    def read(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """It must be quantized, in RAM, and laid out as in its file."""
        values = np.empty((len(rows), self.columns), np.float32)
        to_float, start = self._traits.to_float, values.ctypes.data
        for at, row in enumerate(rows):
            to_float(self._data + row * self.row_bytes, start + at * values.strides[0], self.columns)
        return values
