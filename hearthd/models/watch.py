"""Notices when a loaded model's file changes. Its weights are mapped, so a write reaches them at once."""

import os
from typing import Literal

from hearthd.models import names
from hearthd.protocol.messages import ModelFile


class FileWatch:
    def __init__(self, file: ModelFile) -> None:
        self._paths = [file.path.with_name(shard) for shard in names.shards(file.path.name)]
        self._before = self._statuses()

    def change(self) -> Literal["overwritten", "replaced"] | None:
        """Replacing or deleting a file leaves the loaded weights whole. Overwriting it does not."""
        pairs = list(zip(self._before, self._statuses(), strict=False))
        for old, new in pairs:
            if old.st_ino == new.st_ino and (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
                return "overwritten"
        # A copy can keep the size and the modification time, but not the change time.
        replaced = any((old.st_ino, old.st_ctime_ns) != (new.st_ino, new.st_ctime_ns) for old, new in pairs)
        return "replaced" if replaced else None

    def _statuses(self) -> list[os.stat_result]:
        try:
            return [path.stat() for path in self._paths]
        except OSError:
            return []
