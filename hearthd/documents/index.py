"""One library's index: its passages, their words and their vectors. It is a cache, in a file of its own."""

import base64
import hashlib
import os
import sqlite3
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hearthd.documents.folders import Listing
from hearthd.documents.passages import passages_of, terms_of
from hearthd.protocol.attachments import Document

# Removing a passage's words needs the very terms that were put in, and those depend on Unicode's version.
_VERSION = 1_000 + int(unicodedata.unidata_version.partition(".")[0])
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS state (embedder TEXT NOT NULL, revision BLOB NOT NULL);
    INSERT INTO state SELECT '', '' WHERE NOT EXISTS (SELECT 1 FROM state);
    CREATE TABLE IF NOT EXISTS folders (path BLOB PRIMARY KEY, disk TEXT NOT NULL, problem TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS files (
        id TEXT PRIMARY KEY, path BLOB NOT NULL, stamp TEXT NOT NULL,
        indexed TEXT NOT NULL DEFAULT '', problem TEXT NOT NULL DEFAULT '');
    CREATE TABLE IF NOT EXISTS passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT NOT NULL, page INTEGER, heading TEXT, text TEXT);
    CREATE INDEX IF NOT EXISTS passages_by_file ON passages (file);
    CREATE TABLE IF NOT EXISTS vectors (passage INTEGER PRIMARY KEY, data BLOB NOT NULL);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (text, content = '', tokenize = 'porter ascii');
    PRAGMA user_version = {_VERSION};
"""
_PROBLEMS_NAMED = 100
_UNMOUNTED = "It is empty, and its disk seems not to be mounted"


@dataclass(frozen=True)
class Progress:
    files: int = 0
    waiting: int = 0  # Files that are still to be read.
    failed: int = 0
    passages: int = 0
    embedded: int = 0
    size: int = 0  # Of the index, in bytes.
    listed: bool = False  # Whether the files have been counted yet.
    problem: str = ""  # Why the library's own folder is out of reach.
    problems: list[tuple[str, str]] = field(default_factory=list)  # Names, each with words that follow it.


def file_id(path: bytes) -> str:
    return hashlib.sha256(path).hexdigest()[:24]


def name_of(path: bytes) -> str:
    return path.decode(errors="replace")


@contextmanager
def reading(path: Path | None) -> Iterator["Index"]:
    """An empty index in memory stands in for a file that is missing, or of another version."""
    if path and path.exists():
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=60)) as db:
            db.execute("BEGIN")
            if db.execute("PRAGMA user_version").fetchone()[0] == _VERSION:
                yield Index(db)
                return
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(f"PRAGMA temp_store = MEMORY; {_SCHEMA}")
        yield Index(db)


@contextmanager
def writing(path: Path) -> Iterator["Index"]:
    """With a write-ahead log, so that no search waits for a writer of the lowest priority."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    os.close(os.open(path, os.O_CREAT, 0o600))
    with closing(sqlite3.connect(path, timeout=600)) as db:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version not in (0, _VERSION):
            raise sqlite3.DatabaseError("it is of another version")
        if not version:
            db.executescript(f"PRAGMA auto_vacuum = 1; PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA} COMMIT")
        db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = 1; BEGIN IMMEDIATE")
        with db:
            yield Index(db)


def progress(path: Path) -> Progress:
    """A damaged index reports no progress, since it will be made again."""
    with suppress(sqlite3.Error), reading(path) as index:
        return index.progress()
    return Progress()


