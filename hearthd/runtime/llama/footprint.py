"""Asks llama.cpp how much memory a context and its model take, or would take, on each device."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hearthd.protocol.plans import RAM, Memory
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.devices import CPU, INTEGRATED_GPU, describe
from hearthd.runtime.llama.native import ggml

# llama_get_memory_breakdown has no C form. It returns a std::map from buffer type to three sizes.
_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"
_ACCELERATOR = 3  # ggml_backend_dev_type: BLAS and the like, which work in RAM.


class CppMap(ctypes.Structure):
    """Room for a std::map that a function returns, and for a few fields after it."""

    _fields_ = (("words", ctypes.c_size_t * 8),)


def breakdown(context: Context, *, with_weights: bool = True) -> tuple[Memory, int]:
    """The memory taken on each device, and the bytes of weights in RAM. An integrated GPU counts as RAM."""
    handle = ctypes.c_void_p
    memory: Counter[str] = Counter({RAM: 0})
    weights_in_ram = 0
    sizes_by_buffer_type = ggml(_BREAKDOWN, CppMap, handle)(context.pointer)
    for buffer_type, weights, cache, compute in entries(sizes_by_buffer_type, 4):
        pointer = ggml("ggml_backend_buft_get_device", handle, handle)(buffer_type)
        on_host = ggml("ggml_backend_buft_is_host", ctypes.c_bool, handle)(buffer_type)
        device = describe(pointer) if pointer and not on_host else None
        name = device.name if device and device.kind not in (CPU, _ACCELERATOR, INTEGRATED_GPU) else RAM
        memory[name] += cache + compute
        if with_weights:
            memory[name] += weights
        if name == RAM:
            weights_in_ram += weights
    return dict(memory), weights_in_ram


def entries(found: Any, size: int) -> Iterator[list[int]]:
    """Walks the map's tree. In both C++ libraries a node is four words, then `size` for its entry."""
    words = found.words
    # Where libstdc++ keeps the root's address, libc++ keeps the number of entries.
    if words[2] > 0xFFFF:  # libstdc++
        root = words[2]
        left = 2
        right = 3
    else:  # libc++
        root = words[1]
        left = 0
        right = 1
    pending = [root]
    while pending:
        if address := pending.pop():
            node = (ctypes.c_size_t * (4 + size)).from_address(address)
            pending += [node[left], node[right]]
            yield node[4:]
