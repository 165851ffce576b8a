"""Rescues what can still be read of a damaged database."""

import json
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hearthd.store import schema, search
from hearthd.store.backup import copying, drop_orphans, replace_with
from hearthd.store.chat_parts import StoredMessage
from hearthd.store.copies import filling
from hearthd.store.database import Database
from hearthd.store.rules import NOTHING

_TABLES = (*schema.HOUSEHOLD_TABLES, "chats", "messages", "files", "texts", "unsent", "uploads")
_LONGEST_GAP = 20_000  # Row ids to try past a damaged page.


@dataclass(frozen=True)
class Rescue:
    harmed: list[str]  # The tables that may have lost rows.
    without_rules: list[str]  # People whose own row was lost.
    kept: Path | None  # The damaged file.


def rescue(database: Database) -> Rescue:
    """Copies every row that can be read to a new file. A running server waits meanwhile."""
    with copying(database, database.path.parent) as copy, database.locked() as old:
        try:
            version = schema.version_of(old)
            tables = {name for (name,) in old.execute("SELECT name FROM sqlite_master")}
        except sqlite3.DatabaseError:
            version = 0
        if not 0 < version <= schema.VERSION:
            raise database.unusable("holds nothing that this version can rescue")
        with filling(copy) as new:
            schema.migrate(new, version)
            harmed = [table for table in _TABLES if table in tables and not _copy_rows(old, new, table)]
            schema.migrate(new)
            without_rules = _mend_people(new)
            _mend_chats(new)
        return Rescue(harmed, without_rules, replace_with(copy, database, old, "damaged"))


def _copy_rows(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> bool:
    """Returns whether every row was read. A scan ends at a damaged page, but a row id can jump past it."""

    def insert(row: Any) -> None:
        new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    rowid = 0
    failures = 0
    all_readable = True
    while failures < _LONGEST_GAP:
        try:
            next_row = old.execute(
                f"SELECT rowid, * FROM {table} WHERE rowid > ? LIMIT 1", (rowid,)
            ).fetchone()
        except sqlite3.DatabaseError:
            rowid += 1
            failures += 1
            all_readable = False
            with suppress(sqlite3.DatabaseError):
                for row in old.execute(f"SELECT * FROM {table} WHERE rowid = ?", (rowid,)):
                    insert(row)
            continue
        if not next_row:
            break
        rowid = next_row[0]
        failures = 0
        insert(next_row[1:])
    return all_readable


def _mend_people(db: sqlite3.Connection) -> list[str]:
    """Gives every key, chat and library a person again. Returns the names of the people it recreated.

    Their rules are lost, so they may use no model until the owner has set their hours.
    """
    (last_rowid,) = db.execute("SELECT coalesce(max(rowid), 0) FROM people").fetchone()
    insert = "INSERT OR IGNORE INTO people (id, name, created)"
    db.execute(f"{insert} SELECT person, name, created FROM keys WHERE NOT revoked")
    # The people still missing have no key, or a key whose name another person has.
    for rows in ("keys WHERE NOT revoked", "chats", "libraries WHERE person NOT NULL"):
        db.execute(f"{insert} SELECT person, 'rescued ' || person, 0 FROM {rows}")
    no_hours = json.dumps({"hours": [NOTHING]})
    db.execute("UPDATE people SET rules = ? WHERE rowid > ?", (no_hours, last_rowid))
    return [name for (name,) in db.execute("SELECT name FROM people WHERE rowid > ?", (last_rowid,))]


def _mend_chats(db: sqlite3.Connection) -> None:
    """Closes the gaps that lost rows have left, and rebuilds the index."""
    drop_orphans(db)
    db.execute("DELETE FROM unsent WHERE (chat, id) NOT IN (SELECT chat, id FROM files)")
    for chat, leaf in db.execute("SELECT number, leaf FROM chats").fetchall():
        files = {file_id for (file_id,) in db.execute("SELECT id FROM files WHERE chat = ?", (chat,))}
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
        if leaf not in kept:
            db.execute("UPDATE chats SET leaf = ? WHERE number = ?", (kept[-1] if kept else None, chat))
    search.rebuild(db)
