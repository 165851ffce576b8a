"""Translates a checkpoint's configuration into GGUF keys, and refuses what llama.cpp would run wrongly."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from hearthd.models.convert.checkpoint import read_json, unsupported

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "bert": gguf.MODEL_ARCH.BERT,
}
# transformers names a model's class after its head. Of these heads, llama.cpp has only a reranker's.
_OTHER_TASK = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice|\w*RewardModel)$")
_POOLING = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}


def read_config(folder: Path) -> dict[str, Any]:
    """config.json without its nulls, which mean the default."""
    config = _without_nulls(read_json(folder / "config.json"))
    if config.get("model_type") == "idefics3":  # Its text model is a plain llama.
        outer = {
            key: config[key]
            for key in ("vision_config", "scale_factor", "tie_word_embeddings")
            if key in config
        }
        config = _without_nulls(config["text_config"]) | outer
    kind = config.get("model_type", "unnamed")
    if kind not in ARCHITECTURES:
        raise unsupported(f"the {kind} architecture (only {', '.join(ARCHITECTURES)}, idefics3)")
    if "quantization_config" in config or "quantization" in config:
        raise unsupported("a checkpoint that is already quantized")
    if "AutoModel" in config.get("auto_map", {}) or "AutoModelForCausalLM" in config.get("auto_map", {}):
        raise unsupported("a model that comes with its own code")
    if not is_reranker(config):
        for name in config.get("architectures", ()):
            if _OTHER_TASK.search(name):
                raise unsupported(f"a {name}, which is not made to chat, embed or rerank")
    return config


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def is_reranker(config: dict[str, Any]) -> bool:
    return (
        config.get("architectures") == ["BertForSequenceClassification"]
        and len(config.get("id2label", ())) == 1
    )


def head_size(config: dict[str, Any]) -> int:
    usual = 128 if config["model_type"] == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return int(config.get("head_dim", usual))


def write_architecture(writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    if config["model_type"] == "bert":
        _write_encoder(writer, config)
    else:
        _write_decoder(writer, config)
        _write_sampling(writer, read_json(folder / "generation_config.json"))
    if is_reranker(config):
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_uint32("bert.second_segment_offset", config["vocab_size"])
    else:
        _write_pooling(writer, config, folder)


def _require(settings: dict[str, Any], **supported: object) -> None:
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise unsupported(f"a model with {key} = {settings[key]}")


def _write_encoder(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    _require(config, hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))


def _write_decoder(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    _require(config, hidden_act="silu", use_sliding_window=False, rope_interleaved=False, is_causal=True)
    if config["model_type"] == "qwen3":
        _require(config, attention_bias=False)
    if config["model_type"] == "smollm3":
        # llama.cpp always leaves the rope out of every fourth layer.
        uses_rope = [int(layer % 4 != 3) for layer in range(config["num_hidden_layers"])]
        _require(config, no_rope_layers=uses_rope, no_rope_layer_interval=4)
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))

    rope = _rope(config)
    context = config["max_position_embeddings"]
    _require(rope, partial_rotary_factor=1)
    writer.add_rope_freq_base(rope["rope_theta"])
    match rope["rope_type"]:
        case "default":
            pass
        case "llama3" if config["model_type"] == "llama":
            pass  # This scaling is stored as a tensor: see rope_factors.
        case "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        case "yarn":
            _require(rope, beta_fast=32, beta_slow=1, truncate=True)
            _require(rope, attention_factor=None, mscale=None, mscale_all_dim=None)
            original = rope.get("original_max_position_embeddings", context)
            factor = rope.get("factor", context / original)
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(factor)
            writer.add_rope_scaling_orig_ctx_len(original)
            context = max(context, int(original * factor))
        case other:
            raise unsupported(f"{config['model_type']} with {other} rope scaling")
    writer.add_context_length(context)


def _write_sampling(writer: gguf.GGUFWriter, generation: dict[str, Any]) -> None:
    """The makers' recommendations, which apply where a request sets nothing."""
    if not generation.get("do_sample"):
        return
    adders: dict[str, Callable[[Any], None]] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, add in adders.items():
        if generation.get(name) is not None:
            add(generation[name])


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps everything in rope_parameters. Earlier versions spread it out."""
    given = config.get("rope_parameters", {}) | config.get("rope_scaling", {})
    return {
        "rope_theta": config.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
    } | {key: value for key, value in given.items() if value is not None}


def rope_factors(config: dict[str, Any]) -> NDArray[np.float32] | None:
    """Llama 3's divisor for each frequency: 1 for fast ones, `factor` for slow ones, a blend between."""
    rope = _rope(config)
    size = head_size(config)
    if rope["rope_type"] != "llama3":
        return None
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _write_pooling(writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path) -> None:
    """sentence-transformers lists the steps that follow the model in modules.json."""
    modes = ["mean"] if config["model_type"] == "bert" else []
    for module in read_json(folder / "modules.json"):
        step = module["type"].rpartition(".")[2]
        if step not in ("Transformer", "Pooling", "Normalize"):
            raise unsupported(f"an embedding model with a {step} step")
        if step == "Pooling":
            pooling = read_json(folder / module["path"] / "config.json")
            flags = [key.split("_", 2)[2] for key, on in pooling.items() if "pooling_mode_" in key and on]
            if "pooling_mode" in pooling:
                modes = [pooling["pooling_mode"]]
            elif flags:
                modes = flags
    if modes:
        mode = "+".join(map(str, modes)).removesuffix("_tokens").removesuffix("_token")
        if mode not in _POOLING:
            raise unsupported(f"an embedding model with {mode} pooling")
        writer.add_pooling_type(_POOLING[mode])
    # sentence-transformers cuts input off at this length, often short of the positions that the model has.
    if length := read_json(folder / "sentence_bert_config.json").get("max_seq_length"):
        writer.add_uint32(f"{writer.arch}.max_seq_length", min(length, config["max_position_embeddings"]))
