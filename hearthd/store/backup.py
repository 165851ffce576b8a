"""Backs the database up, restores it and checks it. All of these are safe while a server runs."""

import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from hearthd.errors import HearthError
from hearthd.store import catalog, schema
from hearthd.store.copies import LATEST, connect, filling, let_shrink, move_into_place, scratch_file
from hearthd.store.database import Database

_SYNC_PAGES = 256  # A backup is synced in small steps, or the server's own syncs would wait behind it.


def damage(path: Path) -> str:
    """The first fault that SQLite finds in the file, or nothing."""
    with closing(connect(path)) as db:
        return _fault(db)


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
    key_noun = "key" if keys == 1 else "keys"
    chat_noun = "chat" if chats == 1 else "chats"
    return f"{keys} {key_noun} and {chats} {chat_noun}"


def working_keys(path: Path) -> dict[str, str] | None:
    """The names of the keys that are not revoked, by hash. None if the file cannot be read."""
    with suppress(sqlite3.Error), closing(connect(path)) as db:
        return dict(db.execute("SELECT hash, name FROM keys WHERE NOT revoked ORDER BY name"))
    return None


def write_backup(
    database: Database,
    target: Path,
    *,
    keep_going: Callable[[], None] = lambda: None,
    as_owner: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """Copies a chat at a time, so that nobody waits. Each chat is whole, as it was at some moment meanwhile.

    `keep_going` may raise. The database is read, and the links to the backup are made, within `as_owner`.
    """
    with copying(database, target.parent) as part:
        with filling(part) as copy, as_owner():
            # The link lets a later run find and remove the unfinished copy if this process is killed.
            database.backups.link(f"{part.name}.link", part)
            if database.is_outdated():  # Not migrated, since the older server may still be running.
                copy.commit()
                with closing(connect(database.path)) as old:
                    old.backup(copy)
            else:
                schema.migrate(copy)
                _copy_all(database, copy, keep_going)
        move_into_place(part, target)
        with as_owner():
            database.backups.link(LATEST, target)


def restore(database: Database, source: BinaryIO, name: str) -> Path | None:
    """Returns the path where the replaced database was kept, if there was one."""
    with copying(database, database.path.parent) as copy:
        with copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        if fault := damage(copy):
            raise HearthError(
                f"{name} is damaged, or is no backup of hearthd ({fault}). Nothing was changed."
            )
        with filling(copy) as db:
            if schema.version_of(db) > schema.VERSION:
                raise HearthError(f"{name} was written by a newer hearthd. Upgrade this one.")
            if not (schema.version_of(db) and is_database(copy)):
                raise HearthError(f"{name} is no backup of hearthd. Nothing was changed.")
            schema.migrate(db)
            db.execute("DELETE FROM sign_ins WHERE expires NOT NULL")  # These links may have been used since.
            _merge_catalogs(db, _present_catalog(database))
            db.commit()
            let_shrink(db)
        if not (database.path.exists() and database.path.stat().st_size):
            _move_over(copy, database)
            return None
        with database.locked() as old:
            with filling(copy) as db:
                _keep_revocations(old, db)
                _keep_restrictions(old, db)
                _keep_sign_ins(old, db)
            return replace_with(copy, database, old, "damaged" if _fault(old) else "before-restore")


@contextmanager
def copying(database: Database, folder: Path) -> Iterator[Path]:
    """A scratch file in `folder`, for the one process that may copy the database now."""
    try:
        with database.backups.maintenance(), scratch_file(folder) as copy:
            yield copy
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise HearthError(f"cannot copy the database to {folder}: {cause}.") from error


def replace_with(copy: Path, database: Database, old: sqlite3.Connection, reason: str) -> Path:
    """`old` is from `Database.locked`, so every write lands in either the kept file or the new file."""
    kept = database.backups.keep_copy(old, reason)
    try:
        with closing(connect(copy)) as new:
            new.backup(old)
    except sqlite3.DatabaseError:
        if reason != "damaged":
            raise
        _move_over(copy, database)
    return kept


def drop_orphans(db: sqlite3.Connection) -> None:
    for table in schema.CHAT_PARTS:
        db.execute(f"DELETE FROM {table} WHERE chat NOT IN (SELECT number FROM chats)")
    db.execute("DELETE FROM texts WHERE (chat, id) NOT IN (SELECT chat, id FROM files)")
    db.execute("DELETE FROM uploads WHERE library NOT IN (SELECT id FROM libraries)")


def _move_over(copy: Path, database: Database) -> None:
    """Replaces a file that SQLite cannot write to. The old journal goes, or SQLite would replay it."""
    Path(f"{database.path}-journal").unlink(missing_ok=True)
    move_into_place(copy, database.path)


def _fault(db: sqlite3.Connection) -> str:
    try:
        (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        return str(error)
    return "" if verdict == "ok" else str(verdict).splitlines()[-1]


def _present_catalog(database: Database) -> catalog.SavedCatalog | None:
    with suppress(HearthError), database.reading() as db:
        return catalog.read_catalog(db)
    return None


def _merge_catalogs(restored: sqlite3.Connection, present: catalog.SavedCatalog | None) -> None:
    """A backup from before format 3 has no catalog, so the present one stays. So do reserved names."""
    saved = catalog.read_catalog(restored) or present
    if not saved:
        return
    if present:
        saved.assistants = sorted({*saved.assistants, *present.assistants})
        saved.embedders |= present.embedders
    catalog.write_catalog(restored, saved)


def _keep_revocations(present: sqlite3.Connection, restored: sqlite3.Connection) -> None:
    """A key that has been revoked since the backup stays revoked, as far as `present` can be read."""
    with suppress(sqlite3.Error):
        for key_hash, created in present.execute("SELECT hash, created FROM keys WHERE revoked"):
            restored.execute(
                "INSERT INTO keys (name, hash, created, background, revoked) VALUES (?1, ?1, ?2, 0, 1) "
                "ON CONFLICT (hash) DO UPDATE SET revoked = 1",
                (key_hash, created),
            )
    with suppress(sqlite3.Error):
        if _is_backup_of(present, restored):
            # Release 1.2 forgot a revoked key when a later one took its name.
            later_keys = present.execute("SELECT name, created FROM keys").fetchall()
            restored.executemany("UPDATE keys SET revoked = 1 WHERE name = ? AND created < ?", later_keys)


def _keep_sign_ins(present: sqlite3.Connection, restored: sqlite3.Connection) -> None:
    """A restore signs no browser in or out."""
    with suppress(sqlite3.Error):
        if _is_backup_of(present, restored):
            rows = present.execute("SELECT * FROM sign_ins").fetchall()
            restored.execute("DELETE FROM sign_ins")
            _insert(restored, {"sign_ins": rows})


def _is_backup_of(present: sqlite3.Connection, restored: sqlite3.Connection) -> bool:
    identity = "SELECT value FROM identity"
    return bool(present.execute(identity).fetchone() == restored.execute(identity).fetchone())


def _keep_restrictions(present: sqlite3.Connection, restored: sqlite3.Connection) -> None:
    """A restore undoes no later expiry or PIN, and gives back no admin's rights or library's sharing."""
    for select, update in (
        ("SELECT hash FROM keys WHERE NOT admin", "UPDATE keys SET admin = 0 WHERE hash = ?"),
        (
            "SELECT expires, hash FROM keys WHERE expires NOT NULL",
            "UPDATE keys SET expires = min(?1, coalesce(expires, ?1)) WHERE hash = ?2",
        ),
        ("SELECT pin, id FROM people WHERE pin != ''", "UPDATE people SET pin = ? WHERE id = ?"),
        ("SELECT id FROM libraries WHERE NOT shared", "UPDATE libraries SET shared = 0 WHERE id = ?"),
    ):
        with suppress(sqlite3.Error):
            restored.executemany(update, present.execute(select))


def _copy_all(database: Database, copy: sqlite3.Connection, keep_going: Callable[[], None]) -> None:
    with database.reading() as db:
        numbers = [number for (number,) in db.execute("SELECT number FROM chats")]
    synced = 0
    chats = [_chat_in_parts(database, copy, number) for number in numbers]
    for parts in [*chats, _uploads(database)]:
        for rows in parts:
            keep_going()
            _insert(copy, rows)
            pages = copy.execute("PRAGMA page_count").fetchone()[0]
            if pages > synced + _SYNC_PAGES:
                copy.executescript("BEGIN")  # executescript commits the open transaction first.
                synced = pages
    with database.reading() as db:
        rows = {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in schema.HOUSEHOLD_TABLES}
    _insert(copy, rows)
    copy.execute("DELETE FROM chats WHERE person NOT IN (SELECT id FROM people)")
    drop_orphans(copy)


def _chat_in_parts(database: Database, copy: sqlite3.Connection, chat: int) -> Iterator[dict[str, list[Any]]]:
    """Yields a chat's files one at a time, then its other rows, from a moment when no file was uncopied."""
    copied: set[str] = set()
    while True:
        with database.reading() as db:
            files = {file for (file,) in db.execute("SELECT id FROM files WHERE chat = ?", (chat,))}
            if file := next(iter(files - copied), None):
                rows = {
                    "files": db.execute(
                        "SELECT * FROM files WHERE chat = ? AND id = ?", (chat, file)
                    ).fetchall()
                }
            else:
                columns = {"chats": "number"}
                columns |= {table: "chat" for table in schema.CHAT_PARTS if table != "files"}
                rows = {
                    table: db.execute(f"SELECT * FROM {table} WHERE {column} = ?", (chat,)).fetchall()
                    for table, column in columns.items()
                }
        yield rows
        if not file:
            break
        copied.add(file)
    copy.executemany("DELETE FROM files WHERE chat = ? AND id = ?", [(chat, file) for file in copied - files])


def _uploads(database: Database) -> Iterator[dict[str, list[Any]]]:
    with database.reading() as db:
        names = db.execute("SELECT library, name FROM uploads").fetchall()
    for name in names:
        with database.reading() as db:
            rows = db.execute("SELECT * FROM uploads WHERE library = ? AND name = ?", name).fetchall()
        yield {"uploads": rows}


def _insert(copy: sqlite3.Connection, tables: dict[str, list[Any]]) -> None:
    for table, rows in tables.items():
        if rows:
            copy.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
