"""hearthd.db: opens it, migrates it, and says what to do when it cannot be used."""

import errno
import fcntl
import logging
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from hearthd.errors import HearthError
from hearthd.store import catalog, schema

log = logging.getLogger(__name__)

NAME = "hearthd.db"
LATEST = "latest.db"  # A link in backups/, to a file elsewhere.
_SCRATCH = f".{NAME}."
_LOCK_SECONDS = 30
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_RESERVE_BYTES = 2 << 20
_SHRINK_PAGES = 128  # In one transaction, whose journal must fit in the reserve.


class Backup(NamedTuple):
    path: Path
    made: float


def connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """It never makes the file, which SQLite would do with a mode that others can read."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None)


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
    with suppress(OSError):  # Some network file systems cannot.
        os.fsync(folder)
    os.close(folder)


@contextmanager
def filling(path: Path) -> Iterator[sqlite3.Connection]:
    """A scratch file as a database. It needs no journal, since it is thrown away if anything fails."""
    with closing(connect(path)) as db, db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA secure_delete = 1; PRAGMA auto_vacuum = 2; BEGIN")
        yield db


def let_shrink(db: sqlite3.Connection) -> None:
    """Rewrites a file from before format 3, so that it can give freed pages back. It works without, too."""
    with suppress(sqlite3.OperationalError):
        if not db.execute("PRAGMA auto_vacuum").fetchone()[0]:
            db.executescript("PRAGMA auto_vacuum = 2; VACUUM")


class Database:
    """Opens the file afresh for each transaction, so any thread or process may use it.

    It keeps SQLite's rollback journal. A write-ahead log would hold on to deleted text, and be a second file
    to move. So a reader holds off writers, and every transaction must be short.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / NAME
        self.backups = state_dir / "backups"
        self._reserve = state_dir / "reserve"
        self._writer = threading.Lock()  # SQLite's own wait is by sleeping, for longer and longer.

    def prepare(self) -> "Database":
        """Make the file, or bring it to this version's format."""
        folder = self.path.parent
        try:
            if not self.path.exists():
                self._create()
            self.path.chmod(0o600)
            if self.is_outdated():
                self._migrate()
        except OSError as error:
            full = error.errno == errno.ENOSPC
            fix = "Free some space" if full else "Choose another --state-dir, or run as its owner"
            raise HearthError(f"cannot use {folder}: {error.strerror}. {fix}.") from error
        with suppress(HearthError):  # Only the models need it, and they try again.
            self.import_shelf()
        self._fill_reserve()
        with self.reading():
            return self

    def tidy(self) -> None:
        """Removes what a backup or a delete that was cut short has left."""
        with suppress(OSError), self.maintenance(wait=False):
            pass
        with suppress(HearthError), self.removing():
            pass

    def is_outdated(self) -> bool:
        with suppress(HearthError), self._transaction("BEGIN") as db:
            return 0 < schema.version_of(db) < schema.VERSION
        return False

    def stamp(self) -> tuple[int, int]:
        """It changes when the file does, unless that is within one tick of the file system's clock."""
        with suppress(OSError):
            return (status := self.path.stat()).st_ctime_ns, status.st_size
        return 0, 0

    def import_shelf(self) -> None:
        """Takes in release 1.1's catalog, if its file is there. What the database has already is kept."""
        if not (path := self.path.with_name(catalog.SHELF)).exists():
            return
        with self.maintenance(), suppress(FileNotFoundError):  # Another process may have been first.
            path.stat()
            with self.writing() as db:
                saved = catalog.read_shelf(path)
                if present := catalog.read_catalog(db):
                    saved.models |= present.models
                    saved.options |= present.options
                    saved.defaults |= present.defaults
                catalog.write_catalog(db, saved)
            self.backups.mkdir(mode=0o700, exist_ok=True)
            path.replace(self.backups / path.name)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN") as db:
            self._check_version(db)
            yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """When the block has ended, its changes are on the disk."""
        with ExitStack() as held:
            if self._writer.acquire(timeout=_LOCK_SECONDS):
                held.callback(self._writer.release)
            db = held.enter_context(self._transaction("BEGIN IMMEDIATE"))
            self._check_version(db)
            yield db

    @contextmanager
    def removing(self) -> Iterator[sqlite3.Connection]:
        """As `writing`, but it works on a full disk, and then gives the freed pages back a few at a time."""
        with suppress(OSError):
            if shutil.disk_usage(self.path.parent).free < _RESERVE_BYTES:
                self._reserve.unlink()
        try:
            with self.writing() as db:
                # Shrinking overwrites the freed pages. Zeroing them here would put them all in the journal.
                if db.execute("PRAGMA auto_vacuum").fetchone()[0]:
                    db.execute("PRAGMA secure_delete = FAST")
                yield db
                more = _shrink(db)
            while more:
                time.sleep(0.002)  # A writer that waits goes now.
                with self.writing() as db:
                    more = _shrink(db)
        finally:
            self._fill_reserve()

    @contextmanager
    def maintenance(self, *, wait: bool = True) -> Iterator[None]:
        """One process at a time may copy the database. So any scratch file that it finds is left over."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            for path in [*self.path.parent.glob(f"{_SCRATCH}*"), *self.backups.glob(f"{_SCRATCH}*")]:
                # A link stays while its file is out of reach: on a disk that is not mounted, or root's.
                with suppress(OSError):
                    if (file := path.resolve()).name.startswith(_SCRATCH) and file.parent.exists():
                        file.unlink(missing_ok=True)
                        path.unlink()
            yield
        finally:
            os.close(folder)

    @contextmanager
    def locked(self) -> Iterator[sqlite3.Connection]:
        """A connection that keeps all others out until the block ends, unless the file is beyond use."""
        with closing(connect(self.path)) as db:
            try:
                db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
            except sqlite3.DatabaseError as error:
                if not error.sqlite_errorname.startswith(_DAMAGE):
                    raise
            yield db

    def keep_copy(self, db: sqlite3.Connection, reason: str) -> Path:
        """Copies the file as it is. `db` is from `locked`."""
        self.backups.mkdir(mode=0o700, exist_ok=True)
        while (copy := self.backups / f"{datetime.now():%Y-%m-%d-%H%M%S}-{reason}.db").exists():
            time.sleep(0.2)
        with scratch_file(self.backups) as part:
            try:
                # Through SQLite: closing a plain descriptor of the file would drop this process's locks.
                with closing(connect(part)) as target:
                    db.backup(target)
            except sqlite3.DatabaseError:
                shutil.copyfile(self.path, part)
            move_into_place(part, copy)
        return copy

    def link(self, name: str, path: Path) -> None:
        """Records where a backup is. On a full disk, the backup matters more than its record."""
        with suppress(OSError):
            self.backups.mkdir(mode=0o700, exist_ok=True)
            (self.backups / name).unlink(missing_ok=True)
            (self.backups / name).symlink_to(path.absolute())

    def last_backup(self) -> Backup | None:
        """The newest of hearthd's own copies, and of the files that `backup` wrote."""
        copies = [each for each in self.backups.glob("*.db") if not each.name.endswith("damaged.db")]
        found = [
            Backup(each.readlink() if each.is_symlink() else each, each.lstat().st_mtime) for each in copies
        ]
        return max(found, key=lambda backup: backup.made, default=None)

    def unusable(self, state: str, *, repair: bool = False) -> HearthError:
        backup = self.last_backup()
        fixes = [
            *(["`python app.py repair` rescues what can still be read"] if repair else []),
            f"`python app.py restore {backup.path}` brings back the last backup"
            if backup
            else "`python app.py restore FILE` brings back a backup",
            *([] if repair else ["a start without the file begins with no keys and no chats"]),
        ]
        return HearthError(f"{self.path} {state}. {'; '.join(fixes)}.", status=503, code="database_unusable")

    def _create(self) -> None:
        """It appears whole, so that an empty file always means damage and never a first start."""
        if backup := self.last_backup():
            log.warning(
                "%s is missing, so a new one is made, with no keys and no chats. "
                "`python app.py restore %s` brings back the last backup.",
                self.path,
                backup.path,
            )
        with self._explained(), self.maintenance(), scratch_file(self.path.parent) as part:
            with filling(part) as db:
                schema.migrate(db)
            if not self.path.exists():  # Otherwise another process was first.
                move_into_place(part, self.path)

    def _migrate(self) -> None:
        with self._explained(), self.maintenance(), self.locked() as db:
            if schema.version_of(db) < schema.VERSION:  # Otherwise another process was first.
                self.keep_copy(db, f"before-format-{schema.VERSION}")
                with db:
                    db.executescript("PRAGMA secure_delete = 1; BEGIN")
                    schema.migrate(db)
                let_shrink(db)

    def _fill_reserve(self) -> None:
        """Even a delete needs space for its journal. Random bytes take that space on any file system."""
        with suppress(OSError):
            if not self._reserve.exists() and shutil.disk_usage(self.path.parent).free >= _RESERVE_BYTES:
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def _check_version(self, db: sqlite3.Connection) -> None:
        version = schema.version_of(db)
        if version > schema.VERSION:
            raise HearthError(
                f"{self.path} was written by a newer hearthd. Upgrade this one.",
                status=503,
                code="database_unusable",
            )
        if not version:
            raise self.unusable("is empty, though it should hold the keys")
        if version < schema.VERSION:
            raise HearthError(
                f"{self.path} was replaced by an older one. Restart hearthd.",
                status=503,
                code="database_unusable",
            )

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._explained(), closing(connect(self.path)) as db, db:
            # EXTRA also syncs the journal's removal, without which a power cut could undo a commit.
            db.executescript("PRAGMA secure_delete = 1; PRAGMA foreign_keys = 1; PRAGMA synchronous = EXTRA")
            db.execute(begin)
            yield db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: sqlite3.Error) -> HearthError:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(_DAMAGE):
            return self.unusable("is damaged", repair=True)
        if name == "SQLITE_CONSTRAINT_FOREIGNKEY":
            return HearthError("This person has been removed.", status=401, code="invalid_api_key")
        with suppress(OSError):
            if name != "SQLITE_FULL" and not self.path.exists():
                return self.unusable("has been deleted")
            if name == "SQLITE_FULL" or shutil.disk_usage(self.path.parent).free < 1 << 16:
                message = (
                    f"The server's disk is full, so nothing can be saved in {self.path}. Free some space."
                )
                return HearthError(message, status=507, code="disk_full")
        return HearthError(f"cannot use {self.path}: {error}", status=503, code="database_unusable")


def _shrink(db: sqlite3.Connection) -> bool:
    """Moves pages from the file's end into free ones. Returns whether there are more to move."""
    free, shrinks = db.execute("SELECT * FROM pragma_freelist_count, pragma_auto_vacuum").fetchone()
    for _ in range(min(free, _SHRINK_PAGES)):
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return bool(shrinks and free > _SHRINK_PAGES)
