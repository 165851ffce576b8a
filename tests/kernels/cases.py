"""Random operations for driver.cpp, each with its result in float64."""

import struct
from dataclasses import dataclass

import gguf
import numpy as np

from hearthd.runtime.llama.kernels.graph import F16, F32, I32, Q4_K, Q6_K, Q8_0, Graph, encode

MUL_MAT, FLASH_ATTN_EXT = 28, 71
ABSENT = bytes(80)


@dataclass
class Case:
    about: str
    request: bytes
    expected: np.ndarray


def pack(kind, data, width, order=None):
    """`data` is in memory order. `order` permutes its dimensions into a view, as llama.cpp does for heads."""
    data = np.ascontiguousarray(data).view(np.uint8)
    view = data.reshape((1,) * (4 - data.ndim) + data.shape).transpose(order or (0, 1, 2, 3))
    item = 4 if kind in (F32, I32) else 2
    sizes = (width, *view.shape[2::-1], item, *view.strides[2::-1])
    return struct.pack("10q", kind, data.nbytes, *sizes) + data.tobytes()


def stored(values, kind):
    """The bytes, and the numbers that they stand for."""
    data = encode(values.astype(np.float32), kind)
    return data, gguf.dequantize(data, gguf.GGMLQuantizationType(kind)).astype(np.float64)


def request(operation, threads, parameters, sources, expected):
    """The result starts as NaN, so whatever is left unwritten shows."""
    result = pack(F32, np.full(expected.shape, np.nan, np.float32), expected.shape[-1])
    return (
        struct.pack("2i3f", operation, threads, *parameters)
        + b"".join([*sources, *[ABSENT] * 6][:6])
        + result
    )


def random_mask(rng, slices, rows, keys):
    style = rng.choice(["causal", "window", "sequences", "scattered", "biased"])
    position = np.arange(keys) - (keys - rows + np.arange(rows) - rng.integers(0, keys // 2 + 1))[:, None]
    seen = np.broadcast_to(position <= 0, (slices, rows, keys))
    if style == "window":
        seen = seen & (position > -rng.integers(1, keys + 1))
    if style == "sequences":
        seen = seen & (np.sort(rng.integers(0, 3, rows))[:, None] == np.sort(rng.integers(0, 3, keys)))
    if style == "scattered":
        seen = rng.random(seen.shape) < rng.choice([0.002, 0.5])
    bias = rng.normal(0, 2, seen.shape) if style == "biased" else 0
    return style, np.where(seen, bias, -np.inf).astype(np.float16)


def attention_case(seed, largest=30_000_000):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kinds = pick(F16, F16, Q8_0), pick(F16, F16, Q8_0)
    dk, dv = (pick(32, 64, 64, 96, 128, 256, 512, *([80] if kind == F16 else [])) for kind in kinds)
    kv_heads, group, slices = pick(1, 1, 2, 5), pick(1, 2, 3, 4, 7, 8), pick(1, 1, 1, 3)
    rows, keys = pick(1, 1, 2, 3, 5, 17, 70, 200), pick(1, 37, 64, 256, 700, 4096, 16384)
    heads, threads, cap = kv_heads * group, pick(1, 2, 3, 16), pick(0, 0, 30.0)
    keys = max(1, min(keys, largest // (slices * heads * (rows + 8) * (dk + dv))))
    listed, scale = pick(True, True, False), pick(1, 6) / np.sqrt(dk)
    streams, pool = (1, keys + 9) if listed else (slices, keys)

    q = rng.normal(0, 1, (slices, rows, heads, dk)).astype(np.float32)
    (k_data, k), (v_data, v) = (
        stored(rng.normal(0, 1, (streams, pool, kv_heads, size)), kind)
        for size, kind in zip((dk, dv), kinds, strict=True)
    )
    style, mask = random_mask(rng, slices, rows, keys)
    cells = np.array([rng.permutation(pool)[:keys] for _ in range(slices)], np.int32)
    if listed:
        cells[:, keys - keys // 8 :], mask[..., keys - keys // 8 :] = -1, -np.inf
        k, v = k[0][cells], v[0][cells]
    # Cells that nothing sees may hold anything.
    for stream in range(streams):
        seen = np.isfinite(mask).any(1)
        used = cells[seen] if listed else np.flatnonzero(seen[stream])
        for data in (k_data, v_data):
            data[stream, np.setdiff1d(np.arange(pool), used)] = 0xFF
    sinks = rng.normal(0, 3, heads).astype(np.float32) if pick(True, False) else None

    scores = scale * q.transpose(0, 2, 1, 3) @ np.repeat(k, group, 2).transpose(0, 2, 3, 1)
    scores = (cap * np.tanh(scores / cap) if cap else scores) + mask[:, None]
    weights = np.exp(scores)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    expected = weights / np.where(total == 0, 1, total) @ np.repeat(v, group, 2).transpose(0, 2, 1, 3)
    expected = expected.transpose(0, 2, 1, 3)

    by_head = (0, 2, 1, 3)
    sources = [
        pack(F32, q, dk, by_head),
        pack(kinds[0], k_data, dk, by_head),
        pack(kinds[1], v_data, dv, by_head),
        pack(F16, mask[:, None], keys),
        ABSENT if sinks is None else pack(F32, sinks, heads),
        pack(I32, cells, keys) if listed else ABSENT,
    ]
    about = f"{seed=} {kinds=} {dk=} {dv=} {kv_heads=} {group=} {slices=} {rows=} {keys=} {threads=} {style}"
    return Case(about, request(FLASH_ATTN_EXT, threads, (scale, 0, cap), sources, expected), expected)


def product_case(seed):
    """The activations are whole multiples of their scale, so rounding them to bytes loses nothing."""
    rng = np.random.default_rng(seed)
    kind, threads = (Q8_0, Q4_K, Q6_K)[seed % 3], rng.choice([1, 2, 3, 16])
    columns = rng.choice([32, 960, 2048] if kind == Q8_0 else [256, 1536])
    rows, tokens = rng.choice([16, 48, 320]), rng.choice([1, 2, 3, 4, 7, 16, 40, 131])
    values = (rng.normal(0, 1, (rows, columns)) + rng.normal(0, 1, (rows, 1))).astype(np.float32)
    data, weights = stored(values, kind)
    if kind == Q4_K:
        with Graph() as graph:
            data = np.frombuffer(graph.contents(graph.repacked(values, kind)), np.uint8).reshape(data.shape)
    groups = rng.integers(-127, 128, (tokens, columns // 32, 32))
    groups[..., rng.integers(32)] = rng.choice([-127, 127])
    groups[:, 1::5] = 127  # The largest sums, which must not saturate.
    scales = rng.choice([0, 2**-9, 2**-7], (tokens, columns // 32, 1))
    activations = (groups * scales).reshape(tokens, columns).astype(np.float32)
    expected = activations @ weights.T
    sources = [pack(kind, data, columns), pack(F32, activations, columns)]
    about = f"{seed=} {kind=} {rows=} {columns=} {tokens=} {threads=}"
    return Case(about, request(MUL_MAT, threads, (0, 0, 0), sources, expected), expected)
