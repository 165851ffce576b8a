"""Defaults that follow the model and the machine."""

import shutil
from pathlib import Path
from typing import Any

_KV_BYTES = {"f32": 4.0, "f16": 2.0, "q8_0": 34 / 32, "q4_0": 18 / 32}
_LONGEST_DEFAULT = 65536
_SHORTEST_DEFAULT = 2048
GIB = 1 << 30


def model_value(metadata: dict[str, Any], key: str, default: Any = 0) -> Any:
    return metadata.get(f"{metadata.get('general.architecture')}.{key}", default)


def head_sizes(metadata: dict[str, Any]) -> list[int]:
    """Of a key and of a value."""
    heads = model_value(metadata, "attention.head_count")
    most_heads = max(heads, default=0) if isinstance(heads, list) else heads
    usual = model_value(metadata, "embedding_length") // most_heads if most_heads else 0
    return [model_value(metadata, f"attention.{part}_length", usual) for part in ("key", "value")]


def kv_bytes_per_token(metadata: dict[str, Any], kv_type: str) -> int:
    """Of the layers that keep every token. Where the file does not say which those are, all are counted."""

    def over_layers(value: int | list[int]) -> list[int]:
        return value if isinstance(value, list) else [value] * model_value(metadata, "block_count")

    heads = model_value(metadata, "attention.head_count")
    layers = over_layers(model_value(metadata, "attention.head_count_kv", heads))
    layers = layers[: len(layers) - model_value(metadata, "attention.shared_kv_layers")]
    slides = model_value(metadata, "attention.sliding_window_pattern")
    if isinstance(slides, list):
        layers = [count for count, sliding in zip(layers, slides, strict=False) if not sliding]
    kv_heads = sum(layers) / (model_value(metadata, "full_attention_interval") or 1)
    return int(kv_heads * sum(head_sizes(metadata)) * _KV_BYTES[kv_type])


def default_context(metadata: dict[str, Any], kv_type: str, spare_memory: int) -> int:
    """What the model was trained for, within half of the memory that its weights leave."""
    trained = model_value(metadata, "context_length") or _SHORTEST_DEFAULT
    affordable = spare_memory // 2 // max(1, kv_bytes_per_token(metadata, kv_type))
    return int(min(trained, _LONGEST_DEFAULT, max(_SHORTEST_DEFAULT, affordable // 1024 * 1024)))


def default_ram_cache(spare_memory: int) -> int:
    return max(0, min(8 * GIB, spare_memory // 4))


def default_disk_cache(folder: Path) -> int:
    held = sum(path.stat().st_size for path in folder.glob("*.kv"))
    return min(20 * GIB, (shutil.disk_usage(folder.parent).free + held) // 10)
