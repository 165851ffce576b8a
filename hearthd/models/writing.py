"""Puts a converted model on the disk."""

import fcntl
import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import gguf

from hearthd.errors import HearthError
from hearthd.models.files import digest
from hearthd.models.header import read_metadata


def convert_once(
    store: Path, name: str, origin: str, inputs_version: object, write: Callable[[Path], None]
) -> Path:
    """Calls `write` unless the file is there. A new `inputs_version` of an `origin` replaces the old."""
    prefix = f"{name}-{digest(origin)[:8]}"
    target = store / f"{prefix}-{digest(inputs_version)[:8]}.gguf"
    store.mkdir(parents=True, exist_ok=True)
    with (store / "import.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(HearthError):
            read_metadata(target)
            return target
        write(target)
        for older in store.glob(f"*{glob.escape(prefix)}-*.gguf"):  # Projectors too.
            if not older.name.endswith(target.name):
                older.unlink()
    return target


@contextmanager
def after_header(writer: gguf.GGUFWriter, path: Path) -> Iterator[BinaryIO]:
    """The file, ready for its tensors. The writer itself would want each one whole in memory."""
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
