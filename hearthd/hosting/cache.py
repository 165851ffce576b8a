"""Divides the prompt cache's budget on disk. Each model has a folder, and keeps it while it is unloaded."""

import contextlib
import os
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from hearthd.protocol.scopes import prefix_of
from hearthd.protocol.stats import CACHE_ENTRY_OVERHEAD

_LARGEST_DEFAULT = 20 << 30
# A loaded model's cache may grow by an eighth of the budget before the shares are worked out again.
_GROWTH_DIVISOR = 8
_STALE_SECONDS = 30 * 86400


def fair_shares(budget: int, sizes: Mapping[str, int], loaded: Collection[str]) -> dict[str, int]:
    """Each folder may keep an equal share, and what small folders leave goes to the larger ones.

    Whatever is still left is divided between the loaded models.
    """
    wanted = dict(sizes)
    for key in wanted:
        if key in loaded:
            wanted[key] += budget // _GROWTH_DIVISOR
    shares: dict[str, int] = {}
    left = budget
    for key in sorted(wanted, key=wanted.__getitem__):
        equal_share = left // (len(wanted) - len(shares))
        shares[key] = min(wanted[key], equal_share)
        left -= shares[key]
    for key in shares:
        if key in loaded:
            shares[key] += left // len(loaded)
    return shares


def clear(root: Path) -> int:
    """Delete the cache's files and return the bytes freed. A running server recomputes what it misses."""
    return sum(_delete(path, status) for folder in _folders(root) for path, status in _files(folder))


def forget(root: Path, scope: str) -> None:
    """Delete a scope's files, from every model's folder."""
    for folder in _folders(root):
        for path in folder.glob(f"{prefix_of(scope).hex()}*"):
            path.unlink(missing_ok=True)


class CacheFolders:
    """These methods block, and may touch only the folders of models that are not loaded."""

    def __init__(self, root: Path, budget: int | None) -> None:
        self.root = root
        for folder in _folders(root):
            if all(status.st_mtime < time.time() - _STALE_SECONDS for _, status in _files(folder)):
                self.forget(folder.name)
        self.budget = self._default_budget() if budget is None else budget

    def sizes(self, skipped: Collection[str] = ()) -> dict[str, int]:
        return {
            folder.name: sum(status.st_size + CACHE_ENTRY_OVERHEAD for _, status in _files(folder))
            for folder in _folders(self.root)
            if folder.name not in skipped
        }

    def trim(self, key: str, share: int) -> int:
        """Delete the least recently used files. Returns the size that is left."""
        files = sorted(_files(self.root / key), key=lambda file: -file[1].st_mtime_ns)
        size = sum(status.st_size + CACHE_ENTRY_OVERHEAD for _, status in files)
        while size > share:
            oldest, status = files.pop()
            size -= _delete(oldest, status) + CACHE_ENTRY_OVERHEAD
        return size

    def forget(self, key: str) -> None:
        shutil.rmtree(self.root / key, ignore_errors=True)

    def _default_budget(self) -> int:
        free = shutil.disk_usage(self.root.parent).free
        return min(_LARGEST_DEFAULT, (free + sum(self.sizes().values())) // 10)


def _folders(root: Path) -> list[Path]:
    return [folder for folder in root.glob("[0-9a-f]" * 16) if folder.is_dir()]


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    files = []
    for path in [*folder.glob("*.kv"), *folder.glob("*.part")]:
        with contextlib.suppress(OSError):
            files.append((path, path.stat()))
    return files


def _delete(path: Path, status: os.stat_result) -> int:
    with contextlib.suppress(OSError):
        path.unlink()
    return status.st_size
