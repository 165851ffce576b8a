"""Runs one ggml operation on given numbers, with whichever kernels are in use."""

import ctypes
import time
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hearthd.runtime.llama.native import ggml

# ggml_type
F32 = 0
F16 = 1
Q8_0 = 8
I32 = 26
BF16 = 30

_HANDLE = ctypes.c_void_p
_SIZE = ctypes.c_size_t


class _InitParams(ctypes.Structure):
    _fields_ = (("size", _SIZE), ("buffer", _HANDLE), ("no_alloc", ctypes.c_bool))


def _call(name: str, *arguments: Any) -> Any:
    """Plain integers are passed as pointers, which on a 64-bit machine suits sizes and enums too."""
    known = {int: _HANDLE, type(None): _HANDLE, float: ctypes.c_float}
    kinds = [known.get(type(value), type(value)) for value in arguments]
    return ggml(name, _HANDLE, *kinds)(*arguments)


def type_name(kind: int) -> str:
    return ctypes.string_at(_call("ggml_type_name", kind)).decode()


def encode(values: NDArray[np.float32], kind: int) -> NDArray[np.uint8]:
    """The bytes of `values` in a ggml type."""
    width = values.shape[-1]
    data = np.empty((*values.shape[:-1], _call("ggml_row_size", int(kind), width)), np.uint8)
    source = np.ascontiguousarray(values, np.float32)
    _call(
        "ggml_quantize_chunk",
        int(kind),
        source.ctypes.data,
        data.ctypes.data,
        0,
        values.size // width,
        width,
        None,
    )
    return data


class Graph:
    def __init__(self, megabytes: int = 64) -> None:
        self._context = _call("ggml_init", _InitParams(megabytes << 20, None, False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _call("ggml_free", self._context)

    def tensor(self, values: NDArray[Any], kind: int = F32) -> int:
        data = np.ascontiguousarray(values, np.int32) if kind == I32 else encode(values, kind)
        dimensions = [*reversed(values.shape), 1, 1, 1][:4]
        tensor = self.operation("new_tensor_4d", kind, *dimensions)
        ctypes.memmove(_call("ggml_get_data", tensor), data.ctypes.data, data.nbytes)
        return tensor

    def repeated(self, rows: NDArray[np.uint8], times: int, kind: int, columns: int) -> int:
        """A matrix of these encoded rows, over and over."""
        tensor = self.operation("new_tensor_2d", kind, columns, times * len(rows))
        data = _call("ggml_get_data", tensor)
        for copy in range(times):
            ctypes.memmove(data + copy * rows.nbytes, rows.ctypes.data, rows.nbytes)
        return tensor

    def operation(self, name: str, *arguments: float) -> int:
        """The tensor that ggml's function of this name makes."""
        result: int = _call(f"ggml_{name}", self._context, *arguments)
        return result

    def attention(self, q: int, k: int, v: int, mask: int, cells: int, sinks: int, cap: float) -> int:
        result = self.operation("flash_attn_ext_rows", q, k, v, mask, cells, 0.125, 0.0, cap)
        _call("ggml_flash_attn_ext_add_sinks", result, sinks)
        return result

    def time(self, result: int, threads: int) -> float:
        began = time.perf_counter()
        self.compute(result, threads)
        return time.perf_counter() - began

    def compute(self, result: int, threads: int) -> NDArray[np.float32]:
        graph = _call("ggml_new_graph_custom", self._context, 16, 0)
        data = _call("ggml_get_data", result)
        size = _call("ggml_nbytes", result)
        _call("ggml_build_forward_expand", graph, result)
        ctypes.memset(data, 0xFF, size)
        _call("ggml_graph_compute_with_ctx", self._context, graph, threads)
        return np.frombuffer(ctypes.string_at(data, size), np.float32)
