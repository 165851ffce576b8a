"""Writes a GGUF file with random weights, in the formats that llama.cpp's quantizer would choose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType as FileType
from numpy.typing import NDArray

from hearthd.errors import HearthError
from scripts import native

_STOCK = 4096  # Quantizing billions of numbers takes minutes, so rows are put together from this many pieces.


@dataclass(frozen=True)
class Preset:
    file_type: FileType
    usual: Type
    finer: Type  # For the values and the down projection, in half of the layers.
    joint: Type  # For queries, keys and values in one matrix.
    output: Type = Type.Q6_K
    experts: Type | None = None


PRESETS = {
    "Q4_0": Preset(FileType.MOSTLY_Q4_0, Type.Q4_0, Type.Q4_0, Type.Q4_0),
    "Q4_K_M": Preset(FileType.MOSTLY_Q4_K_M, Type.Q4_K, Type.Q6_K, Type.Q5_K),
    "Q5_K_M": Preset(FileType.MOSTLY_Q5_K_M, Type.Q5_K, Type.Q6_K, Type.Q6_K),
    "IQ4_NL": Preset(FileType.MOSTLY_IQ4_NL, Type.IQ4_NL, Type.IQ4_NL, Type.IQ4_NL),
    "IQ4_XS": Preset(FileType.MOSTLY_IQ4_XS, Type.IQ4_XS, Type.IQ4_XS, Type.IQ4_XS),
    "Q8_0": Preset(FileType.MOSTLY_Q8_0, Type.Q8_0, Type.Q8_0, Type.Q8_0, Type.Q8_0),
    "F16": Preset(FileType.MOSTLY_F16, Type.F16, Type.F16, Type.F16, Type.F16),
    "MXFP4": Preset(FileType.MOSTLY_MXFP4_MOE, Type.Q8_0, Type.Q8_0, Type.Q8_0, Type.Q8_0, Type.MXFP4),
}


@cache
def _stock(kind: Type, length: int, deviation: float) -> NDArray[np.uint8]:
    from hearthd.runtime.llama.kernels.graph import encode

    return encode(np.random.default_rng(1).normal(0, deviation, (_STOCK, length)).astype(np.float32), kind)


class TwinWriter:
    """Call `vocabulary` and `describe` first. Each tensor is made only while it is written."""

    def __init__(self, architecture: str, preset: str) -> None:
        self.preset = preset
        self.tokens = 0
        self._architecture = architecture
        self._formats = PRESETS[preset]
        self._file = gguf.GGUFWriter(None, architecture)
        self._random = np.random.default_rng(0)
        self._makers: list[Callable[[], NDArray[Any]]] = []
        self._models = native.source_tree() / "vendor" / "llama.cpp" / "models"

    def template(self, name: str) -> str:
        return (self._models / "templates" / f"{name}.jinja").read_text()

    def vocabulary(self, name: str, template: str, size: int = 0, added: tuple[str, ...] = ()) -> None:
        """One of those in llama.cpp's source, padded to `size`. `added` tokens replace the last ones."""
        fields = gguf.GGUFReader(self._models / f"ggml-vocab-{name}.gguf").fields
        values = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.ggml")}
        texts, kinds = values["tokenizer.ggml.tokens"], values["tokenizer.ggml.token_type"]
        kinds += [gguf.TokenType.UNUSED.value] * (size - len(texts))
        texts += [f"[PAD{number}]" for number in range(len(texts), size)]
        for number, text in enumerate(added, len(texts) - len(added)):
            texts[number], kinds[number] = text, gguf.TokenType.USER_DEFINED.value
        for key, value in values.items():
            self._file.add_key_value(key, value, *fields[key].types)
        self._file.add_chat_template(template)
        self.tokens = len(texts)
        self._words = np.array(
            [
                len(text) > 3 and text[0] in "▁Ġ" and text[1:].isascii() and text[1:].isalpha()
                for text in texts
            ]
        )

    def describe(
        self, layers: int, width: int, inner: int | list[int], *, heads: int, kv_heads: int, head: int
    ) -> None:
        self._layers, self._width, self._heads, self._kv_heads = layers, width, heads, kv_heads
        self._file.add_file_type(self._formats.file_type)
        self.values(
            {
                "block_count": layers,
                "context_length": 131072,
                "embedding_length": width,
                "feed_forward_length": inner,
                "attention.head_count": heads,
                "attention.head_count_kv": kv_heads,
                "attention.key_length": head,
                "attention.value_length": head,
                "attention.layer_norm_rms_epsilon": 1e-6,
                "rope.freq_base": 1e6,
            }
        )

    def values(self, values: dict[str, Any]) -> None:
        adders: dict[type, Callable[[str, Any], None]] = {
            int: self._file.add_uint32,
            float: self._file.add_float32,
            list: self._file.add_array,
        }
        for key, value in values.items():
            adders[type(value)](f"{self._architecture}.{key}", value)

    def output(self, name: str, kind: Type | None = None) -> None:
        """All rows are zero but whole words', so the twin never ends an answer or writes a marker."""
        self.constant(self._width, "output_norm")
        self.matrix(name, self.tokens, self._width, kind or self._formats.output, 2.0, kept=self._words)

    def attention(self, layer: int, *, head: int, norm: float = 0.0, gated: bool = False) -> None:
        """`norm` is the weight of the queries' and keys' norms, if they have them. It sharpens attention."""
        at, width = f"blk.{layer}", self._width
        self.matrix(f"{at}.attn_q", (1 + gated) * self._heads * head, width)
        self.matrix(f"{at}.attn_k", self._kv_heads * head, width)
        self.matrix(f"{at}.attn_v", self._kv_heads * head, width, self._finer(layer))
        self.matrix(f"{at}.attn_output", width, self._heads * head)
        if norm:
            self.constant(head, f"{at}.attn_q_norm", f"{at}.attn_k_norm", value=norm)

    def feed_forward(self, layer: int, inner: int, experts: int = 0) -> None:
        end, kind = ("_exps", self._formats.experts) if experts else ("", None)
        for part in ("gate", "up"):
            self.matrix(f"blk.{layer}.ffn_{part}{end}", inner, self._width, kind, experts=experts)
        self.matrix(
            f"blk.{layer}.ffn_down{end}", self._width, inner, kind or self._finer(layer), experts=experts
        )

    def matrix(
        self,
        name: str,
        rows: int,
        columns: int,
        kind: Type | None = None,
        scale: float = 1.0,
        *,
        experts: int = 0,
        kept: NDArray[np.bool_] | None = None,
    ) -> None:
        """It multiplies a vector's length by about `scale`. Rows that are not `kept` are zero."""
        chosen = kind or self._formats.usual
        # Rows of one piece would repeat, and so would an output's logits.
        narrow = columns % 256 or (columns == 256 and kept is not None)
        piece = 64 if narrow else 256
        if piece % gguf.GGML_QUANT_SIZES[chosen][0]:
            raise HearthError(f"{self.preset} does not suit this model: its rows have {columns} numbers.")
        shape = (experts, rows) if experts else (rows,)

        def make() -> NDArray[np.uint8]:
            picks = self._random.integers(0, _STOCK, (*shape, columns // piece), np.int16)
            data: NDArray[np.uint8] = _stock(chosen, piece, scale / columns**0.5)[picks]
            if kept is not None:
                data[~kept] = 0
            return data

        byte_shape = gguf.quant_shape_to_byte_shape((*shape, columns), chosen)
        self._file.add_tensor_info(
            f"{name}.weight", byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), chosen
        )
        self._makers.append(make)

    def noise(self, name: str, rows: int, columns: int) -> None:
        self._add(f"{name}.weight", self._random.normal(0, columns**-0.5, (rows, columns)).astype(np.float32))

    def constant(self, shape: int | tuple[int, ...], *names: str, value: float = 1.0) -> None:
        for name in names:
            whole = name if name.endswith((".ssm_a", ".bias")) else f"{name}.weight"
            self._add(whole, np.full(shape, value, np.float32))

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        self._file.write_header_to_file(partial)
        self._file.write_kv_data_to_file()
        self._file.write_ti_data_to_file()
        for make in self._makers:
            self._file.write_tensor_data(make())
        self._file.close()
        partial.replace(path)

    def _add(self, name: str, data: NDArray[np.float32]) -> None:
        self._file.add_tensor_info(name, data.shape, data.dtype, data.nbytes)
        self._makers.append(lambda: data)

    def _finer(self, layer: int) -> Type:
        """The first and last eighth of the layers, and every third one between."""
        first, last = self._layers // 8, 7 * self._layers // 8
        finer = layer < first or layer >= last or (layer - first) % 3 == 2
        return self._formats.finer if finer else self._formats.usual
