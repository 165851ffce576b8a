"""Runs one ggml operation on given numbers, with whichever kernels are in use."""

import ctypes
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hearthd.runtime.llama.native import ggml

F32, F16, Q8_0, Q4_K, Q6_K, I32 = 0, 1, 8, 12, 14, 26  # ggml_type

_HANDLE, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class _InitParams(ctypes.Structure):
    _fields_ = (("size", _SIZE), ("buffer", _HANDLE), ("no_alloc", ctypes.c_bool))


def _call(name: str, *arguments: Any) -> Any:
    """Plain integers are passed as pointers, which on a 64-bit machine suits sizes and enums too."""
    kinds = [_HANDLE if value is None or isinstance(value, int) else type(value) for value in arguments]
    return ggml(name, _HANDLE, *kinds)(*arguments)


def encode(values: NDArray[np.float32], kind: int) -> NDArray[np.uint8]:
    """The bytes of `values` in a ggml type."""
    width = values.shape[-1]
    data = np.empty((*values.shape[:-1], _call("ggml_row_size", kind, width)), np.uint8)
    source = np.ascontiguousarray(values, np.float32)
    _call(
        "ggml_quantize_chunk",
        kind,
        source.ctypes.data,
        data.ctypes.data,
        0,
        values.size // width,
        width,
        None,
    )
    return data


class Graph:
    def __init__(self, megabytes: int = 8) -> None:
        self._context = _call("ggml_init", _InitParams(megabytes << 20, None, False))
        self._weights = _call("ggml_init", _InitParams(1 << 16, None, True))
        self._buffers: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._buffers:
            _call("ggml_backend_buffer_free", buffer)
        _call("ggml_free", self._weights)
        _call("ggml_free", self._context)

    def tensor(self, values: NDArray[Any], kind: int) -> int:
        data = np.ascontiguousarray(values, np.int32) if kind == I32 else encode(values, kind)
        tensor = _new_tensor(self._context, kind, values.shape)
        ctypes.memmove(_call("ggml_get_data", tensor), data.ctypes.data, data.nbytes)
        return tensor

    def repacked(self, values: NDArray[np.float32], kind: int) -> int:
        """Weights in the layout that llama.cpp gives them at load. Only for types that have one."""
        buffer_type = _call("_Z35ggml_backend_cpu_repack_buffer_typev")
        tensor, data = _new_tensor(self._weights, kind, values.shape), encode(values, kind)
        self._buffers.append(_call("ggml_backend_alloc_ctx_tensors_from_buft", self._weights, buffer_type))
        _call("ggml_backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)
        return tensor

    def contents(self, tensor: int) -> bytes:
        return ctypes.string_at(_call("ggml_get_data", tensor), _call("ggml_nbytes", tensor))

    def attention(self, q: int, k: int, v: int, mask: int, cells: int, sinks: int, cap: float) -> int:
        numbers = map(ctypes.c_float, (0.125, 0.0, cap))
        result: int = _call("ggml_flash_attn_ext_rows", self._context, q, k, v, mask, cells, *numbers)
        _call("ggml_flash_attn_ext_add_sinks", result, sinks)
        return result

    def product(self, weights: int, activations: int) -> int:
        result: int = _call("ggml_mul_mat", self._context, weights, activations)
        return result

    def compute(self, result: int, threads: int) -> NDArray[np.float32]:
        graph = _call("ggml_new_graph", self._context)
        _call("ggml_build_forward_expand", graph, result)
        ctypes.memset(_call("ggml_get_data", result), 0xFF, _call("ggml_nbytes", result))
        _call("ggml_graph_compute_with_ctx", self._context, graph, threads)
        return np.frombuffer(self.contents(result), np.float32)


def _new_tensor(context: int, kind: int, shape: Sequence[int]) -> int:
    tensor: int = _call("ggml_new_tensor_4d", context, kind, *[*reversed(shape), 1, 1, 1][:4])
    return tensor
