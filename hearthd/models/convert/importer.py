"""Converts a safetensors checkpoint to GGUF, a few megabytes at a time and without torch."""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from hearthd.models.convert import architecture, quantize, vision
from hearthd.models.convert.checkpoint import Tensor, parse_header, read_tensors, unsupported
from hearthd.models.convert.tokenizer import write_tokenizer
from hearthd.models.files import ProgressCallback, need_disk
from hearthd.models.writing import after_header, convert_once
from hearthd.protocol.messages import Loading

_BLOCK = 1 << 18  # Weights converted at once.
_LARGE_MODEL_WEIGHTS = 2_000_000_000
# Buffers that llama.cpp computes for itself, and BERT's pre-training heads.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|position_ids$|^pooler\.|^cls\.")
_RANKING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


@dataclass(frozen=True)
class _Output:
    name: str
    shape: tuple[int, ...]
    type: Type
    blocks: Iterable[NDArray[np.float32]]

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


def check_config(folder: Path) -> None:
    """Refuses all that config.json alone rules out."""
    with blaming(folder):
        config = architecture.read_config(folder)
        architecture.write_architecture(gguf.GGUFWriter(None, config["model_type"]), config, folder)


def check_tensors(folder: Path, config: dict[str, Any], headers: dict[Path, bytes]) -> None:
    """Refuses what `convert` would, given only the header of each file of weights."""
    with blaming(folder):
        tensors = [tensor for path, header in headers.items() for tensor in parse_header(path, header)]
        list(_plan(tensors, config, Type.F16))
        if "vision_config" in config:
            list(_plan_projector(tensors, vision.describe_projector(config, folder)[1], Type.F16))


def describe(folder: Path) -> tuple[gguf.GGUFWriter, dict[str, Any]]:
    """A writer that holds everything but the weights, and the model's configuration."""
    with blaming(folder):
        config = architecture.read_config(folder)
        writer = gguf.GGUFWriter(None, config["model_type"])
        architecture.write_architecture(writer, config, folder)
        write_tokenizer(writer, config, folder)
    return writer, config


def convert(
    folder: Path,
    store: Path,
    name: str,
    tag: str,
    origin: str,
    inputs_version: object,
    progress: ProgressCallback,
) -> Path:
    writer, config = describe(folder)
    with blaming(folder):
        tensors = read_tensors(folder)
    tag = tag.upper() or _default_tag(folder, config, tensors)

    def write(target: Path) -> None:
        if "vision_config" in config:  # Written first, so that a finished model always has its projector.
            projector, layers = vision.describe_projector(config, folder)
            outputs = list(_plan_projector(tensors, layers, Type.F16 if tag == "F16" else Type.Q8_0))
            with _replacing(store / f"mmproj-{target.name}") as partial:
                _write(projector, outputs, partial, f"Converting the projector of {name}", progress)
        writer.add_name(name)
        # numpy cannot write K-quants, so llama.cpp makes them from F16.
        written = "F16" if tag == quantize.TAG else tag
        outputs = list(_plan(tensors, config, Type[written]))
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{written}"])
        stage = f"Converting {name} to {written}"
        if tag == quantize.TAG:
            f16_bytes = sum(output.size for output in outputs)
            need_disk(store, f16_bytes + quantize.size_from(f16_bytes), f"Converting {name} to {tag}")
        with _replacing(target) as partial:
            _write(writer, outputs, partial, stage, progress)
            if tag == quantize.TAG:
                quantize.in_place(partial, f"Quantizing {name} to {tag}", progress)

    with blaming(folder):
        return convert_once(store, f"{name}-{tag}", origin, inputs_version, write)


