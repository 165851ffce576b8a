"""Small file chores that finding, downloading and importing share."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hearthd.errors import HearthError

# A stage in words and the fraction of it that is done. It may raise, to abandon the work.
ProgressCallback = Callable[[str, float | None], None]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stamp(paths: Iterable[Path]) -> str:
    """Changes whenever the files could have. The change time catches copies that keep the other times."""
    return digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)])


def in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def need_disk(folder: Path, size: int, purpose: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < size:
        raise HearthError(
            f"{purpose} needs {in_words(size)} in {folder}, but that disk has {in_words(free)} free. "
            "Free some space and start again."
        )


def read_note(path: Path, version: int) -> dict[str, Any]:
    """A note that is missing, damaged or of another version reads as empty."""
    try:
        note = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return note if isinstance(note, dict) and note.get("version") == version else {}


def write_note(path: Path, version: int, **values: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump({"version": version, **values}, file, indent=2)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
