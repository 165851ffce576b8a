"""Reads a transformers checkpoint: its JSON files, and its safetensors a few rows at a time."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.models.header import cut_short, damaged, explain_bad_download

# Every file that the importer reads, apart from the weights.
DESCRIPTIONS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template|modules"
    r"|preprocessor_config|sentence_bert_config|model\.safetensors\.index|\d+_Pooling/config)\.json"
    r"|(chat_template|additional_chat_templates/tool_use)\.jinja"
)
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def unsupported(what: str) -> HearthError:
    return HearthError(
        f"hearthd cannot convert {what}. Use a GGUF of this model: on huggingface.co, its page lists "
        "them under Quantizations."
    )


def read_json(path: Path) -> Any:
    """An absent file reads as an empty object."""
    if not path.exists():
        return {}
    data = path.read_bytes()
    try:
        return json.loads(data)
    except ValueError as error:
        raise explain_bad_download(path, data) or damaged(f"{path} is not valid JSON ({error}).") from error


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    end: int

    def blocks(self, rows: int) -> Iterator[NDArray[np.float32]]:
        """`rows` rows at a time. A type that cannot be read is refused now, before the file is opened."""
        if self.dtype not in _STORED_AS:
            raise unsupported(f"weights stored as {self.dtype}")
        return self._read(rows)

    def _read(self, rows: int) -> Iterator[NDArray[np.float32]]:
        """Reading, unlike mapping, keeps the file out of this process's memory."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.shape[0], rows):
                shape = (min(rows, self.shape[0] - start), *self.shape[1:])
                block = np.fromfile(file, _STORED_AS[self.dtype], math.prod(shape)).reshape(shape)
                if self.dtype == "BF16":  # The upper half of a float32.
                    block = (block.astype(np.uint32) << 16).view(np.float32)
                yield block.astype(np.float32, copy=False)


def weight_files(folder: Path) -> list[str]:
    index = read_json(folder / "model.safetensors.index.json")
    files = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    if strays := [name for name in files if Path(name).name != name]:
        raise HearthError(f"The index in {folder} names {strays[0]}, which is outside that folder.")
    return files


def read_tensors(folder: Path) -> list[Tensor]:
    files = weight_files(folder)
    if missing := [name for name in files if not (folder / name).exists()]:
        raise HearthError(f"{folder} lacks {', '.join(missing[:5])}. Download every shard and the index.")
    return [tensor for name in files for tensor in _listed_in(folder / name)]


def _listed_in(path: Path) -> list[Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(512)
        length = int.from_bytes(start[:8], "little")
        try:
            file.seek(8)
            tensors = parse_header(path, file.read(length) if length < 1e8 else b"")
        except ValueError as error:
            raise explain_bad_download(path, start) or damaged(
                f"{path} is cut short or is not a safetensors file."
            ) from error
    needed = max(tensor.end for tensor in tensors)
    if size < needed:
        raise cut_short(path, size, needed)
    return tensors


def parse_header(path: Path, header: bytes) -> list[Tensor]:
    """`header` is the JSON at the start of the file `path`, which need not have been downloaded yet."""
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    data_start = 8 + len(header)  # The header's length comes first, in eight bytes.
    tensors = []
    for name, entry in entries.items():
        offsets = [data_start + offset for offset in entry["data_offsets"]]
        tensors.append(Tensor(name, path, entry["dtype"], tuple(entry["shape"]), *offsets))
    return tensors
