"""Backs the database up, restores it, checks it and repairs it. All of these are safe while a server runs."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from hearthd.errors import HearthError
from hearthd.store import schema, search
from hearthd.store.chat_parts import StoredMessage
from hearthd.store.database import Database, connect, scratch_file

_TABLES = ("people", "keys", "usage", "chats", "messages", "files", "unsent")
_LONGEST_GAP = 20_000  # Row ids to try past a damaged page.


@dataclass(frozen=True)
class Rescue:
    harmed: list[str]  # The tables that may have lost rows.
    without_rules: list[str]  # People whose own row was lost.
    kept: Path | None  # The damaged file.


def damage(path: Path) -> str:
    """The first fault that SQLite finds in the file, or nothing."""
    try:
        with closing(connect(path)) as db:
            (found,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        return str(error)
    return "" if found == "ok" else str(found).splitlines()[-1]


def is_database(path: Path) -> bool:
    """An empty file counts, since nothing in it can be lost."""
    with suppress(sqlite3.Error), closing(connect(path, "ro")) as db:
        return not path.stat().st_size or bool(
            db.execute("SELECT 1 FROM sqlite_master WHERE name = 'keys'").fetchone()
        )
    return False


def summary(path: Path) -> str:
    with closing(connect(path)) as db:
        keys = db.execute("SELECT count(*) FROM keys WHERE NOT revoked").fetchone()[0]
        chats = db.execute("SELECT count(leaf) FROM chats").fetchone()[0] if schema.version_of(db) > 1 else 0
    return f"{keys} key{'s' * (keys != 1)} and {chats} chat{'s' * (chats != 1)}"


def working_keys(path: Path) -> dict[str, str] | None:
    """Their names, by hash. None if the file cannot say."""
    with suppress(sqlite3.Error), closing(connect(path)) as db:
        return dict(db.execute("SELECT hash, name FROM keys WHERE NOT revoked ORDER BY name"))
    return None


def write_backup(database: Database, out: BinaryIO) -> str:
    """Returns what it holds."""
    with _scratch(database) as copy:
        with database.reading() as source, closing(connect(copy)) as target:
            source.backup(target)
        if damage(copy):
            raise database.unusable("is damaged, so it was not backed up", repair=True)
        with copy.open("rb") as file:
            shutil.copyfileobj(file, out)
        return summary(copy)


def restore(database: Database, source: BinaryIO, name: str) -> Path | None:
    """Returns where the database that it replaced was kept."""
    with _scratch(database) as copy:
        with copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        if fault := damage(copy):
            raise HearthError(
                f"{name} is damaged, or is no backup of hearthd ({fault}). Nothing was changed."
            )
        with closing(connect(copy)) as db, db:
            if schema.version_of(db) > schema.VERSION:
                raise HearthError(f"{name} was written by a newer hearthd. Upgrade this one.")
            if not (schema.version_of(db) and is_database(copy)):
                raise HearthError(f"{name} is no backup of hearthd. Nothing was changed.")
            db.execute("BEGIN")
            schema.migrate(db)
        return _replace(database, copy, "before-restore")


def repair(database: Database) -> Rescue:
    """Copies every row that can be read to a new file."""
    with _scratch(database) as copy:
        with closing(connect(database.path)) as old, closing(connect(copy)) as new, new:
            try:
                version = schema.version_of(old)
                tables = {name for (name,) in old.execute("SELECT name FROM sqlite_master")}
            except sqlite3.DatabaseError:
                version = 0
            if not 0 < version <= schema.VERSION:
                raise database.unusable("holds nothing that this version can rescue")
            new.execute("BEGIN")
            schema.migrate(new, version)
            harmed = [table for table in _TABLES if table in tables and not _copy_rows(old, new, table)]
            schema.migrate(new)
            without_rules = _mend_people(new)
            _mend_chats(new)
        return Rescue(harmed, without_rules, _replace(database, copy, "before-repair"))


@contextmanager
def _scratch(database: Database) -> Iterator[Path]:
    try:
        database.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with scratch_file(database.path.parent) as copy:
            yield copy
    except (OSError, sqlite3.Error) as error:
        raise HearthError(
            f"cannot copy the database: {getattr(error, 'strerror', None) or error}."
        ) from error


def _replace(database: Database, copy: Path, reason: str) -> Path | None:
    present = database.path.exists() and database.path.stat().st_size > 0
    sound = present and not damage(database.path)
    kept = database.keep_copy(reason if sound else "damaged") if present else None
    if sound:  # Under SQLite's lock, so that a server's transaction sees the old or the new.
        with closing(connect(copy)) as source, closing(connect(database.path)) as target:
            source.backup(target)
    else:
        Path(f"{database.path}-journal").unlink(missing_ok=True)
        copy.replace(database.path)
    return kept


def _copy_rows(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> bool:
    """Returns whether all were readable. A scan ends at a damaged page, but a row id can jump past it."""

    def insert(row: Any) -> None:
        new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    after, failures, whole = 0, 0, True
    while failures < _LONGEST_GAP:
        try:
            found = old.execute(f"SELECT rowid, * FROM {table} WHERE rowid > ? LIMIT 1", (after,)).fetchone()
        except sqlite3.DatabaseError:
            after, failures, whole = after + 1, failures + 1, False
            with suppress(sqlite3.DatabaseError):
                for row in old.execute(f"SELECT * FROM {table} WHERE rowid = ?", (after,)):
                    insert(row)
            continue
        if not found:
            break
        after, failures = found[0], 0
        insert(found[1:])
    return whole


def _mend_people(db: sqlite3.Connection) -> list[str]:
    """Gives every key and chat a person again. Returns the names of those that it made."""
    (last,) = db.execute("SELECT coalesce(max(rowid), 0) FROM people").fetchone()
    db.execute(
        "INSERT OR IGNORE INTO people (id, name, created) SELECT person, name, created FROM keys WHERE "
        "NOT revoked"
    )
    db.execute(
        "INSERT OR IGNORE INTO people (id, name, created) SELECT person, 'rescued ' || person, 0 FROM chats"
    )
    return [name for (name,) in db.execute("SELECT name FROM people WHERE rowid > ?", (last,))]


def _mend_chats(db: sqlite3.Connection) -> None:
    """Rebuilds the index, and closes the gaps that lost rows have left."""
    for table in ("messages", "files", "unsent"):
        db.execute(f"DELETE FROM {table} WHERE chat NOT IN (SELECT number FROM chats)")
    db.execute("DELETE FROM unsent WHERE (chat, id) NOT IN (SELECT chat, id FROM files)")
    for chat, title, leaf in db.execute("SELECT number, title, leaf FROM chats").fetchall():
        files = {each for (each,) in db.execute("SELECT id FROM files WHERE chat = ?", (chat,))}
        rows = db.execute("SELECT json FROM messages WHERE chat = ? ORDER BY number", (chat,)).fetchall()
        db.execute("DELETE FROM messages WHERE chat = ?", (chat,))
        kept: list[str] = []
        for (text,) in rows:
            with suppress(ValueError):
                message = StoredMessage.model_validate_json(text)
                if message.parent and message.parent not in kept:
                    message.parent = kept[-1] if kept else None
                message.files = [file for file in message.files if file.id in files]
                kept.append(message.id)
                row = (chat, len(kept), message.id, message.model_dump_json(exclude_defaults=True))
                db.execute("INSERT INTO messages VALUES (?, ?, ?, ?)", row)
                search.index(db, chat, len(kept), message.searched_text)
        search.index(db, chat, 0, title)
        if leaf not in kept:
            db.execute("UPDATE chats SET leaf = ? WHERE number = ?", (kept[-1] if kept else None, chat))
