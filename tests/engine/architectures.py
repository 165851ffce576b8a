"""Tiny random gemma4 (shared KV layers, per-layer embeddings) and qwen35 (M-RoPE, gated delta net)."""

from pathlib import Path

import gguf
import numpy as np

from tests.tiny_models import CHATML, HEAD, HEADS, VOCAB_SIZE, WIDTH, WINDOW, _vocabulary, _Weights

PER_LAYER, STATE = 8, 16


def write_architecture(arch, path):
    writer, weights = gguf.GGUFWriter(path, arch), _Weights(0)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    _vocabulary(writer, CHATML)
    base = weights.model("sliding" if arch == "gemma4" else "attention")
    tensors = {name: values for name, values in base.items() if not name.startswith("blk.")}
    layers = _gemma4(writer, weights, tensors) if arch == "gemma4" else _qwen35(writer, weights)
    writer.add_block_count(len(layers))
    for number, parts in enumerate(layers):
        parts["attn_norm.weight"] = np.ones(WIDTH)
        tensors |= {f"blk.{number}.{name}": values for name, values in parts.items()}
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _gemma4(writer, weights, tensors):
    slides = [True, False, True, False]  # The last two read the first two's keys and values.
    writer.add_array("gemma4.attention.sliding_window_pattern", slides)
    for key, value in {
        "attention.sliding_window": WINDOW,
        "attention.shared_kv_layers": 2,
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
        "embedding_length_per_layer_input": PER_LAYER,
    }.items():
        writer.add_uint32(f"gemma4.{key}", value)
    tensors["rope_freqs.weight"] = np.ones(HEAD // 2)
    tensors["per_layer_token_embd.weight"] = weights.matrix(VOCAB_SIZE, PER_LAYER * len(slides))
    tensors["per_layer_model_proj.weight"] = weights.reader(PER_LAYER * len(slides))
    tensors["per_layer_proj_norm.weight"] = np.ones(PER_LAYER)
    layers = []
    for number in range(len(slides)):
        parts = weights.attention("sliding") | weights.feed_forward()
        parts["attn_q_norm.weight"] = parts["attn_q_norm.weight"] / np.sqrt(HEAD)  # It does not scale.
        if number >= 2:
            del parts["attn_k.weight"], parts["attn_v.weight"], parts["attn_k_norm.weight"]
        parts["inp_gate.weight"] = weights.reader(PER_LAYER)
        parts["proj.weight"] = weights.adder(PER_LAYER)
        parts["post_norm.weight"] = np.full(WIDTH, 0.3)
        layers.append(parts)
    return layers


def _qwen35(writer, weights):
    writer.add_array("qwen35.rope.dimension_sections", [3, 3, 2, 0])
    for key, value in {
        "rope.dimension_count": 16,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * STATE,
        "ssm.state_size": STATE,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 1,
        "full_attention_interval": 2,
    }.items():
        writer.add_uint32(f"qwen35.{key}", value)
    delta = {
        "attn_qkv.weight": weights.reader(4 * STATE),
        "attn_gate.weight": weights.reader(2 * STATE),
        "ssm_conv1d.weight": weights.matrix(4 * STATE, 4),
        "ssm_dt.bias": np.full(2, -2.0),
        "ssm_a": np.array([-0.02, -0.5]),
        "ssm_beta.weight": weights.reader(2),
        "ssm_alpha.weight": weights.reader(2),
        "ssm_norm.weight": np.ones(STATE),
        "ssm_out.weight": weights.adder(2 * STATE),
    }
    attention = weights.attention("hybrid") | {"attn_q.weight": weights.reader(2 * HEADS * HEAD)}
    layers = [delta | weights.feed_forward(), attention | weights.feed_forward()]
    for parts in layers:
        parts["post_attention_norm.weight"] = parts.pop("ffn_norm.weight")
    return layers
