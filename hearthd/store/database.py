"""hearthd.db: opens it, migrates it, and says what to do when it cannot be used."""

import errno
import logging
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.store import catalog, schema
from hearthd.store.copies import (
    LOCK_SECONDS,
    BackupFolder,
    connect,
    filling,
    let_shrink,
    move_into_place,
    scratch_file,
)

log = logging.getLogger(__name__)

NAME = "hearthd.db"
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_RESERVE_BYTES = 2 << 20
_FULL_DISK_BYTES = 1 << 16  # With less free space than this, an error is blamed on the disk.
_SHRINK_PAGES = 128  # In one transaction, whose journal must fit in the reserve.


class Database:
    """Opens the file afresh for each transaction, so any thread or process may use it.

    It keeps SQLite's rollback journal. A write-ahead log would hold on to deleted text, and be a second file
    to move. So a reader holds off writers, and every transaction must be short.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / NAME
        self.backups = BackupFolder(self.path)
        self._reserve = state_dir / "reserve"
        self._writer = threading.Lock()  # SQLite's own lock makes waiters sleep for longer and longer.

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
        self._import_shelf()
        self._fill_reserve()
        with self.reading():
            return self

    def tidy(self) -> None:
        """Removes what a backup or a delete that was cut short has left."""
        with suppress(OSError), self.backups.maintenance(wait=False):
            pass
        with suppress(HearthError), self.removing():
            pass

    def is_outdated(self) -> bool:
        with suppress(HearthError), self._transaction("BEGIN") as db:
            return 0 < schema.version_of(db) < schema.VERSION
        return False

    def stamp(self) -> tuple[int, int]:
        """A value that changes when the file does, except within one tick of the file system's clock."""
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ctime_ns, status.st_size
        return 0, 0

    def _import_shelf(self) -> None:
        """Takes in release 1.1's catalog, if its file is there. What the database has already is kept."""
        path = self.path.with_name(catalog.SHELF)
        if not path.exists():
            return
        with self.backups.maintenance(), suppress(FileNotFoundError):  # Another process may have been first.
            path.stat()
            with self.writing() as db:
                saved = catalog.read_shelf(path)
                if present := catalog.read_catalog(db):
                    saved.models |= present.models
                    saved.options |= present.options
                    saved.defaults |= present.defaults
                catalog.write_catalog(db, saved)
            self.backups.path.mkdir(mode=0o700, exist_ok=True)
            path.replace(self.backups.path / path.name)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN") as db:
            self._check_version(db)
            yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """When the block has ended, its changes are on the disk."""
        with ExitStack() as held:
            if self._writer.acquire(timeout=LOCK_SECONDS):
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
                time.sleep(0.002)  # Gives a waiting writer its turn.
                with self.writing() as db:
                    more = _shrink(db)
        finally:
            self._fill_reserve()

    @contextmanager
    def locked(self) -> Iterator[sqlite3.Connection]:
        """A connection that keeps all others out until the block ends, unless the file is beyond use."""
        with closing(connect(self.path)) as db:
            try:
                # The mode is set last. In it, SQLite would keep a read lock while it waits for a writer,
                # and that writer could then never commit.
                db.executescript("BEGIN EXCLUSIVE; PRAGMA locking_mode = EXCLUSIVE; ROLLBACK")
            except sqlite3.DatabaseError as error:
                if not error.sqlite_errorname.startswith(_DAMAGE):
                    raise
            yield db

    def unusable(self, state: str, *, repair: bool = False) -> HearthError:
        backup = self.backups.latest()
        fixes = []
        if repair:
            fixes.append("`python app.py repair` rescues what can still be read")
        if backup:
            fixes.append(f"`python app.py restore {backup.path}` brings back the last backup")
        else:
            fixes.append("`python app.py restore FILE` brings back a backup")
        if not repair:
            fixes.append("a start without the file begins with no keys and no chats")
        return HearthError(f"{self.path} {state}. {'; '.join(fixes)}.", status=503, code="database_unusable")

    def _create(self) -> None:
        """The file appears complete, so that an empty file always means damage and never a first start."""
        if backup := self.backups.latest():
            log.warning(
                "%s is missing, so a new one is made, with no keys and no chats. "
                "`python app.py restore %s` brings back the last backup.",
                self.path,
                backup.path,
            )
        with self._explained(), self.backups.maintenance(), scratch_file(self.path.parent) as part:
            with filling(part) as db:
                schema.migrate(db)
            if not self.path.exists():  # Otherwise another process was first.
                move_into_place(part, self.path)

    def _migrate(self) -> None:
        with self._explained(), self.backups.maintenance(), self.locked() as db:
            if schema.version_of(db) < schema.VERSION:  # Otherwise another process was first.
                self.backups.keep_copy(db, f"before-format-{schema.VERSION}")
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
            if name == "SQLITE_FULL" or shutil.disk_usage(self.path.parent).free < _FULL_DISK_BYTES:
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
