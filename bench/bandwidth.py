"""What bounds one stream: how fast this machine reads memory, and how much a model reads for each token."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hearthd.models.header import model_value, read_metadata, tensor_sizes

_BYTES = 1 << 30  # Far more than any cache.
_TRIES = 8


def bytes_a_second(threads: int) -> float:
    """The best of several plain reads. C's memchr is vectorized, and looks for a byte that is not there."""
    memory, share = np.ones(_BYTES, np.uint8), _BYTES // threads
    search = ctypes.CDLL(None).memchr
    search.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            started = time.perf_counter()
            list(pool.map(lambda part: search(memory.ctypes.data + part * share, 0, share), range(threads)))
            times.append(time.perf_counter() - started)
    return threads * share / min(times)


def bytes_a_token(path: Path) -> float:
    """All the weights, but for tables of embeddings and the experts that a token does not use."""
    metadata = read_metadata(path)
    sizes = tensor_sizes(path)
    used = model_value(metadata, "expert_used_count") / (model_value(metadata, "expert_count") or 1)
    sizes.pop("per_layer_token_embd.weight", None)
    if "output.weight" in sizes:  # Otherwise the embeddings are the output matrix too.
        del sizes["token_embd.weight"]
    return float(sum(size * (used if "_exps." in name else 1) for name, size in sizes.items()))
