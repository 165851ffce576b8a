"""Reads a loaded model's weights, for which llama.cpp has no functions."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.native import ggml

PER_LAYER_EMBEDDINGS = "per_layer_token_embd.weight"
_TOKENS_BETWEEN_UNMAPPINGS = 128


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
        """These rows as floats. The matrix must be quantized, in RAM, and laid out as in its file."""
        values = np.empty((len(rows), self.columns), np.float32)
        to_float = self._traits.to_float
        start = values.ctypes.data
        for index, row in enumerate(rows):
            to_float(self._data + row * self.row_bytes, start + index * values.strides[0], self.columns)
        return values


class PerLayerEmbeddings:
    """A large table that stays in the model's file, and of which each token reads one row.

    Linux maps many pages around each row that is read, and the process would slowly come to hold them all.
    """

    def __init__(self, model: LlamaModel) -> None:
        self._pages = _mapped_pages(model, PER_LAYER_EMBEDDINGS)
        self._tokens = 0

    def were_read(self, tokens: int) -> None:
        """Now and then, unmaps the table. Its pages stay in the system's cache while there is room."""
        self._tokens += tokens
        if self._pages and self._tokens >= _TOKENS_BETWEEN_UNMAPPINGS:
            self._tokens = 0
            start = ctypes.c_void_p(self._pages.start)
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(len(self._pages)), mmap.MADV_DONTNEED)


def _mapped_pages(model: LlamaModel, name: str) -> range:
    """The addresses of a tensor's whole pages. Empty for a copy in RAM, which unmapping would destroy."""
    tensor = model.tensor(name)
    if not tensor:
        return range(0)
    buffer = _Tensor.from_address(tensor).buffer
    if ggml("ggml_backend_buffer_name", ctypes.c_char_p, ctypes.c_void_p)(buffer) != b"CPU_Mapped":
        return range(0)
    start = ggml("ggml_get_data", ctypes.c_void_p, ctypes.c_void_p)(tensor)
    end = start + model.tensor_bytes(name)
    return range(start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)
