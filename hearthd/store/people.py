"""People. A person owns keys and chats, and has one prompt cache and one share of the model."""

import itertools
import json
import secrets
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from hearthd.errors import HearthError
from hearthd.store import chats
from hearthd.store.database import Database
from hearthd.store.libraries import LibraryStore
from hearthd.store.names import check_name, folded
from hearthd.store.quota import used_by
from hearthd.store.rules import PersonRules

SHARED = "(api-key)"  # The id and the name of whoever uses --api-key. No other name can hold brackets.
FIRST_PERSON = "owner"  # What a new install calls its first key, and that key's person.


@dataclass(frozen=True)
class Person:
    id: str  # Unlike a name, never reused.
    name: str
    created: float = 0.0
    rules: PersonRules = field(default_factory=PersonRules)
    pin: str = ""  # Salted and hashed.


class Preferences(BaseModel):
    """A person's own settings for the page's chats. They follow the person to every device."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    system: str = Field("", max_length=100_000)
    temperature: float | None = Field(None, ge=0, le=100)
    length: int | None = Field(None, ge=1, le=1 << 24)
    language: str = Field("", pattern="^[a-z]{0,3}$")  # The language they speak. Empty is any.
    model: str = Field("", max_length=200)  # For new chats.


def check_removable(person: Person, *, api_key_is_set: bool) -> None:
    if person.id == SHARED and api_key_is_set:
        raise HearthError(f"{SHARED} is whoever uses --api-key. Take that setting out first.", status=409)


def free_name(db: sqlite3.Connection, table: str, name: str) -> str:
    taken = {candidate for (candidate,) in db.execute(f"SELECT name FROM {table}")}
    numbered = (f"{name[:58]} {number}" for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)


def read_people(db: sqlite3.Connection) -> list[Person]:
    rows = db.execute("SELECT id, name, created, rules, pin FROM people ORDER BY name")
    return [
        Person(identity, name, created, PersonRules.model_construct(**json.loads(rules)), pin)
        for identity, name, created, rules, pin in rows
    ]


def find_person(db: sqlite3.Connection, name: str) -> Person | None:
    """Ignores case, but prefers an exact match when two names differ only in case."""
    alike = [person for person in read_people(db) if folded(person.name) == folded(name)]
    return min(alike, key=lambda person: person.name != name, default=None)


def insert_person(db: sqlite3.Connection, name: str) -> Person:
    person = Person(secrets.token_hex(8), check_name(name, "person"), time.time())
    db.execute("INSERT INTO people (id, name, created) VALUES (?, ?, ?)", (person.id, name, person.created))
    return person


def drop_if_bare(db: sqlite3.Connection, person: str) -> None:
    """A person who has lost their last key stays only if there is something to come back to."""
    db.execute(
        """DELETE FROM people WHERE id = :id AND id != :shared AND rules = '{}' AND preferences = '{}'
        AND NOT EXISTS (SELECT 1 FROM keys WHERE person = :id AND NOT revoked)
        AND NOT EXISTS (SELECT 1 FROM chats WHERE person = :id)
        AND NOT EXISTS (SELECT 1 FROM libraries WHERE person = :id)""",
        {"id": person, "shared": SHARED},
    )


class PeopleStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def everyone(self) -> list[Person]:
        with self._database.reading() as db:
            return read_people(db)

    def named(self, name: str) -> Person:
        with self._database.reading() as db:
            if person := find_person(db, name):
                return person
        raise HearthError(
            f"there is no person named {name[:80]!r}. `person list` shows the names.", status=404
        )

    def storage(self) -> dict[str, tuple[int, int]]:
        """How many chats each person has, and the bytes of those and of their uploads."""
        with self._database.reading() as db:
            counts = dict(db.execute("SELECT person, count(leaf) FROM chats GROUP BY person"))
            return {
                person.id: (counts.get(person.id, 0), used_by(db, person.id)) for person in read_people(db)
            }

    def with_private_text(self) -> set[str]:
        """Those who have chats, a library or a system prompt of their own."""
        with self._database.reading() as db:
            chatting = "SELECT person FROM chats UNION SELECT person FROM libraries WHERE NOT shared"
            prompting = "SELECT id FROM people WHERE json_extract(preferences, '$.system') != ''"
            return {person for (person,) in db.execute(f"{chatting} UNION {prompting}")}

    def names(self) -> dict[str, str]:
        """People's names by id, including people who have been removed."""
        with self._database.reading() as db:
            former = "SELECT id, name || ' (removed)' FROM former_people"
            return dict([*db.execute(former), *db.execute("SELECT id, name FROM people")])

    def add_shared(self) -> None:
        if not any(person.id == SHARED for person in self.everyone()):
            with self._database.writing() as db:
                db.execute(
                    "INSERT OR IGNORE INTO people (id, name, created) VALUES (?1, ?1, ?2)",
                    (SHARED, time.time()),
                )

    def change(self, person: Person, rules: Mapping[str, Any], name: str | None = None) -> None:
        with self._database.writing() as db:
            if name is not None and name != person.name:
                other = find_person(db, check_name(name, "person"))
                if other and other.id != person.id:
                    raise HearthError(f"there is already a person named {other.name!r}.", status=409)
                db.execute("UPDATE people SET name = ? WHERE id = ?", (name, person.id))
            _merge(db, "rules", person.id, rules)

    def set_pin(self, person: Person, pin: str) -> None:
        with self._database.writing() as db:
            db.execute("UPDATE people SET pin = ? WHERE id = ?", (pin, person.id))

    def preferences(self, person: str) -> dict[str, Any]:
        with self._database.reading() as db:
            return _read(db, "preferences", person)

    def change_preferences(self, person: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Only the named preferences change, so two devices do not undo each other."""
        with self._database.writing() as db:
            return _merge(db, "preferences", person, changes)

    def remove(self, person: Person) -> None:
        """Their keys stop working and their chats and libraries are deleted. Their usage stays."""
        with self._database.removing() as db:
            db.execute("UPDATE keys SET revoked = 1 WHERE person = ?", (person.id,))
        libraries = LibraryStore(self._database)
        for library in libraries.every():
            if library.person == person.id:
                libraries.remove(library)
        done = False
        while not done:  # A few chats at a time, so that others can write in between.
            with self._database.removing() as db:
                rows = db.execute("SELECT number FROM chats WHERE person = ? LIMIT 20", (person.id,))
                numbers = [number for (number,) in rows]
                for number in numbers:
                    chats.erase(db, number)
                done = not numbers
                if done:
                    db.execute("DELETE FROM people WHERE id = ?", (person.id,))


def _read(db: sqlite3.Connection, column: str, person: str) -> dict[str, Any]:
    row = db.execute(f"SELECT {column} FROM people WHERE id = ?", (person,)).fetchone()
    return dict(json.loads(row[0])) if row else {}


def _merge(db: sqlite3.Connection, column: str, person: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = _read(db, column, person) | dict(changes)
    db.execute(f"UPDATE people SET {column} = ? WHERE id = ?", (json.dumps(merged), person))
    return merged
