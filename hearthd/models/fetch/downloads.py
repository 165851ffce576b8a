"""Remembers which files hearthd itself put in the Hugging Face cache. Other tools share that cache."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from hearthd.models.files import digest, read_json, write_json

_VERSION = 1
UNFINISHED = ".resume"  # Only hearthd makes files with this suffix.


def record(store: Path, repo: str, file: Path) -> None:
    """It counts as unfinished until `finish`, since its model may need more files, or converting."""
    _write(store, repo, {*listed(store, repo), file}, {*listed(store, repo, "unfinished"), file})


def finish(store: Path, repo: str) -> None:
    if listed(store, repo, "unfinished"):
        with contextlib.suppress(OSError):  # A full disk must not stop a start, and the next one tries again.
            _write(store, repo, listed(store, repo), set())


def in_use(store: Path, repo: str) -> contextlib.AbstractContextManager[None]:
    """Keeps every process from discarding the repository's unfinished files until the block ends."""
    return _locked(store, repo, fcntl.LOCK_SH)


def listed(store: Path, repo: str, which: Literal["files", "unfinished"] = "files") -> set[Path]:
    return {Path(file) for file in read_json(_note(store, repo), _VERSION).get(which, [])}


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
        is_shared = any(other.resolve() == blob for other in snapshots.rglob("*"))
        if not is_shared and blob.is_relative_to(snapshots.parent.resolve()):
            blob.unlink(missing_ok=True)
            freed += size
    _write(store, repo, ours - files, listed(store, repo, "unfinished") - files)
    return freed


def unfinished_bytes(store: Path) -> int:
    whole = [file for repo in _repos(store) for file in listed(store, repo, "unfinished")]
    size = 0
    for path in [*_partial_files(), *whole]:
        with contextlib.suppress(OSError):
            size += path.stat().st_size
    return size


def discard_unfinished(store: Path) -> None:
    for path in _partial_files():
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A running download holds this.
            path.unlink()
    for repo in _repos(store):
        with contextlib.suppress(BlockingIOError), _locked(store, repo, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if files := listed(store, repo, "unfinished"):
                delete(store, repo, files)


@contextlib.contextmanager
def _locked(store: Path, repo: str, operation: int) -> Iterator[None]:
    path = _note(store, repo).with_suffix(".lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        fcntl.flock(file, operation)
        yield


def _partial_files() -> list[Path]:
    from huggingface_hub import constants

    return list(Path(constants.HF_HUB_CACHE).glob(f"models--*/blobs/*{UNFINISHED}"))


def _repos(store: Path) -> list[str]:
    return [read_json(note, _VERSION).get("repo", "") for note in store.glob("downloads/*.json")]


def _note(store: Path, repo: str) -> Path:
    return store / "downloads" / f"{digest(repo)}.json"


def _write(store: Path, repo: str, files: set[Path], unfinished: set[Path]) -> None:
    lists = {"files": sorted(map(str, files)), "unfinished": sorted(map(str, unfinished))}
    write_json(_note(store, repo), _VERSION, repo=repo, **lists)
