"""Converts a transformers checkpoint of Whisper for CTranslate2, without torch."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import WhisperSpec
from numpy.typing import NDArray
from tokenizers import Tokenizer

from hearthd.models.convert.checkpoint import read_json, read_tensors

_TIMESTAMP_SECONDS = 0.02


def convert(folder: Path, target: Path) -> None:
    """Fills the folder `target` with the files of a ready-made repository, with weights of eight bits."""
    config = read_json(folder / "config.json") | read_json(folder / "generation_config.json")
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    weights = _Weights(folder)
    for name, half in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        half.position_encodings.encodings = weights.read(f"{name}.embed_positions.weight")
        weights.norm(half.layer_norm, f"{name}.layer_norm")
        for number, layer in enumerate(half.layer):
            weights.layer(layer, f"{name}.layers.{number}")
    weights.linear(spec.encoder.conv1, "encoder.conv1")
    weights.linear(spec.encoder.conv2, "encoder.conv2")
    embeddings = weights.read("decoder.embed_tokens.weight")
    spec.decoder.embeddings.weight = embeddings
    spec.decoder.projection.weight = embeddings

    known = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    missing = config["vocab_size"] - len(known)  # Older tokenizers lack the timestamps.
    timestamps = [f"<|{step * _TIMESTAMP_SECONDS:.2f}|>" for step in range(missing)]
    spec.register_vocabulary([*sorted(known, key=known.get), *timestamps])
    layers = config["decoder_layers"]
    heads = config["decoder_attention_heads"]
    later_heads = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    spec.config.alignment_heads = config.get("alignment_heads", later_heads)
    spec.config.suppress_ids = config.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = config.get("begin_suppress_tokens") or []
    # A language's token is spelt like <|en|> or <|haw|>.
    spec.config.lang_ids = [
        known[token] for token in known if token[:2] == "<|" and token[2:-2].isalpha() and len(token) < 8
    ]
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(target))
    shutil.copyfile(folder / "tokenizer.json", target / "tokenizer.json")


class _Weights:
    def __init__(self, folder: Path) -> None:
        self._tensors = {tensor.name.removeprefix("model."): tensor for tensor in read_tensors(folder)}

    def read(self, name: str) -> NDArray[np.float16]:
        """As float16: Whisper was trained at that precision, and all the weights are in memory at once."""
        return np.concatenate([block.astype(np.float16) for block in self._tensors[name].blocks(1024)])

    def norm(self, spec: Any, name: str) -> None:
        spec.gamma = self.read(f"{name}.weight")
        spec.beta = self.read(f"{name}.bias")

    def linear(self, spec: Any, *names: str) -> None:
        """Fuses the named layers into one. The key projection has no bias, so it gets zeros."""
        parts = {name: self.read(f"{name}.weight") for name in names}
        spec.weight = np.concatenate(list(parts.values()))
        spec.bias = np.concatenate(
            [
                np.zeros(len(weight), np.float16) if name.endswith("k_proj") else self.read(f"{name}.bias")
                for name, weight in parts.items()
            ]
        )

    def layer(self, spec: Any, name: str) -> None:
        self._attention(spec.self_attention, f"{name}.self_attn", ("qkv", "o"))
        if hasattr(spec, "attention"):
            self._attention(spec.attention, f"{name}.encoder_attn", ("q", "kv", "o"))
        self.norm(spec.ffn.layer_norm, f"{name}.final_layer_norm")
        self.linear(spec.ffn.linear_0, f"{name}.fc1")
        self.linear(spec.ffn.linear_1, f"{name}.fc2")

    def _attention(self, spec: Any, name: str, groups: tuple[str, ...]) -> None:
        self.norm(spec.layer_norm, f"{name}_layer_norm")
        for linear, group in zip(spec.linear, groups, strict=True):
            self.linear(linear, *(f"{name}.{part.replace('o', 'out')}_proj" for part in group))
