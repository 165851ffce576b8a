"""Notices when a model's file changes. Its weights are mapped, so a write reaches a loaded model at once."""

import asyncio
import logging
import os
from typing import Literal, NamedTuple

from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.find import check_again
from hearthd.protocol.messages import ModelFile
from hearthd.threads import OwnThread

log = logging.getLogger("hearthd.models")

# Overwritten: the loaded weights are spoilt. Outdated: they are whole, but the file should be loaded again.
Change = Literal["overwritten", "outdated"] | None

_SAMPLES, _SAMPLE_BYTES = 32, 1024
_PATIENCE_SECONDS = 2.0


class _Status(NamedTuple):
    inode: int
    size: int
    changed_at: int  # Unlike the modification time, no copy can keep it.


class FileWatch:
    """It reads on a thread of its own, because the file may be on a network share that stalls."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._thread = OwnThread()
        self._overdue: asyncio.Future[None] | None = None
        self._loaded: list[_Status] = []
        self._latest: list[_Status] = []
        self._samples: list[bytes] = []
        self.change: Change = None
        self.missing = not file.size

    async def open(self, file: ModelFile) -> ModelFile:
        """Before a load. Returns the file as it is now, and later changes count from this moment."""

        def read() -> ModelFile:
            self._file, self.change = file, None
            self._loaded = self._latest = self._statuses()
            self._samples, self.missing = self._sample(), not self._loaded
            return check_again(file)

        return await self._thread.run(read)

    async def check(self, *, loaded: bool) -> None:
        """Updates `missing`, and `change` if the model is loaded. A stalled share changes neither."""
        if not self._overdue or self._overdue.done():
            looking = self._thread.run(self._look, loaded)
            if not (await asyncio.wait([looking], timeout=_PATIENCE_SECONDS))[0]:
                self._overdue = looking

    def _look(self, loaded: bool) -> None:
        statuses = self._statuses()
        self.missing = not statuses
        if loaded and statuses != self._latest:
            self._latest = statuses
            self.change = self._classify(statuses) if statuses else None  # A deleted file stays mapped.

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
            found = [path.stat() for path in names.shard_paths(self._file.path)]
        except OSError:
            return []
        return [_Status(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]

    def _sample(self) -> list[bytes]:
        samples = []
        try:
            for path, status in zip(names.shard_paths(self._file.path), self._loaded, strict=False):
                with path.open("rb", buffering=0) as file:
                    offsets = range(0, status.size, status.size // _SAMPLES + 1)
                    samples.append(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in offsets))
        except OSError:
            return []
        return samples
