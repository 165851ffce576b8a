"""The process that times this CPU on the two products that a model's time goes to."""

import os
import time

from hearthd.child import Channel
from hearthd.protocol.plans import CpuSpeed

_Q4_K = 12  # A ggml_type.
_COLUMNS = 2048
_ROWS_A_PIECE = 256
_STREAMED_PIECES = 1000  # 295 MB, which is more than a cache holds.
_BATCH_PIECES = 24
_BATCH_TOKENS = 256
_SECONDS = 0.3  # For each product.
_QUIET_SHARE = 0.8  # Of its threads' time, which the process gets on a machine with no other work.


def serve(channel: Channel) -> None:
    threads: int = channel.receive()
    # Merely starting a GPU's driver takes some of its memory.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1", GGML_DISABLE_VULKAN="1")
    channel.send(_measure(threads))


def _measure(threads: int) -> CpuSpeed:
    import numpy as np

    from hearthd.runtime.llama.kernels import graph, plugin

    plugin.install()
    generator = np.random.default_rng(0)
    piece = graph.encode(generator.standard_normal((_ROWS_A_PIECE, _COLUMNS), np.float32), _Q4_K)
    shares = []

    def best_seconds(pieces: int, tokens: int) -> float:
        with graph.Graph(megabytes=64 + (pieces * piece.nbytes >> 20)) as products:
            weights = products.repeated(piece, pieces, _Q4_K, _COLUMNS)
            inputs = products.tensor(generator.standard_normal((tokens, _COLUMNS), np.float32))
            product = products.operation("mul_mat", weights, inputs)
            began = time.perf_counter()
            processor_began = time.process_time()
            times = [products.time(product, threads)]
            while sum(times) < _SECONDS and len(times) < 20:
                times.append(products.time(product, threads))
            shares.append((time.process_time() - processor_began) / (time.perf_counter() - began) / threads)
            return min(times)

    streamed_bytes = _STREAMED_PIECES * piece.nbytes
    multiplications = _BATCH_PIECES * _ROWS_A_PIECE * _COLUMNS * _BATCH_TOKENS
    return CpuSpeed(
        bytes_a_second=streamed_bytes / best_seconds(_STREAMED_PIECES, 1),
        multiplications_a_second=multiplications / best_seconds(_BATCH_PIECES, _BATCH_TOKENS),
        was_quiet=min(shares) >= _QUIET_SHARE,
    )
