"""Whole database files: opening one, making a copy safely, and the folder where hearthd keeps its copies."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

LATEST = "latest.db"  # A link in backups/, to a file elsewhere.
_SCRATCH = ".hearthd.db."
LOCK_SECONDS = 30


class Backup(NamedTuple):
    path: Path
    made: float


def connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """Never creates the file, which SQLite would do with a mode that others can read."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=LOCK_SECONDS, isolation_level=None)


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """An empty private file, to be moved into place when it is whole. Use it within `maintenance`."""
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=_SCRATCH)
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def move_into_place(part: Path, target: Path) -> None:
    """The folder is synced too, or a power cut could undo the move."""
    part.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(folder)
    os.close(folder)


@contextmanager
def filling(path: Path) -> Iterator[sqlite3.Connection]:
    """A scratch file as a database. It needs no journal, since it is thrown away if anything fails."""
    with closing(connect(path)) as db, db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA secure_delete = 1; PRAGMA auto_vacuum = 2; BEGIN")
        yield db


def let_shrink(db: sqlite3.Connection) -> None:
    """Rewrites a file from before format 3, so that it can give freed pages back. Failing is harmless."""
    with suppress(sqlite3.OperationalError):
        if not db.execute("PRAGMA auto_vacuum").fetchone()[0]:
            db.executescript("PRAGMA auto_vacuum = 2; VACUUM")


class BackupFolder:
    """backups/ in the state folder: copies from before a migration, restore or repair, and links."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self.path = database.with_name("backups")

    @contextmanager
    def maintenance(self, *, wait: bool = True) -> Iterator[None]:
        """One process at a time may copy the database. So any scratch file that it finds is left over."""
        self._database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(self._database.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            for path in [*self._database.parent.glob(f"{_SCRATCH}*"), *self.path.glob(f"{_SCRATCH}*")]:
                # A link stays while its file is out of reach: on a disk that is not mounted, or root's.
                with suppress(OSError):
                    file = path.resolve()
                    if file.name.startswith(_SCRATCH) and file.parent.exists():
                        file.unlink(missing_ok=True)
                        path.unlink()
            yield
        finally:
            os.close(folder)

    def keep_copy(self, db: sqlite3.Connection, reason: str) -> Path:
        """Copies the file as it is. `db` is from `locked`."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        while True:
            copy = self.path / f"{datetime.now():%Y-%m-%d-%H%M%S}-{reason}.db"
            if not copy.exists():
                break
            time.sleep(0.2)
        with scratch_file(self.path) as part:
            try:
                # Through SQLite: closing a plain descriptor of the file would drop this process's locks.
                with closing(connect(part)) as target:
                    db.backup(target)
            except sqlite3.DatabaseError:
                shutil.copyfile(self._database, part)
            move_into_place(part, copy)
        return copy

    def link(self, name: str, path: Path) -> None:
        """Records where a backup is. On a full disk, the backup matters more than its record."""
        with suppress(OSError):
            self.path.mkdir(mode=0o700, exist_ok=True)
            (self.path / name).unlink(missing_ok=True)
            (self.path / name).symlink_to(path.absolute())

    def latest(self) -> Backup | None:
        """The newest of hearthd's own copies, and of the files that `backup` wrote."""
        backups = []
        for path in self.path.glob("*.db"):
            if not path.name.endswith("damaged.db"):
                target = path.readlink() if path.is_symlink() else path
                backups.append(Backup(target, path.lstat().st_mtime))
        return max(backups, key=lambda backup: backup.made, default=None)
