"""Twins of popular models: their layers, formats, vocabulary and template, with random weights.

A twin takes as long as the real model to read and write a token, so it stands in where that cannot be
downloaded. What it writes is a stream of unrelated words.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from bench.twin_writer import PRESETS, TwinWriter
from hearthd.errors import HearthError
from hearthd.models.files import digest
from scripts import native

PREFIX = "twin:"


def _gemma_4_e2b(twin: TwinWriter) -> None:
    """35 layers, of which four in five have a sliding window and the last 20 use earlier layers' keys."""
    width, per_layer, inner = 1536, 256, [6144] * 15 + [12288] * 20
    twin.vocabulary("gemma-4", twin.template("google-gemma-4-31B-it"))
    twin.describe(len(inner), width, inner, heads=8, kv_heads=1, head=512)
    twin.values(
        {
            "attention.sliding_window": 512,
            "attention.sliding_window_pattern": [layer % 5 != 4 for layer in range(len(inner))],
            "attention.key_length_swa": 256,
            "attention.value_length_swa": 256,
            "attention.shared_kv_layers": 20,
            "rope.dimension_count_swa": 256,
            "embedding_length_per_layer_input": per_layer,
            "final_logit_softcapping": 30.0,
        }
    )
    # The default model's Q4_0 file keeps this at Q8_0.
    twin.output("token_embd", Type.Q8_0 if twin.preset == "Q4_0" else None)
    twin.matrix("per_layer_token_embd", twin.tokens, len(inner) * per_layer)
    twin.matrix("per_layer_model_proj", len(inner) * per_layer, width, Type.BF16)
    twin.constant(per_layer, "per_layer_proj_norm", "rope_freqs")
    for layer, size in enumerate(inner):
        at = f"blk.{layer}"
        twin.constant(width, *(f"{at}.{name}_norm" for name in ("attn", "post_attention", "ffn", "post")))
        # If the embedding or attention's average outweighed this, the twin would repeat one token.
        twin.constant(width, f"{at}.post_ffw_norm", value=8.0)
        twin.constant(1, f"{at}.layer_output_scale")
        twin.attention(layer, head=512 if layer % 5 == 4 else 256, norm=0.3)
        twin.feed_forward(layer, size)
        twin.matrix(f"{at}.inp_gate", per_layer, width)
        twin.matrix(f"{at}.proj", width, per_layer)


def _gemma_4_e2b_head(twin: TwinWriter) -> None:
    """Four narrow layers that attend to the model's keys. Its sizes are a guess: no real file was seen."""
    width, inner, model_width = 256, 2048, 1536
    twin.vocabulary("gemma-4", twin.template("google-gemma-4-31B-it"))
    twin.describe(4, width, inner, heads=4, kv_heads=1, head=512)
    sliding = {
        f"{key}_swa": 256
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
    }
    twin.values(sliding | {"embedding_length_out": model_width, "nextn_predict_layers": 4})
    twin.values({"attention.sliding_window": 512, "attention.sliding_window_pattern": [True] * 3 + [False]})
    twin.output("token_embd", Type.Q8_0 if twin.preset == "Q4_0" else None)
    twin.matrix("nextn.pre_projection", width, 2 * model_width)
    twin.matrix("nextn.post_projection", model_width, width)
    twin.constant(256, "rope_freqs")
    for layer in range(4):
        at, head = f"blk.{layer}", 512 if layer == 3 else 256
        twin.constant(width, *(f"{at}.{name}_norm" for name in ("attn", "post_attention", "ffn", "post_ffw")))
        twin.constant(head, f"{at}.attn_q_norm", value=0.3)
        twin.constant(1, f"{at}.layer_output_scale")
        twin.matrix(f"{at}.attn_q", 4 * head, width)
        twin.matrix(f"{at}.attn_output", width, 4 * head)
        twin.feed_forward(layer, inner)


def _qwen_3_5_2b(twin: TwinWriter, *, head: bool = False) -> None:
    """24 layers, of which three in four are recurrent. Its head is one more."""
    width, inner, heads, state = 2048, 6144, 16, 128
    twin.vocabulary("qwen35", twin.template("Qwen3.5-4B"), size=248320)
    twin.describe(24 + head, width, inner, heads=8, kv_heads=2, head=256)
    twin.values(
        {
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": heads * state,
            "ssm.state_size": state,
            "ssm.time_step_rank": heads,
            "ssm.group_count": heads,
        }
    )
    twin.output("token_embd")
    if head:
        twin.values({"nextn_predict_layers": 1})
        twin.matrix("blk.24.nextn.eh_proj", width, 2 * width)
        twin.constant(width, "blk.24.nextn.enorm", "blk.24.nextn.hnorm")
    for layer in range(24 + head):
        at = f"blk.{layer}"
        twin.constant(width, f"{at}.attn_norm", f"{at}.post_attention_norm")
        twin.feed_forward(layer, inner)
        if layer % 4 == 3 or layer == 24:
            twin.attention(layer, head=256, norm=1.0, gated=True)
            continue
        twin.matrix(f"{at}.attn_qkv", 3 * heads * state, width, PRESETS[twin.preset].joint)
        twin.matrix(f"{at}.attn_gate", heads * state, width)
        twin.matrix(f"{at}.ssm_out", width, heads * state)
        twin.matrix(f"{at}.ssm_beta", heads, width)
        twin.matrix(f"{at}.ssm_alpha", heads, width)
        twin.noise(f"{at}.ssm_conv1d", 3 * heads * state, 4)
        twin.constant(heads, f"{at}.ssm_a", f"{at}.ssm_dt.bias", value=-0.5)
        twin.constant(state, f"{at}.ssm_norm")


