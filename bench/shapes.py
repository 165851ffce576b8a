"""Random-weight GGUFs with a few layers of a real model's shape, stored as Q4_K_M. For timing only."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Shape:
    architecture: str
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_sizes: tuple[int, ...]  # Of each layer that is kept.
    vocabulary: int  # Cut in step with the layers, so that the output keeps its share of a step.
    window: int = 0  # Of every layer but the last.


SHAPES = {
    "gemma-4-e2b": Shape("gemma4", 1536, 6144, 8, 1, (256, 256, 256, 256, 512), 37376, window=512),
    "qwen3-4b": Shape("qwen3", 2560, 9728, 32, 8, (128, 128), 8448),
    "llama-3.2-1b": Shape("llama", 2048, 8192, 32, 8, (64, 64), 16128),
}


def write(shape: Shape, path: Path) -> None:
    writer, random = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(0)
    width, layers = shape.width, len(shape.head_sizes)
    writer.add_block_count(layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_sizes[-1])
    writer.add_value_length(shape.head_sizes[-1])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")

    def matrix(name: str, rows: int, columns: int, kind: Type = Type.Q4_K) -> None:
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (rows, columns // size, block_bytes), np.uint8)
        # Random bytes would make some scales infinite.
        if kind == Type.Q4_K:
            blocks[..., :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
        else:
            blocks[..., -2:] = np.array([2e-5], np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    def ones(size: int, *names: str, value: float = 1.0) -> None:
        for name in names:
            writer.add_tensor(f"{name}.weight", np.full(size, value, np.float32))

    matrix("token_embd", shape.vocabulary, width, Type.Q6_K)
    ones(width, "output_norm")
    if shape.window:
        writer.add_sliding_window(shape.window)
        writer.add_array("gemma4.attention.sliding_window_pattern", [True] * (layers - 1) + [False])
        writer.add_uint32("gemma4.attention.key_length_swa", shape.head_sizes[0])
        writer.add_uint32("gemma4.attention.value_length_swa", shape.head_sizes[0])
        writer.add_uint32("gemma4.rope.dimension_count_swa", shape.head_sizes[0])
        writer.add_uint32("gemma4.embedding_length_per_layer_input", 0)
        ones(shape.head_sizes[-1] // 2, "rope_freqs")
    for number, head in enumerate(shape.head_sizes):
        layer, finer = f"blk.{number}", Type.Q6_K if number % 2 else Type.Q4_K
        ones(width, f"{layer}.attn_norm", f"{layer}.ffn_norm")
        if shape.architecture != "llama":
            ones(head, f"{layer}.attn_q_norm", f"{layer}.attn_k_norm", value=0.3 if shape.window else 1.0)
        if shape.window:
            ones(width, f"{layer}.post_attention_norm", f"{layer}.post_ffw_norm")
        matrix(f"{layer}.attn_q", shape.heads * head, width)
        matrix(f"{layer}.attn_k", shape.kv_heads * head, width)
        matrix(f"{layer}.attn_v", shape.kv_heads * head, width, finer)
        matrix(f"{layer}.attn_output", width, shape.heads * head)
        matrix(f"{layer}.ffn_gate", shape.feed_forward, width)
        matrix(f"{layer}.ffn_up", shape.feed_forward, width)
        matrix(f"{layer}.ffn_down", width, shape.feed_forward, finer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
