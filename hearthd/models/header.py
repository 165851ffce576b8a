"""Reads a GGUF file's header and checks that the file is whole.

gguf.GGUFReader builds an object for every token, which takes seconds and hundreds of megabytes.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

from hearthd.errors import HearthError

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
RANK_POOLING = 4  # llama_pooling_type
_STRING = 8
_ARRAY = 9
_LONGEST_ARRAY = 256  # Keeps lists with an entry for each layer and drops vocabularies.

# ggml_type: (weights, bytes) of one block.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 16: (256, 66), 17: (256, 74),
    18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136), 29: (256, 56),
    24: (1, 1), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18),
}  # fmt: skip


def read_metadata(path: Path) -> dict[str, Any]:
    """The file's keys and values, without long arrays. Refuses a file that is not a whole GGUF."""
    return _open(path)[0]


def tensor_sizes(path: Path) -> dict[str, int]:
    return _open(path)[1]


def _open(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    try:
        with path.open("rb") as file:
            start = file.read(512)
            if not start.startswith(b"GGUF"):
                raise explain_bad_download(path, start) or HearthError(
                    f"{path} is not a GGUF file. Name a .gguf file, a folder of safetensors or a hub "
                    "repository."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _read(path, _Cursor(data))
    except OSError as error:
        raise HearthError(f"Cannot read {path}: {error.strerror}.") from error
    except (struct.error, KeyError, OverflowError) as error:
        raise damaged(f"{path} is cut short or damaged in its header.") from error


def explain_bad_download(path: Path, start: bytes) -> HearthError | None:
    """Explains a file that begins with `start`, if it is one that failed downloads commonly leave."""
    if not start:
        return damaged(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        return HearthError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository, "
            "or give --model the repository's name (owner/name)."
        )
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return HearthError(
            f"{path} is a web page (HTML), not a model. Give --model the page's address on "
            "huggingface.co and hearthd will download the model."
        )
    return None


def damaged(cause: str) -> HearthError:
    return HearthError(cause, owner_fix="Download it again.", code="damaged_model")


def cut_short(path: Path, size: int, needed: int) -> HearthError:
    return damaged(f"{path} is cut short (truncated): it has {size:,} of {needed:,} bytes.")


class _Cursor:
    """Reading past the end raises struct.error, so a wild count ends where the file does."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 0
        self.sizes: dict[str, int] = {}  # Of the tensors so far.

    def number(self, code: str) -> Any:
        (value,) = struct.unpack_from("<" + code, self.data, self.at)
        self.at += struct.calcsize("<" + code)
        return value

    def string(self) -> str:
        size = self.number("Q")
        if size > min(len(self.data) - self.at, 1 << 26):
            raise OverflowError
        self.at += size
        return self.data[self.at - size : self.at].decode(errors="replace")

    def single(self, kind: int) -> Any:
        return self.string() if kind == _STRING else self.number(_NUMBERS[kind])

    def array(self) -> list[Any] | None:
        kind = self.number("I")
        count = self.number("Q")
        if count <= _LONGEST_ARRAY:
            return [self.single(kind) for _ in range(count)]
        if kind == _STRING:
            length = struct.Struct("<Q").unpack_from
            for _ in range(count):
                self.at += 8 + length(self.data, self.at)[0]
        else:
            self.at += count * struct.calcsize("<" + _NUMBERS[kind])
        return None

    def tensor_end(self) -> int:
        """Where the next listed tensor ends, counted from the start of the weights."""
        name = self.string()
        dimensions = self.number("I")
        if dimensions > 4:
            raise OverflowError
        count = math.prod(self.number("Q") for _ in range(dimensions))
        weights, size = BLOCKS.get(self.number("I"), (1, 0))  # llama.cpp judges types that are newer.
        self.sizes[name] = count // weights * size
        return int(self.number("Q") + self.sizes[name])


def _read(path: Path, cursor: _Cursor) -> tuple[dict[str, Any], dict[str, int]]:
    cursor.number("I")  # The magic, which `_open` has checked.
    version = cursor.number("I")
    if version not in (2, 3):
        raise HearthError(f"{path} is GGUF version {version}, which llama.cpp cannot read. Get a newer file.")
    tensors = cursor.number("Q")
    keys = cursor.number("Q")
    metadata = {}
    for _ in range(keys):
        key = cursor.string()
        kind = cursor.number("I")
        if not key:  # A download that reserved its space first leaves zeros, which would parse to the end.
            raise KeyError(key)
        value = cursor.array() if kind == _ARRAY else cursor.single(kind)
        if value is not None:
            metadata[key] = value
    if tensors > 1 << 20:
        raise OverflowError
    weights = max((cursor.tensor_end() for _ in range(tensors)), default=0)
    if cursor.sizes.keys() & {"cls.weight", "cls.output.weight"}:  # Many rerankers say so in no other way.
        metadata.setdefault(f"{metadata.get('general.architecture')}.pooling_type", RANK_POOLING)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise KeyError(alignment)
    needed = cursor.at
    if weights:
        padding = -cursor.at % alignment
        needed += padding + weights
    if needed > len(cursor.data):
        raise cut_short(path, len(cursor.data), needed)
    return metadata, cursor.sizes


def model_value(metadata: dict[str, Any], key: str, default: Any = 0) -> Any:
    """A value that is filed under the model's architecture."""
    return metadata.get(f"{metadata.get('general.architecture')}.{key}", default)
