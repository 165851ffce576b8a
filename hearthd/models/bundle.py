"""A speech model's files as one GGUF, so that the catalog watches, moves and removes it like any other."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from hearthd.errors import HearthError
from hearthd.models.writing import after_header

_VERSION_KEY = "bundle.version"
_VERSION = 1


def write_bundle(target: Path, architecture: str, metadata: Mapping[str, object], files: list[Path]) -> None:
    """Each file is a tensor of bytes, named after it."""
    writer = gguf.GGUFWriter(None, architecture)
    for key, value in {**metadata, _VERSION_KEY: _VERSION}.items():
        if value:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for file in files:
        size = file.stat().st_size
        writer.add_tensor_info(file.name, (size,), np.dtype(np.int8), size)
    with after_header(writer, target) as bundle:
        for file in files:
            writer.write_padding(bundle, bundle.tell())
            with file.open("rb") as source:
                shutil.copyfileobj(source, bundle)


def read_bundle(path: Path) -> dict[str, bytes]:
    reader = gguf.GGUFReader(path)
    if reader.fields[_VERSION_KEY].contents() != _VERSION:
        raise HearthError(f"A later hearthd made {path}. Add the model again.")
    with path.open("rb") as file:  # Copying from the reader's mapping would hold the file in memory twice.

        def read(tensor: gguf.ReaderTensor) -> bytes:
            file.seek(tensor.data_offset)
            return file.read(tensor.n_bytes)

        return {tensor.name: read(tensor) for tensor in reader.tensors}
