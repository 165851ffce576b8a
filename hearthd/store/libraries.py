"""Libraries, and the files that people upload to them. These methods block."""

import itertools
import os
import secrets
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from hearthd import limits
from hearthd.errors import HearthError, not_found
from hearthd.store.database import Database
from hearthd.store.names import check_name, folded
from hearthd.store.quota import over_quota, used_by


@dataclass(frozen=True)
class Library:
    id: str
    name: str
    person: str | None  # An id. None for a folder of the household's.
    shared: bool  # Everyone may search it.
    folder: bytes  # Empty if it holds uploads.
    created: float

    def is_open_to(self, person: str | None) -> bool:
        return self.shared or self.person == person

    def hides_folder_from(self, outer: "Library") -> bool:
        """Whether this is a private folder that `outer` would otherwise open to someone else.

        Two people may each have the very same folder, but one that is private is never the household's too.
        """
        if self.shared or not (self.folder and outer.folder) or self.person == outer.person:
            return False
        if self.folder == outer.folder:
            return bool(outer.shared)
        return self.folder.startswith(outer.folder.rstrip(b"/") + b"/")


def read_libraries(db: sqlite3.Connection) -> list[Library]:
    rows = db.execute("SELECT * FROM libraries WHERE name != '' ORDER BY name COLLATE NOCASE")
    return [Library(*row) for row in rows]


class LibraryStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._indexes = database.path.with_name("index")

    def every(self) -> list[Library]:
        with self._database.reading() as db:
            return read_libraries(db)

    def hidden_from(self, outer: Library) -> list[bytes]:
        """The private folders that this library must leave out, even once their own library is removed."""
        with self._database.reading() as db:
            private = [library.folder for library in read_libraries(db) if library.hides_folder_from(outer)]
            removed = db.execute(
                "SELECT folder FROM libraries WHERE name = '' AND created > ?", (outer.created,)
            )
            return private + [folder for (folder,) in removed]

    def index_of(self, library: Library) -> Path:
        return self._indexes / f"{library.id}.db"

    def add(self, name: str, person: str | None, *, shared: bool, folder: bytes = b"") -> Library:
        library = Library(f"vs_{secrets.token_hex(12)}", name, person, shared, folder, time.time())
        with self._database.writing() as db:
            _check_free(db, library, name)
            owned = sum(other.person == person and not other.folder for other in read_libraries(db))
            if not folder and owned >= limits.LIBRARIES_A_PERSON:
                raise HearthError(f"You have {owned} libraries already. Remove one first.", status=409)
            db.execute("INSERT INTO libraries VALUES (?, ?, ?, ?, ?, ?)", tuple(vars(library).values()))
        return library

    def change(self, library: Library, name: str, *, shared: bool) -> None:
        with self._database.writing() as db:
            newly_shared = shared and not library.shared
            if name != library.name or newly_shared:
                _check_free(db, library, name)
            db.execute("UPDATE libraries SET name = ?, shared = ? WHERE id = ?", (name, shared, library.id))

    def remove(self, library: Library) -> None:
        """A folder is left as it is."""
        for name in self.uploads(library):  # One at a time, so that others can write in between.
            self.remove_upload(library, name)
        with self._database.removing() as db:
            db.execute("DELETE FROM uploads WHERE library = ?", (library.id,))
            db.execute("DELETE FROM libraries WHERE id = ?", (library.id,))
            if any(map(library.hides_folder_from, read_libraries(db))):
                # A row with no name keeps the folder out of the libraries that are there by now.
                row = (library.id, library.folder, time.time())
                db.execute("INSERT INTO libraries VALUES (?, '', NULL, 0, ?, ?)", row)
        self.drop_index(library.id)

    def drop_index(self, library_id: str) -> None:
        for path in self._indexes.glob(f"{library_id}.db*"):
            path.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Removes the indexes of libraries that have gone, as they may with a restore."""
        indexed = {path.name.partition(".")[0] for path in self._indexes.glob("vs_*")}
        for library_id in indexed - {library.id for library in self.every()}:
            self.drop_index(library_id)

    def uploads(self, library: Library) -> dict[str, tuple[float, int]]:
        """When each upload was added, and its size, by name."""
        with self._database.reading() as db:
            select = "SELECT name, added, length(data) FROM uploads WHERE library = ? ORDER BY name"
            return {name: (added, size) for name, added, size in db.execute(select, (library.id,))}

    def upload_data(self, library: Library, name: str) -> bytes:
        with self._database.reading() as db:
            select = "SELECT data FROM uploads WHERE library = ? AND name = ?"
            row = db.execute(select, (library.id, name)).fetchone()
            if not row:
                raise not_found("file")
        return bytes(row[0])

    def add_upload(self, library: Library, name: str, data: bytes, quota: int | None) -> str:
        """Returns the name that it got. Another file of that name stays, and the same file is kept once."""
        stem, suffix = os.path.splitext(name)  # noqa: PTH122
        numbered = (f"{stem} ({number}){suffix}" for number in itertools.count(2))
        with self._database.writing() as db:
            before = used_by(db, library.person or "")
            select = "SELECT data = ? FROM uploads WHERE library = ? AND name = ?"
            while taken := db.execute(select, (data, library.id, name)).fetchone():
                (is_same_file,) = taken
                if is_same_file:
                    return name
                name = next(numbered)
            insert = "INSERT INTO uploads SELECT id, ?, ?, ? FROM libraries WHERE id = ?"
            if not db.execute(insert, (name, time.time(), data, library.id)).rowcount:
                raise not_found("library")
            if quota is not None and used_by(db, library.person or "") > max(before, quota):
                raise over_quota(quota)
        return name

    def remove_upload(self, library: Library, name: str) -> None:
        with self._database.removing() as db:
            db.execute("DELETE FROM uploads WHERE library = ? AND name = ?", (library.id, name))


def _check_free(db: sqlite3.Connection, library: Library, name: str) -> None:
    """Checks only the libraries that its maker can see, or a refusal would reveal another person's."""
    wanted = folded(check_name(name, "library"))
    for other in read_libraries(db):
        if other.id != library.id and other.is_open_to(library.person) and folded(other.name) == wanted:
            raise HearthError(f"There is already a library named {other.name!r}.", status=409, param="name")
