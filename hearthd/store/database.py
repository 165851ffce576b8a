"""hearthd.db: opens it, migrates it, and says what to do when it cannot be used."""

import logging
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.store import schema

log = logging.getLogger(__name__)

NAME = "hearthd.db"
_LOCK_SECONDS = 30
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """It never makes the file, which SQLite would do with a mode that others can read."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None)


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """An empty private file, to be moved into place when it is whole."""
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=f".{NAME}.")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


class Database:
    """Opens the file afresh for each transaction, so any thread or process may use it.

    It keeps SQLite's rollback journal. A write-ahead log would hold on to deleted text, and be a second file
    to move.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / NAME
        self.backups = state_dir / "backups"

    def prepare(self) -> "Database":
        """Make the file, or bring it to this version's format."""
        folder = self.path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                if backup := self.last_backup():
                    log.warning(
                        "%s is missing, so a new one is made, with no keys and no chats. "
                        "`python app.py restore %s` brings back the last backup.",
                        self.path,
                        backup,
                    )
                self._create()
            self.path.chmod(0o600)
            with self._transaction("BEGIN") as db:
                version = schema.version_of(db)
            if 0 < version < schema.VERSION:
                with self._transaction("BEGIN IMMEDIATE") as db:
                    if schema.version_of(db) == version:  # Another process may have done the same.
                        self.keep_copy(f"before-format-{schema.VERSION}")
                        schema.migrate(db)
        except OSError as error:
            raise HearthError(
                f"cannot use {folder}: {error.strerror}. Choose another --state-dir, or run as its owner."
            ) from error
        with self.reading():
            return self

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN") as db:
            self._check_version(db)
            yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """When the block has ended, its changes are on the disk."""
        with self._transaction("BEGIN IMMEDIATE") as db:
            self._check_version(db)
            yield db

    def keep_copy(self, reason: str) -> Path:
        """Copies the file as it is. The caller holds off writers, or knows that the file is damaged."""
        self.backups.mkdir(mode=0o700, exist_ok=True)
        copy = self.backups / f"{datetime.now():%Y-%m-%d-%H%M%S}-{reason}.db"
        with scratch_file(self.backups) as part:
            try:
                # Through SQLite: closing a plain descriptor of the file would drop this process's locks.
                with closing(connect(self.path)) as source, closing(connect(part)) as target:
                    source.backup(target)
            except sqlite3.DatabaseError:
                shutil.copyfile(self.path, part)
            part.replace(copy)
        return copy

    def record_backup(self, path: Path) -> None:
        self.backups.mkdir(mode=0o700, exist_ok=True)
        link = self.backups / "latest.db"
        link.unlink(missing_ok=True)
        link.symlink_to(path)

    def last_backup(self) -> Path | None:
        """The newest of the automatic copies, and of the files that `backup` wrote."""
        copies = [each for each in self.backups.glob("*.db") if not each.name.endswith("damaged.db")]
        newest = max(copies, key=lambda each: each.lstat().st_mtime, default=None)
        return newest.readlink() if newest and newest.is_symlink() else newest

    def unusable(self, state: str, *, repair: bool = False) -> HearthError:
        backup = self.last_backup()
        fixes = [
            *(["`python app.py repair` rescues what can still be read"] if repair else []),
            f"`python app.py restore {backup}` brings back the last backup"
            if backup
            else "`python app.py restore FILE` brings back a backup",
            *([] if repair else ["a start without the file begins with no keys and no chats"]),
        ]
        return HearthError(f"{self.path} {state}. {'; '.join(fixes)}.", status=503, code="database_unusable")

    def _create(self) -> None:
        """It appears whole, so that an empty file always means damage and never a first start."""
        with scratch_file(self.path.parent) as part:
            with closing(connect(part)) as db, db:
                db.execute("BEGIN")
                schema.migrate(db)
            try:
                os.link(part, self.path)
            except FileExistsError:
                pass  # Another process was first.
            except OSError:
                part.replace(self.path)  # This file system has no links.

    def _check_version(self, db: sqlite3.Connection) -> None:
        version = schema.version_of(db)
        if version > schema.VERSION:
            raise HearthError(f"{self.path} was written by a newer hearthd. Upgrade this one.", status=503)
        if not version:
            raise self.unusable("is empty, though it should hold the keys")
        if version < schema.VERSION:
            raise HearthError(f"{self.path} was replaced by an older one. Restart hearthd.", status=503)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(connect(self.path)) as db, db:
                # EXTRA also syncs the journal's removal, without which a power cut could undo a commit.
                db.executescript(
                    "PRAGMA secure_delete = 1; PRAGMA foreign_keys = 1; PRAGMA synchronous = EXTRA"
                )
                db.execute(begin)
                yield db
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: sqlite3.Error) -> HearthError:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(_DAMAGE):
            return self.unusable("is damaged", repair=True)
        if name == "SQLITE_CONSTRAINT_FOREIGNKEY":
            return HearthError("This person has been removed.", status=401, code="invalid_api_key")
        with suppress(OSError):
            if not self.path.exists():
                return self.unusable("has been deleted")
            if name == "SQLITE_FULL" or shutil.disk_usage(self.path.parent).free < 1 << 16:
                message = (
                    f"The server's disk is full, so nothing can be saved in {self.path}. Free some space."
                )
                return HearthError(message, status=507, code="disk_full")
        return HearthError(f"cannot use {self.path}: {error}", status=503, code="database_unusable")
