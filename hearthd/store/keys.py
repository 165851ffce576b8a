"""Keys and usage in one SQLite file. Only a key's hash is stored."""

import hashlib
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

from hearthd.errors import HearthError

# Each step takes the file from one format version to the next. Append; never edit one that is released.
_MIGRATIONS = (
    (
        """CREATE TABLE keys (
            name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, created REAL NOT NULL, expires REAL,
            requests_per_minute INTEGER, tokens_per_day INTEGER, max_parallel INTEGER,
            background INTEGER NOT NULL, revoked INTEGER NOT NULL)""",
        """CREATE TABLE usage (
            name TEXT NOT NULL, day TEXT NOT NULL, requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, PRIMARY KEY (day, name))""",
    ),
    ("ALTER TABLE keys ADD COLUMN admin INTEGER NOT NULL DEFAULT 0",),
)
_NAME = re.compile(r"\w[\w .@'-]{0,63}")


@dataclass(frozen=True)
class Key:
    name: str
    hash: str
    created: float = 0.0
    expires: float | None = None
    requests_per_minute: int | None = None
    tokens_per_day: int | None = None
    max_parallel: int | None = None
    background: bool = False
    revoked: bool = False
    admin: bool = False  # It may add and remove models through the API.

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


@dataclass(frozen=True)
class UsageRow:
    name: str
    day: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def hash_key(secret: str) -> str:
    # Keys are long and random, so a slow hash would add nothing but latency.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class KeyStore:
    """Opens the file afresh for each call, so any thread or process may use it."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "hearthd.db"
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
            self.path.chmod(0o600)
        except OSError as error:
            raise HearthError(
                f"cannot use {state_dir}: {error.strerror}. Choose another --state-dir, or run as its owner."
            ) from error
        self._migrate()

    def all_keys(self) -> list[Key]:
        """Revoked ones too."""
        with self._open() as db:
            rows = db.execute(
                f"SELECT {', '.join(field.name for field in fields(Key))} FROM keys ORDER BY name"
            )
            keys = [Key(*row) for row in rows]
        return [
            replace(key, background=bool(key.background), revoked=bool(key.revoked), admin=bool(key.admin))
            for key in keys
        ]

    def is_unused(self) -> bool:
        """Whether this is a new install: it has never had a key, nor served a request."""
        with self._open() as db:
            return not db.execute("SELECT 1 FROM keys UNION ALL SELECT 1 FROM usage LIMIT 1").fetchone()

    def add(self, name: str, **limits: Any) -> str:
        """Returns the new key's secret, which cannot be had again."""
        if not _NAME.fullmatch(name):
            raise HearthError(
                f"{name!r} cannot name a key: use up to 64 letters, digits, spaces or . @ ' - _"
            )
        secret = "hd-" + secrets.token_hex(24)
        row = astuple(Key(name, hash_key(secret), time.time(), **limits))
        with self._open() as db:
            db.execute("DELETE FROM keys WHERE name = ? AND revoked", (name,))
            if db.execute("SELECT 1 FROM keys WHERE name = ?", (name,)).fetchone():
                raise HearthError(f"there is already a key named {name!r}. Revoke it, or pick another name.")
            db.execute(f"INSERT INTO keys VALUES ({', '.join('?' * len(row))})", row)
        return secret

    def change(self, name: str, changes: Mapping[str, Any]) -> None:
        columns = [field.name for field in fields(Key) if field.name in changes]
        assignments = ", ".join(f"{column} = ?" for column in columns)
        with self._open() as db:
            changed = db.execute(
                f"UPDATE keys SET {assignments} WHERE name = ? AND NOT revoked",
                [*(changes[column] for column in columns), name],
            )
            if not changed.rowcount:
                raise HearthError(f"there is no key named {name!r}. `key list` shows the names.")

    def usage(self, since: str) -> list[UsageRow]:
        with self._open() as db:
            rows = db.execute("SELECT * FROM usage WHERE day >= ? ORDER BY day, name", (since,))
            return [UsageRow(*row) for row in rows]

    def add_usage(self, rows: Iterable[UsageRow]) -> None:
        sums = ", ".join(
            f"{field.name} = {field.name} + excluded.{field.name}" for field in fields(UsageRow)[2:]
        )
        with self._open() as db:
            db.executemany(
                f"INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (day, name) DO UPDATE SET {sums}",
                map(astuple, rows),
            )

    def _migrate(self) -> None:
        with self._open() as db:
            if self._version(db) < len(_MIGRATIONS):
                db.execute("BEGIN IMMEDIATE")  # Another process may be doing the same.
                for step in _MIGRATIONS[self._version(db) :]:
                    for statement in step:
                        db.execute(statement)
                db.execute(f"PRAGMA user_version = {len(_MIGRATIONS)}")

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(_MIGRATIONS):
            raise HearthError(f"{self.path} was written by a newer hearthd. Upgrade this one.", status=500)
        return version

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=10)) as db, db:
                yield db
        except sqlite3.Error as error:
            raise HearthError(f"cannot use {self.path}: {error}", status=500) from error
