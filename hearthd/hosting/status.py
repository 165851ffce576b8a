"""server.json: what a running server tells the commands. It also keeps when each model was last used."""

import fcntl
import logging
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from hearthd.models.files import read_json, write_json

log = logging.getLogger("hearthd.models")

LOCK_NAME = "server.lock"
_VERSION = 1
_PATIENCE_SECONDS = 3.0


@dataclass(frozen=True)
class Status:
    revision: int = -1  # Of the catalog that is being served.
    rows: list[dict[str, Any]] = field(default_factory=list)  # As `model list --json` shows them.
    spare_ram: int = 0
    model_memory: dict[str, int] = field(default_factory=dict)
    draft_model: str = ""  # These two are the server's settings. A command must not delete their files.
    projector: str = ""
    has_api_key: bool = False
    url: str = ""


class StatusFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "server.json"
        self._lock_path = state_dir / LOCK_NAME
        self._locks: list[TextIO] = []
        self._is_second = False
        self._failing = False

    def claim(self) -> bool:
        """Claims the state folder for this server. Returns False if another server has the folder.

        The kernel drops a dead process's locks.
        """
        # Commands test server.lock by taking it for a moment, so that lock cannot reveal another server.
        locks = {
            self._lock_path: fcntl.LOCK_SH,
            self._path.with_name("first.lock"): fcntl.LOCK_EX | fcntl.LOCK_NB,
        }
        for path, mode in locks.items():
            try:
                self._locks.append(path.open("w"))
                fcntl.flock(self._locks[-1], mode)
            except OSError as error:
                self._is_second = isinstance(error, BlockingIOError)
        return not self._is_second

    def write(self, status: Status) -> None:
        if self._is_second:
            return
        try:
            write_json(self._path, _VERSION, **asdict(status))
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning(
                    "Cannot write %s (%s), so `model list` will be out of date", self._path, error.strerror
                )
            self._failing = True

    def last(self) -> Status:
        """The status of the server that runs, or that ran last."""
        record = read_json(self._path, _VERSION)
        try:
            del record["version"]
            return Status(**record)
        except (KeyError, TypeError):
            return Status()

    def running(self, revision: int = -1) -> Status | None:
        """None if no server runs. Waits a moment for the server to take that revision of the catalog."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._is_claimed():
            status = self.last()
            if status.revision >= revision or status.revision < 0 or time.monotonic() > deadline:
                return status
            time.sleep(0.05)
        return None

    def _is_claimed(self) -> bool:
        try:
            with self._lock_path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
