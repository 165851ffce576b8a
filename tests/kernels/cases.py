"""Random operations for driver.cpp, each with its result in float64."""

import re
import struct
from dataclasses import dataclass

import gguf
import numpy as np

from hearthd.runtime.llama.kernels import build
from hearthd.runtime.llama.kernels.graph import F16, F32, I32, Q8_0, encode

ABSENT = bytes(80)


def enumeration(file, name):
    """The members of a C++ enum in the kernels' source."""
    body = re.search(rf"enum {name} : int32_t {{(.*?)}}", (build.SOURCES / file).read_text(), re.S)[1]
    return {member: int(number) for member, number in re.findall(r"(\w+) = (\d+)", body)}


TYPES, OPERATIONS = enumeration("tensor.h", "Type"), enumeration("tensor.h", "Operation")
UNARY, GATED = enumeration("rowwise.h", "Unary"), enumeration("rowwise.h", "Gated")
FLOAT_TYPES = ("F32", "F16", "BF16")
FORMATS = [name for name in TYPES if name not in FLOAT_TYPES]


@dataclass
class Case:
    about: str
    request: bytes
    expected: np.ndarray


def pack(kind, data, width, order=None):
    """`data` is in memory order. `order` permutes its dimensions into a view, as llama.cpp does for heads."""
    data = np.ascontiguousarray(data)
    view = data.reshape((1,) * (4 - data.ndim) + data.shape).transpose(order or (0, 1, 2, 3))
    sizes = (width, *view.shape[2::-1], *view.strides[::-1])
    return struct.pack("10q", kind, data.nbytes, *sizes) + data.tobytes()


def floats(data):
    return pack(F32, data.astype(np.float32), data.shape[-1])


def noise(rng, *shape, deviation=1.0):
    """Numbers that float32 holds exactly."""
    return rng.normal(0, deviation, shape).astype(np.float32).astype(np.float64)


def stored(values, kind):
    """The bytes, and the numbers that they stand for."""
    data = encode(values.astype(np.float32), kind)
    return data, gguf.dequantize(data, gguf.GGMLQuantizationType(kind)).astype(np.float64)


def request(operation, threads, parameters, sources, expected):
    """The result starts as NaN, so whatever is left unwritten shows."""
    head = [OPERATIONS[operation], int(threads), *[*parameters, 0, 0, 0, 0][:4]]
    packed = [struct.pack("f" if isinstance(value, float) else "i", value) for value in head]
    return b"".join([*packed, *[*sources, *[ABSENT] * 6][:6], floats(np.full(expected.shape, np.nan))])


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
    return Case(about, request("FLASH_ATTN_EXT", threads, (scale, 0, cap), sources, expected), expected)


def whole_activations(rng, *shape):
    """Whole multiples of their scale, so that rounding them to bytes loses nothing."""
    groups = rng.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 32))
    groups[..., rng.integers(32)] = rng.choice([-127, 127])
    groups[..., 1::5, :] = rng.choice([-127, 127])  # The largest sums, which must not saturate.
    return (groups * rng.choice([0, 2**-9, 2**-7], (*groups.shape[:-1], 1))).reshape(shape)