def _qwen_3_30b_a3b(twin: TwinWriter) -> None:
    """8 of its 48 layers. The output matrix is whole, so it takes a larger share of a step than it should."""
    width, experts, inner = 2048, 128, 768
    twin.vocabulary("qwen2", twin.template("Qwen-Qwen3-0.6B"), added=("<think>", "</think>"))
    twin.describe(8, width, 6144, heads=32, kv_heads=4, head=128)
    twin.values({"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": inner})
    twin.matrix("token_embd", twin.tokens, width, scale=width**0.5)
    twin.output("output")
    for layer in range(8):
        twin.constant(width, f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm")
        twin.noise(f"blk.{layer}.ffn_gate_inp", experts, width)
        twin.attention(layer, head=128, norm=2.0)
        twin.feed_forward(layer, inner, experts)


def _gpt_oss_20b(twin: TwinWriter) -> None:
    """4 of its 24 layers, and the whole output matrix.

    It has Qwen's vocabulary, padded to its own size, because llama.cpp's source lacks its own. It has Qwen's
    template too, because random weights cannot write the header that gpt-oss puts before an answer.
    """
    width, experts, heads, kv_heads, head = 2880, 32, 64, 8, 64
    twin.vocabulary("qwen2", twin.template("Qwen-Qwen2.5-7B-Instruct"), size=201088)
    twin.describe(4, width, width, heads=heads, kv_heads=kv_heads, head=head)
    twin.values(
        {
            "expert_count": experts,
            "expert_used_count": 4,
            "expert_feed_forward_length": width,
            "attention.sliding_window": 128,
        }
    )
    twin.matrix("token_embd", twin.tokens, width, scale=width**0.5)
    twin.output("output")
    for layer in range(4):
        at = f"blk.{layer}"
        twin.constant(width, f"{at}.attn_norm", f"{at}.post_attention_norm")
        twin.constant(heads, f"{at}.attn_sinks")
        twin.noise(f"{at}.ffn_gate_inp", experts, width)
        twin.attention(layer, head=head)
        twin.feed_forward(layer, width, experts)
        biases: dict[str, tuple[int, ...]] = {
            "attn_q": (heads * head,),
            "attn_k": (kv_heads * head,),
            "attn_v": (kv_heads * head,),
            "attn_output": (width,),
            "ffn_gate_inp": (experts,),
        } | {f"ffn_{part}_exps": (experts, width) for part in ("gate", "up", "down")}
        for name, shape in biases.items():
            twin.constant(shape, f"{at}.{name}.bias", value=0.0)


@dataclass(frozen=True)
class Twin:
    architecture: str
    preset: str  # The one that most people download.
    build: Callable[[TwinWriter], None]


TWINS = {
    "gemma-4-e2b": Twin("gemma4", "Q4_0", _gemma_4_e2b),
    "qwen3.5-2b": Twin("qwen35", "Q4_K_M", _qwen_3_5_2b),
    "gemma-4-e2b-head": Twin("gemma4-assistant", "Q4_0", _gemma_4_e2b_head),
    "qwen3.5-2b-with-head": Twin("qwen35", "Q4_K_M", partial(_qwen_3_5_2b, head=True)),
    "qwen3-30b-a3b": Twin("qwen3moe", "Q4_K_M", _qwen_3_30b_a3b),
    "gpt-oss-20b": Twin("gpt-oss", "MXFP4", _gpt_oss_20b),
}


def find_twin(model: str) -> Path:
    """`model` is twin:NAME or twin:NAME:PRESET. The file is written again when this code changes."""
    name, _, preset = model.removeprefix(PREFIX).partition(":")
    if name not in TWINS:
        raise HearthError(f"There is no twin of {name}. Choose from {', '.join(TWINS)}.")
    twin = TWINS[name]
    if (preset := preset.upper() or twin.preset) not in PRESETS:
        raise HearthError(f"A twin cannot be stored as {preset}. Choose from {', '.join(PRESETS)}.")
    recipe = digest([path.read_text() for path in sorted(Path(__file__).parent.glob("twin*.py"))])
    path = native.build_home() / "twins" / recipe[:8] / f"{name}-twin-{preset}.gguf"
    if not path.exists():
        for outdated in path.parent.parent.glob(f"*/{path.name}"):
            outdated.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Writing {path.name}, once.", file=sys.stderr)
        writer = TwinWriter(twin.architecture, preset)
        twin.build(writer)
        writer.write(path)
    return path


if __name__ == "__main__":
    try:
        print(find_twin(sys.argv[1] if len(sys.argv) > 1 else next(iter(TWINS))))
    except HearthError as error:
        sys.exit(str(error))
