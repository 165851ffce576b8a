"""A small case for each kernel, on which it must agree with llama.cpp's before it is used."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hearthd.runtime.llama.kernels.graph import BF16, F16, F32, I32, Q8_0, Graph, type_name


def cases(graph: Graph, formats: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Each case's name, and the tensor that is its result."""

    def floats(*shape: int, scale: float = 1.0) -> int:
        return graph.tensor(_noise(*shape) * scale)

    keys = 160
    heads = 4
    for rows, kind, cap in ((1, F16, 0.0), (2, Q8_0, 5.0), (20, F16, 0.0)):
        k = graph.tensor(_noise(2, keys, 64) * 2, kind)
        v = graph.tensor(_noise(2, keys, 64) * -1, kind)
        mask = graph.tensor(np.where(np.tri(rows, keys, keys - rows - 3), 0, -np.inf), F16)
        cells = graph.tensor(np.arange(keys)[::-1], I32)
        yield "attention", graph.attention(floats(heads, rows, 64), k, v, mask, cells, floats(heads), cap)

    activations = floats(5, 512)
    for kind in (*formats, F32, F16, BF16):
        weights = graph.tensor(_noise(32, 512), kind)
        yield f"{type_name(kind)} product", graph.operation("mul_mat", weights, activations)
    experts = graph.tensor(_noise(3, 32, 64), Q8_0)
    chosen = graph.tensor(np.arange(10).reshape(5, 2) % 3, I32)
    yield "product of experts", graph.operation("mul_mat_id", experts, floats(5, 1, 64), chosen)

    gate = floats(2, 64, scale=4)
    up = floats(1, 2, 64, scale=4)
    yield "RMS norm", graph.operation("rms_norm", gate, 0.5)
    yield "scaling", graph.operation("mul", floats(3, 2, 64), floats(3, 1, 1))
    for name in ("tanh", "sigmoid", "gelu", "silu", "geglu", "swiglu_swapped"):
        yield name, graph.operation(name, gate)
    yield "swiglu_oai", graph.operation("swiglu_oai", gate, up, 1.7, 3.0)

    added = graph.operation("transpose", floats(2, 19, 32))
    yield "concatenation", graph.operation("concat", floats(2, 32, 3), added, 0)
    yield "convolution", graph.operation("ssm_conv", floats(2, 32, 6), floats(32, 4))
    q = floats(2, 3, 1, 32)
    k = floats(2, 3, 1, 32, scale=-0.2)
    v = floats(2, 3, 2, 32)
    decay = floats(2, 3, 2, 1, scale=0.3)
    beta = floats(2, 3, 2, 1)
    state = floats(2, 2, 32, 32)
    yield "gated delta net", graph.operation("gated_delta_net", q, k, v, decay, beta, state, 2)


def _noise(*shape: int) -> NDArray[np.float32]:
    # Not numpy's random module, which takes megabytes to import.
    return np.sin(np.arange(np.prod(shape)) ** 2 + len(shape)).astype(np.float32).reshape(shape)
