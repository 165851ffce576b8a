"""One library's index: its passages, their words and their vectors. It is a cache, in a file of its own."""

import base64
import hashlib
import os
import sqlite3
import time
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hearthd.documents.passages import passages_of
from hearthd.documents.terms import terms_of
from hearthd.protocol.attachments import Document, Page, Source

# Removing a passage's words needs the very terms that were put in, and those depend on Unicode's version.
# Raise the thousands when terms.py, the stemmers or the tables change.
_VERSION = 2_000 + int(unicodedata.unidata_version.partition(".")[0])
# Rows are added in order, and no index has a hash for its key, so a transaction touches few pages.
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS state (
        embedder TEXT NOT NULL DEFAULT '', revision BLOB NOT NULL DEFAULT '',
        files INTEGER, waiting INTEGER NOT NULL DEFAULT 0, closed INTEGER NOT NULL DEFAULT 0, purge_at REAL);
    INSERT INTO state (files) SELECT NULL WHERE NOT EXISTS (SELECT 1 FROM state);
    CREATE TABLE IF NOT EXISTS folders (path BLOB PRIMARY KEY, disk TEXT NOT NULL, problem TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS files (
        number INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, stamp TEXT NOT NULL,
        problem TEXT NOT NULL, unread TEXT NOT NULL, lacks_ocr INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file INTEGER NOT NULL, page INTEGER, heading TEXT, text TEXT);
    CREATE INDEX IF NOT EXISTS passages_by_file ON passages (file);
    CREATE TABLE IF NOT EXISTS vectors (passage INTEGER PRIMARY KEY, data BLOB NOT NULL);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (text, content = '', tokenize = 'ascii');
    INSERT INTO words (words, rank) VALUES ('automerge', 16), ('crisismerge', 64);
    PRAGMA user_version = {_VERSION};
"""
_PROBLEMS_NAMED = 100
_CACHE_KIB = 32_000  # A transaction that outgrows the cache writes its pages twice.
# FTS5 keeps a removed passage's words until its table is rewritten. A large one waits, to spare the disk.
_SMALL_INDEX_PASSAGES = 500
_PURGE_AFTER_DELETE_SECONDS = 60
_PURGE_AFTER_EDIT_SECONDS = 86400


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
    partly_read: int = 0
    unread: list[tuple[str, str]] = field(default_factory=list)  # Those files' names, and what they lack.


def file_id(path: bytes) -> str:
    return hashlib.sha256(path).hexdigest()[:24]


def name_of(path: bytes) -> str:
    return path.decode(errors="replace")


@contextmanager
def reading(path: Path | None) -> Iterator["Index"]:
    """An empty index in memory stands in for a file that is missing, or of another version."""
    if path and path.exists():
        with closing(_open_to_read(path)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] == _VERSION:
                yield Index(db)
                return
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(f"PRAGMA temp_store = MEMORY; {_SCHEMA}")
        yield Index(db)


def _open_to_read(path: Path) -> sqlite3.Connection:
    uri = path.absolute().as_uri()
    db = sqlite3.connect(f"{uri}?mode=rw", uri=True, timeout=60)
    try:
        db.execute("BEGIN")
        db.execute("PRAGMA user_version")
    except sqlite3.OperationalError:
        # On a full disk SQLite cannot make the file that readers share. Nothing can write then either.
        db.close()
        return sqlite3.connect(f"{uri}?immutable=1", uri=True)
    return db


@contextmanager
def writing(path: Path) -> Iterator["Index"]:
    """With a write-ahead log, so that no search waits for a writer of the lowest priority."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not path.exists():
        path.touch(0o600)
    with closing(sqlite3.connect(path, timeout=600)) as db:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version not in (0, _VERSION):
            raise sqlite3.DatabaseError("it is of another version")
        if not version:
            db.executescript(f"PRAGMA auto_vacuum = 1; PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA} COMMIT")
        db.executescript(
            f"PRAGMA synchronous = NORMAL; PRAGMA secure_delete = 1; PRAGMA cache_size = -{_CACHE_KIB}"
        )
        db.execute("BEGIN IMMEDIATE")
        with db:
            yield Index(db)


def progress(path: Path) -> Progress:
    """A damaged index reports no progress, since it will be made again."""
    with suppress(sqlite3.Error), reading(path) as index:
        return index.progress()
    return Progress()


def files_to_read(path: Path) -> int | None:
    """None until they have been counted."""
    with suppress(sqlite3.Error), reading(path) as index:
        files, waiting = index.db.execute("SELECT files, waiting FROM state").fetchone()
        return None if files is None else int(waiting)
    return None


class Index:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @property
    def is_closed(self) -> bool:
        """The server may no longer read the library's folder. Its passages are kept, and not searched."""
        return bool(self.db.execute("SELECT closed FROM state").fetchone()[0])

    def put(self, path: bytes, stamp: str, document: Document, *, named: bool = True) -> None:
        """Stores a file's passages. An empty stamp has it read again. With `named`, its name matches too."""
        if self._remove_passages(path):
            self._purge_within(_PURGE_AFTER_EDIT_SECONDS)
        row = (path, stamp, document.problem, "; ".join(document.unread), bool(document.unrecognized))
        file = self.db.execute("REPLACE INTO files VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
        for passage in passages_of(document):
            values = (file, passage.page, passage.heading, passage.text)
            number = self.db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
            terms = _terms(path if named else b"", passage.heading, passage.text)
            self.db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (number, terms))

    def postpone(self, path: bytes, problem: str) -> None:
        """Records why a file cannot be read yet. The file keeps the passages that it had."""
        insert = "INSERT INTO files VALUES (NULL, ?1, '', ?2, '', 0)"
        self.db.execute(f"{insert} ON CONFLICT DO UPDATE SET stamp = '', problem = ?2", (path, problem))

    def count_as_read(self, files: int) -> None:
        self.db.execute("UPDATE state SET waiting = max(0, waiting - ?)", (files,))

    def remove(self, path: bytes) -> None:
        if self._remove_passages(path):
            self._purge_within(_PURGE_AFTER_DELETE_SECONDS)
        self.db.execute("DELETE FROM files WHERE path = ?", (path,))

    def move(self, old: bytes, new: bytes) -> None:
        """A file that has only moved is not read again, which for a scan would take minutes."""
        select = "SELECT stamp, problem, unread, lacks_ocr FROM files WHERE path = ?"
        stamp, *notes = self.db.execute(select, (old,)).fetchone()
        pages = tuple(Page(text, page, heading) for _, page, heading, text in self._passages_of(old))
        self.put(new, stamp, Document(pages))
        self.db.execute(
            "UPDATE files SET problem = ?, unread = ?, lacks_ocr = ? WHERE path = ?", (*notes, new)
        )
        self.remove(old)

    def purge_if_due(self) -> float | None:
        """Rewrites the word index if it is time. Returns when it will be time, if a purge is waiting."""
        (due,) = self.db.execute("SELECT purge_at FROM state").fetchone()
        if due is None or due > time.time():
            return None if due is None else float(due)
        self.db.execute("INSERT INTO words (words) VALUES ('optimize')")
        self.db.execute("UPDATE state SET purge_at = NULL")
        self.db.commit()
        with suppress(sqlite3.OperationalError):
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return None

    def to_embed(self, embedder: str, count: int) -> dict[int, str]:
        """The next passages, in order. Another embedder's vectors are dropped first."""
        if self.db.execute("UPDATE state SET embedder = ?1 WHERE embedder != ?1", (embedder,)).rowcount:
            self.db.execute("DELETE FROM vectors")
        rows = self.db.execute(
            "SELECT id, path, heading, text FROM passages JOIN files ON file = number "
            "WHERE id > (SELECT coalesce(max(passage), 0) FROM vectors) ORDER BY id LIMIT ?",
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

    def passage(self, number: int) -> Source | None:
        select = "SELECT text, page, heading, path, unread FROM passages JOIN files ON file = number"
        for text, page, heading, path, unread in self.db.execute(f"{select} WHERE id = ?", (number,)):
            return Source(text, name_of(path), page, heading, file=file_id(path), unread=unread)
        return None

    def path_of(self, file: str) -> bytes | None:
        paths = (path for (path,) in self.db.execute("SELECT path FROM files"))
        return next((path for path in paths if file_id(path) == file), None)

    def progress(self) -> Progress:
        def count(rows: str) -> int:
            return int(self.db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])

        def named(column: str) -> list[tuple[bytes, str]]:
            """The commonest come last, or a folder of videos would hide a damaged letter."""
            order = f"count(*) OVER (PARTITION BY {column}), path"
            select = f"SELECT path, {column} FROM files WHERE {column} != '' ORDER BY {order} LIMIT ?"
            return self.db.execute(select, (_PROBLEMS_NAMED,)).fetchall()

        files, waiting = self.db.execute("SELECT files, waiting FROM state").fetchone()
        (size,) = self.db.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
        folders = dict(self.db.execute("SELECT path, problem FROM folders WHERE problem != ''"))
        problems = [(path, f"is out of reach: {why}") for path, why in folders.items() if path]
        problems += named("problem")
        return Progress(
            files=files or 0,
            waiting=waiting,
            failed=count("files WHERE problem != ''"),
            passages=count("passages"),
            embedded=count("vectors"),
            size=size,
            listed=files is not None,
            problem=folders.get(b"", ""),
            problems=[(name_of(path), problem) for path, problem in problems[:_PROBLEMS_NAMED]],
            partly_read=count("files WHERE unread != ''"),
            unread=[(name_of(path), unread) for path, unread in named("unread")],
        )

    def _passages_of(self, path: bytes) -> list[tuple[int, int, str, str]]:
        select = "SELECT id, page, heading, text FROM passages JOIN files ON file = number WHERE path = ?"
        return self.db.execute(f"{select} ORDER BY id", (path,)).fetchall()

    def _remove_passages(self, path: bytes) -> bool:
        db = self.db
        passages = self._passages_of(path)
        for number, _, heading, text in passages:
            terms = _terms(path, heading, text)
            db.execute("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", (number, terms))
            db.execute("DELETE FROM vectors WHERE passage = ?", (number,))
            db.execute("DELETE FROM passages WHERE id = ?", (number,))
        if passages:
            db.execute("UPDATE state SET revision = randomblob(8)")
        return bool(passages)

    def _purge_within(self, seconds: float) -> None:
        large = self.db.execute(
            "SELECT 1 FROM passages LIMIT 1 OFFSET ?", (_SMALL_INDEX_PASSAGES,)
        ).fetchone()
        due = time.time() + (seconds if large else 0)
        self.db.execute("UPDATE state SET purge_at = min(?1, coalesce(purge_at, ?1))", (due,))


def _terms(path: bytes, heading: str, text: str) -> str:
    return " ".join(terms_of(_in_context(path, heading, text)))


def _in_context(path: bytes, heading: str, text: str) -> str:
    """Adds the file's name and the heading, since a page about a warranty may never name the product."""
    name = os.path.splitext(name_of(path))[0].replace("_", " ").replace("/", ", ")
    return "\n".join(filter(None, (name, heading, text)))