def _default_tag(folder: Path, config: dict[str, Any], tensors: list[Tensor]) -> str:
    """Four bits make a large model much faster at little cost, but they spoil a small one."""
    if config["model_type"] == "bert":
        return "F16"
    weights = sum(math.prod(tensor.shape) for tensor in tensors)
    embeds = (folder / "modules.json").exists()  # Its vectors are compared with ones made elsewhere.
    return quantize.TAG if weights >= _LARGE_MODEL_WEIGHTS and not embeds else "Q8_0"


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` once it is whole."""
    # One name for every import, so that killed ones cannot pile up.
    partial = target.with_name("import.partial")
    for left_over in target.parent.glob("import*.partial"):
        left_over.unlink()
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """Reports a missing key or a wrong type in the checkpoint's JSON as a model that cannot be converted."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        raise unsupported(f"{folder}, whose files are not as expected ({error!r})") from error


def _plan(tensors: list[Tensor], config: dict[str, Any], wanted: Type) -> Iterator[_Output]:
    kind = config["model_type"]
    head_size = architecture.head_size(config)
    is_reranker = architecture.is_reranker(config)
    known = gguf.get_tensor_name_map(architecture.ARCHITECTURES[kind], config["num_hidden_layers"])
    factors = architecture.rope_factors(config)
    if factors is not None:
        yield _Output("rope_freqs.weight", factors.shape, Type.F32, [factors])
    if not (config.get("tie_word_embeddings") or kind == "bert" or _has_head(tensors, config)):
        raise unsupported("a checkpoint that lacks lm_head.weight")
    for tensor in tensors:
        if tensor.name.startswith(vision.PREFIXES):
            continue
        source = tensor.name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        source = source.replace("model.text_model.", "model.")
        layer, _, parameter = source.rpartition(".")
        if is_reranker and layer in _RANKING_HEAD:
            yield _Output(
                f"{_RANKING_HEAD[layer]}.{parameter}", tensor.shape, Type.F32, tensor.blocks(_BLOCK)
            )
            continue
        if _UNUSED.search(source) or (source == "lm_head.weight" and config.get("tie_word_embeddings")):
            continue
        suffixes = (".weight", ".bias")
        name = known.get_name(source, suffixes) or known.get_name("model." + source, suffixes)
        if name is None or name.startswith("cls"):
            raise unsupported(f"a {kind} model with the tensor {tensor.name}")
        heads_per_block = max(1, _BLOCK // math.prod(tensor.shape[1:]) // head_size)
        blocks = tensor.blocks(heads_per_block * head_size)
        if kind in ("llama", "smollm3") and re.search(r"\.attn_[qk]\.", name):
            blocks = (_interleave(block, head_size) for block in blocks)
        output = _Output(name, tensor.shape, _stored_type(name, tensor.shape, wanted), blocks)
        if is_reranker and name == "token_embd.weight":
            output = _with_second_segment(output, tensor, tensors)
        yield output


def _with_second_segment(output: _Output, words: Tensor, tensors: list[Tensor]) -> _Output:
    """A reranker marks the document's tokens as BERT's second segment, and llama.cpp marks all as the first.

    So the table gets a second row for each token, with the difference between the two marks added.
    """
    segments = next(tensor for tensor in tensors if "token_type_embeddings" in tensor.name)
    shifted = (block + (marks[1] - marks[0]) for marks in segments.blocks(2) for block in words.blocks(512))
    return _Output(
        output.name, (2 * words.shape[0], words.shape[1]), output.type, chain(output.blocks, shifted)
    )


def _plan_projector(tensors: list[Tensor], layers: int, wanted: Type) -> Iterator[_Output]:
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    for tensor in tensors:
        if not tensor.name.startswith(vision.PREFIXES):
            continue
        name = known.get_name(tensor.name, (".weight", ".bias"))
        if not name:
            raise unsupported(f"a projector with the tensor {tensor.name}")
        stored = Type.F32 if ".embeddings." in tensor.name else _stored_type(name, tensor.shape, wanted)
        rows = max(1, _BLOCK // math.prod(tensor.shape[1:]))
        yield _Output(name, tensor.shape, stored, tensor.blocks(rows))


def _has_head(tensors: list[Tensor], config: dict[str, Any]) -> bool:
    """Without an output head llama.cpp reuses the embeddings, which for an untied model gives nonsense."""
    generates = any(name.endswith("CausalLM") for name in config.get("architectures", ["CausalLM"]))
    return not generates or any(tensor.name == "lm_head.weight" for tensor in tensors)


def _interleave(block: NDArray[np.float32], head: int) -> NDArray[np.float32]:
    """transformers rotates row i of a head with row i + head/2. llama.cpp's llama rotates neighbours."""
    return block.reshape(-1, 2, head // 2, *block.shape[1:]).swapaxes(1, 2).reshape(block.shape)


def _stored_type(name: str, shape: tuple[int, ...], wanted: Type) -> Type:
    if len(shape) == 1 or name in ("position_embd.weight", "token_types.weight"):
        return Type.F32
    block_weights, _ = gguf.GGML_QUANT_SIZES[wanted]
    if shape[-1] % block_weights:
        return Type.F16
    if wanted == Type.Q4_0 and name in ("token_embd.weight", "output.weight"):
        return Type.Q8_0  # Errors here reach the logits undamped.
    return wanted


def _write(
    writer: gguf.GGUFWriter, outputs: list[_Output], path: Path, stage: str, progress: ProgressCallback
) -> None:
    total = sum(output.size for output in outputs)
    done = 0
    need_disk(path.parent, total, stage)
    progress(Loading(stage, 0.0, total))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for output in outputs:
        writer.add_tensor_info(output.name, output.shape, np.dtype(np.float32), output.size, output.type)
    with after_header(writer, path) as file:
        for output in outputs:
            writer.write_padding(file, file.tell())
            for block in output.blocks:
                file.write(gguf.quantize(block, output.type).tobytes())
            done += output.size
            progress(Loading(stage, done / total, total))
        writer.write_padding(file, file.tell())
