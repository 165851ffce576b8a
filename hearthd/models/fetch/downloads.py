"""Remembers which files hearthd itself put in the Hugging Face cache. Other tools share that cache."""

import contextlib
import fcntl
from collections.abc import Collection, Iterator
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


def unfinished_bytes(store: Path, served: Collection[Path]) -> int:
    whole = {file for repo in _repos(store) for file in listed(store, repo, "unfinished")}
    size = 0
    for path in [*_partial_files(), *whole.difference(served)]:
        with contextlib.suppress(OSError):
            size += path.stat().st_size
    return size


def discard_unfinished(store: Path, served: Collection[Path]) -> None:
    """A file can be served though its download was stopped, as when only its projector was still to come."""
    for path in _partial_files():
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A running download holds this.
            path.unlink()
    for repo in _repos(store):
        with lock_to_delete(store, repo) as is_locked:
            files = listed(store, repo, "unfinished").difference(served)
            if is_locked and files:
                delete(store, repo, files)


def lock_to_fetch(store: Path, repo: str) -> contextlib.AbstractContextManager[bool]:
    """Until the block ends, no process deletes the files that a model is being made from."""
    return _lock(store, repo, fcntl.LOCK_SH)


def lock_to_delete(store: Path, repo: str) -> contextlib.AbstractContextManager[bool]:
    """Gives False, without waiting, while a model is being fetched from the repository."""
    return _lock(store, repo, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def _lock(store: Path, repo: str, operation: int) -> Iterator[bool]:
    path = _note(store, repo).with_suffix(".lock")
    is_free = True
    with contextlib.ExitStack() as held:
        try:
            if repo:
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                fcntl.flock(held.enter_context(path.open("a+b")), operation)
        except BlockingIOError:
            is_free = False
        except OSError:
            pass  # A store that is full or read-only must still serve its models, and give them up.
        yield is_free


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
