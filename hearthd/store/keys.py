"""Keys. Only a key's hash is stored."""

import hashlib
import secrets
import sqlite3
import time
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, fields, replace
from typing import Any

from hearthd.errors import HearthError
from hearthd.store import people
from hearthd.store.database import Database
from hearthd.store.names import check_name
from hearthd.store.people import Person

_NO_SECRET = "link-"  # Begins the `hash` of a key that only a link opens. No secret has such a hash.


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
    admin: bool = False
    person: str = ""  # An id.
    maker: str = ""  # The hash of the key that added this one as a device.
    api_key: str = ""  # The hash of the --api-key that it descends from. It works only while that is set.
    browser: str = ""  # The hash of its stand-in for browsers, which a PIN guards on every route.

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()

    @property
    def has_secret(self) -> bool:
        return not self.hash.startswith(_NO_SECRET)


@dataclass(frozen=True)
class NewKey:
    name: str
    secret: str  # Only its hash is stored, so it cannot be shown again. Empty if only a link opens the key.
    hash: str
    person: Person


def hash_key(secret: str) -> str:
    # Keys are long and random, so a slow hash would add nothing but latency.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def read_keys(db: sqlite3.Connection) -> list[Key]:
    """All keys, including revoked ones."""
    rows = db.execute(f"SELECT {', '.join(field.name for field in fields(Key))} FROM keys ORDER BY name")
    keys = [Key(*row) for row in rows]
    return [
        replace(key, background=bool(key.background), revoked=bool(key.revoked), admin=bool(key.admin))
        for key in keys
    ]


def made_by(maker: Key, keys: Collection[Key]) -> list[str]:
    """The names of the unrevoked keys that `maker` added, directly or through other keys."""
    names = []
    for key in keys:
        if key.maker == maker.hash:
            if not key.revoked:
                names.append(key.name)
            names += made_by(key, keys)
    return names


def change_key(
    db: sqlite3.Connection, name: str, changes: Mapping[str, Any], person: str | None = None
) -> None:
    key = next((key for key in read_keys(db) if key.name == name and not key.revoked), None)
    if not key:
        raise HearthError(f"there is no key named {name[:80]!r}. `key list` shows the names.", status=404)
    moved = replace(key, person=_person(db, person).id, api_key="") if person else key
    row = astuple(replace(moved, **changes))
    db.execute(f"REPLACE INTO keys VALUES ({', '.join('?' * len(row))})", row)
    people.drop_if_bare(db, key.person)


class KeyStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all_keys(self) -> list[Key]:
        with self._database.reading() as db:
            return read_keys(db)

    def is_unused(self) -> bool:
        """Whether this is a new install: it has never had a key, nor served a request."""
        with self._database.reading() as db:
            return not db.execute("SELECT 1 FROM keys UNION ALL SELECT 1 FROM usage LIMIT 1").fetchone()

    def add(
        self,
        name: str,
        person: Person | str | None = None,
        *,
        numbered: bool = False,
        link_only: bool = False,
        **rules: Any,
    ) -> NewKey:
        """`person` is the key's holder, or the holder's name. Without it, the key gets a new person.

        With `numbered`, a taken name gets a number.
        """
        check_name(name, "key")
        secret = "" if link_only else "hd-" + secrets.token_hex(24)
        key_hash = hash_key(secret) if secret else _NO_SECRET + secrets.token_hex(24)
        with self._database.writing() as db:
            # A revoked key gives up its name, but stays on record so that no restore can bring it back.
            db.execute("UPDATE keys SET name = hash WHERE name = ? AND revoked", (name,))
            free_name = people.free_name(db, "keys", name)
            if free_name != name and not numbered:
                message = f"there is already a key named {name!r}. Revoke it, or pick another name."
                raise HearthError(message, status=409)
            holder = _person(db, person or people.free_name(db, "people", name), new=not person)
            row = astuple(Key(free_name, key_hash, time.time(), person=holder.id, **rules))
            db.execute(f"INSERT INTO keys VALUES ({', '.join('?' * len(row))})", row)
        return NewKey(free_name, secret, key_hash, holder)

    def change(self, name: str, changes: Mapping[str, Any], person: str | None = None) -> None:
        with self._database.removing() as db:  # A key must be revocable on a full disk.
            change_key(db, name, changes, person)

    def revoke(self, name: str) -> None:
        self.change(name, {"revoked": True})


def _person(db: sqlite3.Connection, name: Person | str, *, new: bool = False) -> Person:
    if isinstance(name, Person):
        if not db.execute("SELECT 1 FROM people WHERE id = ?", (name.id,)).fetchone():
            raise HearthError(f"{name.name} has been removed.", status=404)
        return name
    existing = None if new else people.find_person(db, name)
    return existing or people.insert_person(db, name)
