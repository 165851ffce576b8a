"""Notices when a loaded model's file changes. Its weights are mapped, so a write reaches them at once."""

import logging
import os
from typing import Literal, NamedTuple

from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.find import check_again
from hearthd.protocol.messages import ModelFile

log = logging.getLogger("hearthd.models")

# Overwritten: the loaded weights are spoilt. Outdated: they are whole, but the file should be loaded again.
Change = Literal["overwritten", "outdated"] | None

_SAMPLES, _SAMPLE_BYTES = 32, 1024


class _Status(NamedTuple):
    inode: int
    size: int
    changed_at: int  # Unlike the modification time, no copy can keep it.


class FileWatch:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._paths = names.shard_paths(file.path)
        self._loaded = self._latest = self._statuses()
        self._samples = self._sample()
        self._change: Change = None

    def change(self) -> Change:
        """It reads the file only when its status is new."""
        if (statuses := self._statuses()) != self._latest:
            self._latest = statuses
            self._change = self._classify(statuses) if statuses else None  # A deleted file stays mapped.
        return self._change

    def _classify(self, statuses: list[_Status]) -> Change:
        for old, new, before, after in zip(
            self._loaded, statuses, self._samples, self._sample(), strict=False
        ):
            # Samples tell a write from a touch or a chmod. A write that they miss is still loaded afresh.
            if old.inode == new.inode and (old.size, before) != (new.size, after):
                return "overwritten"
        try:
            check_again(self._file)
        except HearthError as error:
            log.warning("Keeping the loaded %s, because its new file is unusable: %s", self._file.name, error)
            return None
        return "outdated"

    def _statuses(self) -> list[_Status]:
        try:
            return [
                _Status(s.st_ino, s.st_size, s.st_ctime_ns) for s in (path.stat() for path in self._paths)
            ]
        except OSError:
            return []

    def _sample(self) -> list[bytes]:
        samples = []
        try:
            for path, status in zip(self._paths, self._loaded, strict=False):
                with path.open("rb", buffering=0) as file:
                    places = range(0, status.size, status.size // _SAMPLES + 1)
                    samples.append(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in places))
        except OSError:
            return []
        return samples
