"""Tiny random models of the families that people run.

gemma4 has shared KV layers and per-layer embeddings, and qwen35 M-RoPE and a gated delta net. gpt-oss and
deepseek2 are mixtures of experts, one with attention sinks and the other with latent attention (MLA).
"""

from pathlib import Path

import gguf
import numpy as np

from tests.tiny_models import CHATML, TOY, VOCAB_SIZE, WIDTH, _vocabulary, _Weights

PER_LAYER = 32
EXPERTS, EXPERT_WIDTH = 32, 128


def write_architecture(arch, path, geometry=TOY, *, head=False):
    """With `head`, a qwen35 holds its own."""
    writer, weights = gguf.GGUFWriter(path, arch), _Weights(0, geometry)
    writer.add_context_length(geometry.context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_head_count(geometry.heads)
    writer.add_head_count_kv(geometry.kv_heads)
    _vocabulary(writer, CHATML)
    base = weights.model("sliding" if arch == "gemma4" else "attention")
    tensors = {name: values for name, values in base.items() if not name.startswith("blk.")}
    others = {"qwen35": _qwen35, "qwen2vl": _qwen2vl, "gpt-oss": _gpt_oss, "deepseek2": _deepseek2}
    layers = _gemma4(writer, weights, tensors) if arch == "gemma4" else others[arch](writer, weights)
    if head:
        writer.add_uint32(f"{arch}.nextn_predict_layers", 1)
        norms = {f"nextn.{name}norm.weight": np.ones(WIDTH) for name in "eh"}
        joining = np.hstack([np.eye(WIDTH), weights.adder(WIDTH, 0.5)])
        layers.append(layers[geometry.period - 1] | norms | {"nextn.eh_proj.weight": joining})
    return _finish(writer, tensors, layers, path)


def write_gemma4_head(path, width=WIDTH):
    """For the toy gemma4, if `width` is that model's."""
    writer, weights, own = gguf.GGUFWriter(path, "gemma4-assistant"), _Weights(1, TOY), 32
    _vocabulary(writer, CHATML)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_array("gemma4-assistant.attention.sliding_window_pattern", [True, False])
    sizes = {f"attention.{part}_length{kind}": TOY.head for part in ("key", "value") for kind in ("", "_swa")}
    sizes |= {"context_length": TOY.context, "embedding_length": own, "embedding_length_out": width}
    sizes |= {"attention.head_count": TOY.heads, "attention.head_count_kv": TOY.kv_heads}
    sizes |= {"feed_forward_length": own, "attention.sliding_window": TOY.window, "nextn_predict_layers": 2}
    for key, value in (sizes | {"rope.dimension_count_swa": TOY.head}).items():
        writer.add_uint32(f"gemma4-assistant.{key}", value)
    tensors = {
        "token_embd.weight": weights.matrix(VOCAB_SIZE, own, 3),
        "output_norm.weight": np.ones(own),
        "rope_freqs.weight": np.ones(TOY.head // 2),
        "nextn.pre_projection.weight": weights.matrix(own, 2 * width),
        "nextn.post_projection.weight": weights.matrix(width, own),
    }
    layer = {f"{name}_norm.weight": np.ones(own) for name in ("attn", "post_attention", "ffn", "post_ffw")}
    layer |= {f"ffn_{part}.weight": weights.matrix(own, own) for part in ("gate", "up", "down")}
    layer |= {
        "attn_q.weight": weights.matrix(TOY.heads * TOY.head, own),
        "attn_output.weight": weights.matrix(own, TOY.heads * TOY.head),
        "attn_q_norm.weight": np.full(TOY.head, 0.3),
        "layer_output_scale.weight": np.ones(1),
    }
    return _finish(writer, tensors, [layer] * 2, path)


def _finish(writer, tensors, layers, path):
    writer.add_block_count(len(layers))
    for number, parts in enumerate(layers):
        parts.setdefault("attn_norm.weight", np.ones(WIDTH))
        tensors |= {f"blk.{number}.{name}": values for name, values in parts.items()}
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _gemma4(writer, weights, tensors):
    geometry = weights.geometry
    slides = [not geometry.is_global(layer) for layer in range(max(4, geometry.layers))]
    own_kv = max(2, len(slides) * 3 // 7)  # Later layers read these ones' keys and values.
    global_head = geometry.head * (1 if geometry is TOY else 2)
    writer.add_array("gemma4.attention.sliding_window_pattern", slides)
    for key, value in {
        "attention.sliding_window": geometry.window,
        "attention.shared_kv_layers": len(slides) - own_kv,
        "attention.key_length": global_head,
        "attention.value_length": global_head,
        "rope.dimension_count_swa": geometry.head,
        "attention.key_length_swa": geometry.head,
        "attention.value_length_swa": geometry.head,
        "embedding_length_per_layer_input": PER_LAYER,
    }.items():
        writer.add_uint32(f"gemma4.{key}", value)
    tensors["rope_freqs.weight"] = np.ones(global_head // 2)
    tensors["per_layer_token_embd.weight"] = weights.matrix(VOCAB_SIZE, PER_LAYER * len(slides))
    tensors["per_layer_model_proj.weight"] = weights.reader(PER_LAYER * len(slides))
    tensors["per_layer_proj_norm.weight"] = np.ones(PER_LAYER)
    layers = []
    for number in range(len(slides)):
        head = geometry.head if slides[number] else global_head
        parts = weights.attention("sliding", head) | weights.feed_forward()
        parts["attn_q_norm.weight"] = parts["attn_q_norm.weight"] / np.sqrt(head)  # It does not scale.
        if number >= own_kv:
            del parts["attn_k.weight"], parts["attn_v.weight"], parts["attn_k_norm.weight"]
        parts["inp_gate.weight"] = weights.reader(PER_LAYER)
        parts["proj.weight"] = weights.adder(PER_LAYER)
        parts["post_norm.weight"] = np.full(WIDTH, 0.3)
        layers.append(parts)
    return layers


def _qwen35(writer, weights):
    geometry, state = weights.geometry, weights.geometry.state
    writer.add_array("qwen35.rope.dimension_sections", [3, 3, 2, 0])
    for key, value in {
        "rope.dimension_count": 16,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * state,
        "ssm.state_size": state,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 1,
        "full_attention_interval": geometry.period,
        "attention.key_length": geometry.head,
        "attention.value_length": geometry.head,
    }.items():
        writer.add_uint32(f"qwen35.{key}", value)
    delta = {
        "attn_qkv.weight": weights.reader(4 * state),
        "attn_gate.weight": weights.reader(2 * state),
        "ssm_conv1d.weight": weights.matrix(4 * state, 4),
        "ssm_dt.bias": np.full(2, -2.0),
        "ssm_a": np.array([-0.02, -0.5]),
        "ssm_beta.weight": weights.reader(2),
        "ssm_alpha.weight": weights.reader(2),
        "ssm_norm.weight": np.ones(state),
        "ssm_out.weight": weights.adder(2 * state),
    }
    attention = weights.attention("hybrid") | {
        "attn_q.weight": weights.reader(2 * geometry.heads * geometry.head)
    }
    layers = [
        (attention if geometry.is_global(layer) else delta) | weights.feed_forward()
        for layer in range(geometry.layers)
    ]
    for parts in layers:
        parts["post_attention_norm.weight"] = parts.pop("ffn_norm.weight")
    return layers


def _qwen2vl(writer, weights):
    """M-RoPE with plain attention."""
    writer.add_array("qwen2vl.rope.dimension_sections", [4, 6, 6, 0])
    return [weights.attention("attention") | weights.feed_forward() for _ in range(weights.geometry.layers)]


def _experts(writer, weights):
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(4)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    up = weights.reader(EXPERTS * EXPERT_WIDTH).reshape(EXPERTS, EXPERT_WIDTH, WIDTH)
    return {
        "ffn_gate_inp.weight": weights.reader(EXPERTS),
        "ffn_gate_exps.weight": up,
        "ffn_up_exps.weight": up,
        "ffn_down_exps.weight": up.transpose(0, 2, 1).copy() / 10,
    }


def _gpt_oss(writer, weights):
    geometry = weights.geometry
    writer.add_sliding_window(geometry.window)
    writer.add_key_length(geometry.head)
    writer.add_value_length(geometry.head)
    layer = weights.attention("attention") | _experts(writer, weights)
    layer |= {
        "post_attention_norm.weight": np.ones(WIDTH),
        "attn_sinks.weight": np.zeros(geometry.heads),
        "attn_output.bias": np.zeros(WIDTH),
        "ffn_gate_inp.bias": np.zeros(EXPERTS),
        "ffn_gate_exps.bias": np.zeros((EXPERTS, EXPERT_WIDTH)),
        "ffn_up_exps.bias": np.zeros((EXPERTS, EXPERT_WIDTH)),
        "ffn_down_exps.bias": np.zeros((EXPERTS, WIDTH)),
    }
    return [layer] * geometry.layers


def _deepseek2(writer, weights):
    heads, head, latent, rope = weights.geometry.heads, 128, 512, 64
    for key, value in {
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rope,
        "attention.value_length": latent,
        "attention.key_length_mla": head + rope,
        "attention.value_length_mla": head,
        "rope.dimension_count": rope,
        "expert_shared_count": 1,
    }.items():
        writer.add_uint32(f"deepseek2.{key}", value)
    layer = _experts(writer, weights) | {
        "attn_q.weight": weights.reader(heads * (head + rope)),
        "attn_kv_a_mqa.weight": weights.reader(latent + rope),
        "attn_kv_a_norm.weight": np.ones(latent),
        "attn_k_b.weight": weights.matrix(heads * latent, head).reshape(heads, latent, head),
        "attn_v_b.weight": weights.matrix(heads * head, latent).reshape(heads, head, latent),
        "attn_output.weight": weights.adder(heads * head),
        "ffn_norm.weight": np.ones(WIDTH),
        "ffn_gate_shexp.weight": weights.reader(EXPERT_WIDTH),
        "ffn_up_shexp.weight": weights.reader(EXPERT_WIDTH),
        "ffn_down_shexp.weight": weights.adder(EXPERT_WIDTH),
    }
    return [layer] * weights.geometry.layers
