"""Writes a backup to --backup-dir each day, and keeps the last few."""

import asyncio
import contextlib
import logging
from datetime import date
from pathlib import Path

from hearthd.errors import HearthError, shutting_down
from hearthd.store.backup import write_backup
from hearthd.store.database import Database
from hearthd.threads import in_own_thread

log = logging.getLogger("hearthd")

_KEPT = 7
_STOP_SECONDS = 5
_CHECK_SECONDS = 600


class DailyBackups:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self.problem = ""  # Why the latest try failed.

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        self._stopping.set()
        if self._task:
            await asyncio.wait([self._task], timeout=_STOP_SECONDS)  # Its disk may have stalled.

    async def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                await in_own_thread(self._write_if_due)
                self.problem = ""
            except (HearthError, OSError) as error:
                if str(error) != self.problem and not self._stopping.is_set():
                    log.error("Today's backup is not made yet: %s", error)
                self.problem = str(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._stopping.wait()

    def _write_if_due(self) -> None:
        with self._database.reading() as db:
            (identity,) = db.execute("SELECT value FROM identity").fetchone()
        target = self._folder / f"hearthd-{date.today()}-{identity}.db"
        if target.exists():
            return
        # The folder is never made here: if it is missing, its disk may not be mounted.
        write_backup(self._database, target, keep_going=self._check_running)
        earlier = sorted(set(self._folder.glob(f"hearthd-????-??-??-{identity}.db")) - {target})
        earlier_kept = _KEPT - 1  # Today's backup counts too.
        for old in earlier[:-earlier_kept]:
            old.unlink()
        log.info("Wrote a backup to %s", target)

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise shutting_down()
