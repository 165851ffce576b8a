"""Tiny seeded checkpoints, laid out as transformers saves them."""

import json

import numpy as np

from tests.tiny_models import CHATML, byte_tokens

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VOCAB_SIZE = 288
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
CASES = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "rope_theta": 500},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama-rope-llama3": {"rope_theta": 5e4, "rope_scaling": {"rope_type": "llama3", **LLAMA3, **SHORT}},
    "llama-rope-llama3-new": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3, **SHORT}
    },
    "llama-rope-linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-rope-yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **SHORT}},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "rope_theta": 5e6, "pad_token_id": None},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 8, "use_sliding_window": False},
    "qwen2-tied-yarn": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "yarn", "factor": 4.0, **SHORT},
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "qwen3-tied-yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, **SHORT},
    },
}
PROMPT = [n * 37 % 251 for n in range(150)]  # Longer than the context that the scaled ropes started from.


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def added_token(number, text, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": special, **flags}


def byte_level(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def split_words(digits):
    """The pre-tokenizer of Qwen (`digits` empty) or Llama 3 ("{1,3}")."""
    pattern = {"Regex": WORDS.replace("DIGITS", digits)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(False)]}


def starts_with(text, number):
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {text: {"id": text, "ids": [number], "tokens": [text]}}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def write_checkpoint(folder, *, shards=1, dtype="BF16", **changes):
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    } | changes
    write_json(folder / "config.json", config)
    vocab = {token: number for number, token in enumerate([*byte_tokens(), "hi", "12"])}
    added = [(258, "<|im_start|>"), (259, "<|im_end|>"), (260, "<think>", False), (261, "<stop>")]
    added.append((262, "<｜User｜>", False))
    tokenizer = {
        "added_tokens": [added_token(*token) for token in added],
        "pre_tokenizer": split_words(""),
        "model": {"type": "BPE", "vocab": vocab, "merges": [["h", "i"], ["1", "2"]]},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": CHATML})
    tensors = weights(config)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return folder
    files = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(tensors)}
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    for file in set(files.values()):
        write_safetensors(folder / file, {n: t for n, t in tensors.items() if files[n] == file}, dtype)
    return folder


def weights(config):
    random = np.random.RandomState(0)  # Unlike default_rng, its numbers are the same in every numpy.
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    tensors = {}

    def linear(name, rows, columns, bias=False):
        tensors[f"{name}.weight"] = random.normal(0, 1.2 / np.sqrt(columns), (rows, columns))
        if bias:
            tensors[f"{name}.bias"] = random.normal(0, 0.3, rows)

    def norm(name, size=width):
        tensors[f"{name}.weight"] = random.uniform(0.7, 1.3, size)

    linear("model.embed_tokens", config["vocab_size"], width)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        for part, rows in (("q", queries), ("k", keys), ("v", keys)):
            linear(
                f"{layer}.self_attn.{part}_proj", rows, width, kind == "qwen2" or config.get("attention_bias")
            )
        linear(f"{layer}.self_attn.o_proj", width, queries, config.get("attention_bias"))
        for part, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            linear(f"{layer}.mlp.{part}_proj", *shape, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        if kind == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head)
            norm(f"{layer}.self_attn.k_norm", head)
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width)
    return tensors


def write_safetensors(path, tensors, dtype="BF16"):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        # Every type holds the same numbers: those that BF16 can.
        upper = values.astype("<f4").view("<u4") >> 16
        exact = (upper << 16).view("<f4")
        raw = (upper.astype("<u2") if dtype == "BF16" else exact.astype(f"<f{int(dtype[1:]) // 8}")).tobytes()
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
