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

# "overwritten": the loaded weights are corrupt. "outdated": they are intact, but the file should be reloaded.
Change = Literal["overwritten", "outdated"] | None

_SAMPLES = 32
_SAMPLE_BYTES = 1024
_PATIENCE_SECONDS = 2.0


class _Status(NamedTuple):
    inode: int
    size: int
    changed_at: int  # The ctime. Unlike the modification time, a copy cannot preserve it.


class FileWatch:
    """Reads on a thread of its own, because the file may be on a network share that stalls."""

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
        """Call before a load. Returns the file as it is now, and later changes count from this moment."""

        def read() -> ModelFile:
            self._file = file
            self.change = None
            self._loaded = self._statuses()
            self._latest = self._loaded
            self._samples = self._sample()
            self.missing = not self._loaded
            return check_again(file)

        return await self._thread.run(read)

    async def check(self, *, loaded: bool) -> None:
        """Updates `missing`, and `change` if the model is loaded. A stalled share changes neither."""
        if not self._overdue or self._overdue.done():
            looking = self._thread.run(self._look, loaded)
            done, _ = await asyncio.wait([looking], timeout=_PATIENCE_SECONDS)
            if not done:
                self._overdue = looking

    def _look(self, loaded: bool) -> None:
        statuses = self._statuses()
        self.missing = not statuses
        if loaded and statuses != self._latest:
            self._latest = statuses
            self.change = self._classify(statuses) if statuses else None  # A deleted file stays mapped.

    def _classify(self, statuses: list[_Status]) -> Change:
        shards = zip(self._loaded, statuses, self._samples, self._sample(), strict=False)
        for old, new, old_sample, new_sample in shards:
            # Samples tell a write from a touch or a chmod. A write that they miss is still loaded afresh.
            if old.inode == new.inode and (old.size != new.size or old_sample != new_sample):
                return "overwritten"
        try:
            check_again(self._file)
        except HearthError as error:
            log.warning("Keeping the loaded %s, because its new file is unusable: %s", self._file.name, error)
            return None
        return "outdated"

    def _statuses(self) -> list[_Status]:
        try:
            stats = [path.stat() for path in names.shard_paths(self._file.path)]
        except OSError:
            return []
        return [_Status(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]

    def _sample(self) -> list[bytes]:
        samples = []
        try:
            for path, status in zip(names.shard_paths(self._file.path), self._loaded, strict=False):
                with path.open("rb", buffering=0) as file:
                    offsets = range(0, status.size, status.size // _SAMPLES + 1)
                    pieces = [os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets]
                    samples.append(b"".join(pieces))
        except OSError:
            return []
        return samples