class Index:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def take(self, listing: Listing) -> bool:
        """Notes new and changed files, and forgets those that have gone. Returns whether any text went."""
        db = self.db
        known = dict(db.execute("SELECT path, stamp FROM files"))
        disks = dict(db.execute("SELECT path, disk FROM folders"))
        # If a folder that had files is empty and has changed disk, its own disk is probably not mounted.
        away = {}
        for folder in listing.empty:
            changed_disk = disks.get(folder, "") not in ("", listing.folders[folder])
            prefix = os.path.join(folder, b"")
            if changed_disk and any(path.startswith(prefix) for path in known):
                away[folder] = _UNMOUNTED
        away |= listing.unreadable
        # Files under a folder that is out of reach keep their passages.
        kept = tuple(os.path.join(folder, b"") for folder in away)
        db.execute("DELETE FROM folders")
        rows = {path: (disk, "") for path, disk in disks.items() if path.startswith(kept)}
        rows |= {path: (disk, "") for path, disk in listing.folders.items()}
        rows |= {path: (disks.get(path, ""), problem) for path, problem in away.items()}
        db.executemany("INSERT INTO folders VALUES (?, ?, ?)", [(path, *row) for path, row in rows.items()])
        db.executemany(
            "INSERT INTO files (id, path, stamp) VALUES (?1, ?2, ?3) "
            "ON CONFLICT DO UPDATE SET stamp = ?3, problem = ''",
            [
                (file_id(path), path, stamp)
                for path, stamp in listing.files.items()
                if known.get(path) != stamp
            ],
        )
        gone = [path for path in known.keys() - listing.files.keys() if not path.startswith(kept)]
        removed = [self._remove_passages(path) for path in gone]
        db.executemany("DELETE FROM files WHERE id = ?", [(file_id(path),) for path in gone])
        return any(removed)

    def waiting(self) -> list[tuple[bytes, str]]:
        """Each file that is to be read, with its stamp. The newest is last."""
        return self.db.execute(
            "SELECT path, stamp FROM files WHERE indexed != stamp ORDER BY 0 + stamp"
        ).fetchall()

    def put(self, path: bytes, stamp: str, document: Document) -> bool:
        """Stores a file's passages. Returns whether they replaced any text."""
        replaced = self._remove_passages(path)
        file = file_id(path)
        self.db.execute(
            "REPLACE INTO files VALUES (?, ?, ?, ?, ?)", (file, path, stamp, stamp, document.problem)
        )
        for passage in passages_of(document):
            row = (file, passage.page, passage.heading, passage.text)
            number = self.db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            terms = " ".join(terms_of(_in_context(path, passage.heading, passage.text)))
            self.db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (number, terms))
        return replaced

    def postpone(self, path: bytes, problem: str) -> None:
        """Records why a file cannot be read yet. The file keeps the passages that it had."""
        self.db.execute("UPDATE files SET problem = ? WHERE id = ?", (problem, file_id(path)))

    def purge(self) -> None:
        """Rewrites the word index. Until then FTS5 keeps a removed passage's words, marked as deleted."""
        self.db.execute("INSERT INTO words (words) VALUES ('optimize')")
        self.db.commit()
        with suppress(sqlite3.OperationalError):
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def to_embed(self, embedder: str, count: int) -> dict[int, str]:
        """The next passages, in order. Another embedder's vectors are dropped first."""
        if self.db.execute("UPDATE state SET embedder = ?1 WHERE embedder != ?1", (embedder,)).rowcount:
            self.db.execute("DELETE FROM vectors")
        rows = self.db.execute(
            "SELECT passages.id, path, heading, text FROM passages JOIN files ON file = files.id WHERE "
            "passages.id > (SELECT coalesce(max(passage), 0) FROM vectors) ORDER BY passages.id LIMIT ?",
            (count,),
        )
        return {number: _in_context(*parts) for number, *parts in rows}

    def put_vectors(self, numbers: Sequence[int], vectors: Sequence[bytes]) -> None:
        """The vectors come as base64 of float32, and are stored with a byte for each component."""
        for number, encoded in zip(numbers, vectors, strict=True):
            vector = array("f", base64.b64decode(encoded))
            scale = 127 / (max(map(abs, vector)) or 1)
            data = array("b", [round(value * scale) for value in vector]).tobytes()
            self.db.execute("REPLACE INTO vectors SELECT id, ? FROM passages WHERE id = ?", (data, number))
        self.db.execute("UPDATE state SET revision = randomblob(8)")

    def path_of(self, file: str) -> bytes | None:
        row = self.db.execute("SELECT path FROM files WHERE id = ?", (file,)).fetchone()
        return bytes(row[0]) if row else None

    def progress(self) -> Progress:
        counts = self.db.execute(
            "SELECT count(*), total(indexed != stamp AND problem = ''), total(problem != ''), "
            "(SELECT count(*) FROM passages), (SELECT count(*) FROM vectors), "
            "(SELECT page_count * page_size FROM pragma_page_count, pragma_page_size) FROM files"
        ).fetchone()
        folders = dict(self.db.execute("SELECT path, problem FROM folders"))
        # The commonest problem comes last, or a folder of photos would hide a damaged letter.
        files = self.db.execute(
            "SELECT path, problem FROM files WHERE problem != '' "
            "ORDER BY count(*) OVER (PARTITION BY problem), path LIMIT ?",
            (_PROBLEMS_NAMED,),
        )
        problems = [(path, f"is out of reach: {why}") for path, why in folders.items() if path and why]
        named = [(name_of(path), problem) for path, problem in [*problems, *files][:_PROBLEMS_NAMED]]
        total, waiting, failed, passages, embedded, size = map(int, counts)
        return Progress(
            total, waiting, failed, passages, embedded, size, bool(folders), folders.get(b"", ""), named
        )

    def _remove_passages(self, path: bytes) -> bool:
        db = self.db
        file = file_id(path)
        rows = db.execute("SELECT id, heading, text FROM passages WHERE file = ?", (file,)).fetchall()
        for number, heading, text in rows:
            terms = " ".join(terms_of(_in_context(path, heading, text)))
            db.execute("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", (number, terms))
            db.execute("DELETE FROM vectors WHERE passage = ?", (number,))
        if rows:
            db.execute("DELETE FROM passages WHERE file = ?", (file,))
            db.execute("UPDATE state SET revision = randomblob(8)")
        return bool(rows)


def _in_context(path: bytes, heading: str, text: str) -> str:
    """Adds the file's name and the heading, since a page about a warranty may never name the product."""
    name = os.path.splitext(name_of(path))[0].replace("_", " ").replace("/", ", ")
    return "\n".join(filter(None, (name, heading, text)))
