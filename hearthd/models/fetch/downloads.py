"""Remembers which files hearthd itself put in the Hugging Face cache. Other tools share that cache."""

import contextlib
import fcntl
from pathlib import Path

from hearthd.models.files import digest, read_json, write_json

_VERSION = 1
UNFINISHED = ".resume"  # Only hearthd makes files with this suffix.


def record(store: Path, repo: str, file: Path) -> None:
    _write(store, repo, {*listed(store, repo), file})


def listed(store: Path, repo: str) -> set[Path]:
    return {Path(file) for file in read_json(_note(store, repo), _VERSION).get("files", [])}


def delete(store: Path, repo: str, files: set[Path]) -> int:
    """Deletes those of `files` that hearthd downloaded. Returns the bytes freed."""
    ours = listed(store, repo)
    freed = 0
    for file in files & ours:
        blob = file.resolve()
        size = blob.stat().st_size if blob.exists() else 0
        file.unlink(missing_ok=True)
        snapshots = next(folder for folder in file.parents if folder.name == "snapshots")
        # Another snapshot may link to the same blob. A blob outside this repository's folder is shared too.
        in_use = any(other.resolve() == blob for other in snapshots.rglob("*"))
        if not in_use and blob.is_relative_to(snapshots.parent.resolve()):
            blob.unlink(missing_ok=True)
            freed += size
    _write(store, repo, ours - files)
    return freed


def unfinished_bytes() -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in _unfinished())
    return 0


def discard_unfinished() -> None:
    for path in _unfinished():
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A running download holds this.
            path.unlink()


def _unfinished() -> list[Path]:
    from huggingface_hub import constants

    return list(Path(constants.HF_HUB_CACHE).glob(f"models--*/blobs/*{UNFINISHED}"))


def _note(store: Path, repo: str) -> Path:
    return store / "downloads" / f"{digest(repo)}.json"


def _write(store: Path, repo: str, files: set[Path]) -> None:
    write_json(_note(store, repo), _VERSION, repo=repo, files=sorted(map(str, files)))