def random_weights(rng, name, *rows):
    """The packed tensor and its numbers. Some are random bytes, since a quantizer avoids the extremes."""
    kind = TYPES[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    columns = rng.choice([32, 96, 960] if size == 32 else [256, 768])
    data = encode((noise(rng, *rows, columns) + noise(rng, *rows, 1)).astype(np.float32), kind)
    blocks = data.reshape(-1, block_bytes)
    wild = rng.integers(0, 256, blocks.shape, np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(wild, gguf.GGMLQuantizationType(kind))).max(1)
    blocks[largest < 20] = wild[largest < 20]
    weights = gguf.dequantize(data, gguf.GGMLQuantizationType(kind)).astype(np.float64)
    return pack(kind, data, columns), weights


def product_case(name, seed):
    rng = np.random.default_rng([TYPES[name], seed])
    threads, rows = rng.choice([1, 2, 3, 16]), rng.choice([16, 40, 75, 160])
    tokens = (1, 2, 3, 4, 5, 6, 7, 8, 19, 131)[seed % 10]
    packed, weights = random_weights(rng, name, rows)
    activations = whole_activations(rng, tokens, weights.shape[-1])
    expected = activations @ weights.T
    about = f"{name} {seed=} {weights.shape=} {tokens=} {threads=}"
    return Case(about, request("MUL_MAT", threads, (), [packed, floats(activations)], expected), expected)


def float_product_case(name, seed):
    rng = np.random.default_rng([TYPES[name], seed])
    threads, rows, columns = rng.choice([1, 2, 3, 16]), rng.choice([4, 40, 76]), rng.choice([32, 96, 960])
    tokens = (1, 2, 3, 4, 5, 6, 7, 19)[seed % 8]
    data, weights = stored(noise(rng, rows, columns), TYPES[name])
    activations = whole_activations(rng, tokens, columns)  # BF16 holds them exactly.
    expected = activations @ weights.T
    elements = data.view(np.uint32 if name == "F32" else np.uint16)
    sources = [pack(TYPES[name], elements, columns), floats(activations)]
    about = f"{name} {seed=} {weights.shape=} {tokens=} {threads=}"
    return Case(about, request("MUL_MAT", threads, (), sources, expected), expected)


def experts_case(seed):
    rng = np.random.default_rng(seed)
    name, threads = FORMATS[seed % len(FORMATS)], rng.choice([1, 2, 3, 16])
    experts, used, tokens = rng.choice([4, 9]), rng.choice([1, 2, 4]), rng.choice([1, 4, 30, 150])
    packed, weights = random_weights(rng, name, experts, rng.choice([16, 40]))
    # The down projection has activations for each expert, and the others share them.
    activations = whole_activations(rng, tokens, rng.choice([1, used]), weights.shape[-1])
    chosen = np.array([rng.permutation(experts)[:used] for _ in range(tokens)], np.int32)
    chosen[rng.random(chosen.shape) < rng.choice([0, 0, 0.2, 1])] = -1
    expected = (weights[chosen] @ activations[..., None])[..., 0] * (chosen >= 0)[..., None]
    sources = [packed, floats(activations), pack(I32, chosen, used)]
    about = f"{name} {seed=} {weights.shape=} {used=} {tokens=} {threads=}"
    return Case(about, request("MUL_MAT_ID", threads, (), sources, expected), expected)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {"TANH": np.tanh, "SIGMOID": sigmoid, "GELU": gelu, "SILU": lambda x: x * sigmoid(x)}
ALPHA, LIMIT = 1.702, 7.0
GATES = {
    "GEGLU": lambda x, y: gelu(x) * y,
    "SWIGLU": lambda x, y: x * sigmoid(x) * y,
    "SWIGLU_OAI": lambda x, y: (
        np.minimum(x, LIMIT) * sigmoid(ALPHA * np.minimum(x, LIMIT)) * (np.clip(y, -LIMIT, LIMIT) + 1)
    ),
}


def rowwise_cases(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 5]), rng.choice([16, 48, 1536]))
    threads, deviation = rng.choice([1, 2, 3, 16]), rng.choice([0.01, 3, 200])
    x, y = noise(rng, *shape, deviation=deviation), noise(rng, *shape, deviation=5)

    def case(name, operation, parameters, sources, expected):
        about = f"{name} {seed=} {shape=} {threads=}"
        return Case(about, request(operation, threads, parameters, map(floats, sources), expected), expected)

    yield case("norm", "RMS_NORM", [1e-4], [x], x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-4))
    factors = noise(rng, *(rng.choice([1, size]) for size in shape[:3]), 1)
    yield case("scaling", "MUL", [], [x, factors], x * factors)
    for name, kind in UNARY.items():
        yield case(name, "UNARY", [kind], [x], ACTIVATIONS[name](x))
    for name, kind in GATED.items():
        for swapped, sources in enumerate([[np.concat([x, y], -1)], [np.concat([y, x], -1)], [x, y]]):
            yield case(name, "GLU", [kind, swapped % 2, ALPHA, LIMIT], sources, GATES[name](x, y))


def delta_net_case(seed):
    rng = np.random.default_rng(seed)
    size, key_heads, sequences = rng.choice([16, 48, 128]), rng.choice([1, 2]), rng.choice([1, 3])
    heads, tokens, threads = (
        key_heads * rng.choice([1, 2]),
        rng.choice([1, 2, 33, 70]),
        rng.choice([1, 2, 16]),
    )
    kept = int(min(tokens, rng.choice([1, 1, 3])))
    q, k = (noise(rng, sequences, tokens, key_heads, size, deviation=size**-0.5) for _ in range(2))
    v, first = noise(rng, sequences, tokens, heads, size), noise(rng, sequences, heads, size, size)
    decay = -np.abs(noise(rng, sequences, tokens, heads, 1, deviation=0.3))
    beta = np.minimum(np.abs(noise(rng, sequences, tokens, heads, 1, deviation=0.5)), 1)

    states, outputs = [first], []
    for t in range(tokens):
        query, key = (each[:, t, np.arange(heads) % key_heads, None] for each in (q, k))
        state = states[-1] * np.exp(decay[:, t, :, None])
        states.append(state + ((v[:, t] - (state * key).sum(-1)) * beta[:, t])[..., None] * key)
        outputs.append((states[-1] * query).sum(-1) / np.sqrt(size))
    expected = np.concat([np.stack(outputs, 1).ravel(), np.ravel(states[: -kept - 1 : -1])])

    sources = map(floats, (q, k, v, decay, beta, first))
    about = f"{seed=} {size=} {heads=} {key_heads=} {sequences=} {tokens=} {kept=} {threads=}"
    return Case(about, request("GATED_DELTA_NET", threads, [kept], sources, expected), expected)


def convolution_cases(seed):
    rng = np.random.default_rng(seed)
    sequences, channels, tokens = rng.choice([1, 3]), rng.choice([16, 80]), rng.choice([1, 2, 16, 37])
    earlier, added = noise(rng, sequences, channels, 3), noise(rng, sequences, tokens, channels)
    taps, threads = noise(rng, channels, 4), rng.choice([1, 2, 16])
    about = f"{seed=} {sequences=} {channels=} {tokens=} {threads=}"

    joined = np.concat([earlier, added.transpose(0, 2, 1)], -1)
    sources = [floats(earlier), pack(F32, added.astype(np.float32), tokens, (0, 1, 3, 2))]
    yield Case(f"concat {about}", request("CONCAT", threads, [], sources, joined), joined)
    expected = np.stack([(joined[..., t : t + 4] * taps).sum(-1) for t in range(tokens)], 1)
    sources = [floats(joined), floats(taps)]
    yield Case(f"convolution {about}", request("SSM_CONV", threads, [], sources, expected), expected)
