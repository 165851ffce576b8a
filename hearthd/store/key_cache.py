"""The server's copy of the keys and people, which commands in other processes may change at any time."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar

from hearthd.errors import HearthError
from hearthd.store.database import Database
from hearthd.store.keys import Key, hash_key, read_keys
from hearthd.store.ledger import Ledger
from hearthd.store.people import SHARED, Person, read_people

log = logging.getLogger("hearthd.auth")

P = ParamSpec("P")
T = TypeVar("T")
FRESH_SECONDS = 1.0
PATIENCE_SECONDS = 0.25


class KeyCache:
    """It reads on demand, not on a timer, so that idling costs nothing."""

    def __init__(self, database: Database, ledger: Ledger, api_key: str | None) -> None:
        self._database = database
        self._ledger = ledger
        self._fixed = [Key(SHARED, hash_key(api_key), person=SHARED)] if api_key else []
        self.keys, self.people = self._read()
        self.on_removed: Callable[[str], object] = lambda person: None
        self.on_changed: Callable[[str], object] = lambda person: None  # Their name, rules or PIN.
        self._read_at = -math.inf  # The first start adds its key after this.
        self._reading: asyncio.Task[None] | None = None
        self._problem = ""

    def find(self, secret: str) -> Key | None:
        """By its own secret, or its browsers'. Looking up hashes leaks nothing about a key through timing."""
        hashed = hash_key(secret)
        return self.keys.get(hashed) or next(
            (key for key in self.keys.values() if key.browser == hashed), None
        )

    def person_of(self, key: Key) -> Person:
        """A trusted address has no entry, and so no rules."""
        return self.people.get(key.person) or Person(key.person, key.name)

    async def refresh(self) -> None:
        moment = time.monotonic() - FRESH_SECONDS
        if self._read_at > moment:  # Most requests end here, and need no timer.
            return
        # A writer on a slow disk can hold the file for seconds. The keys in hand will do until then.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._read_since(moment)

    async def change(self, write: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `write` on a thread, and returns once its change is in force."""
        result = await asyncio.to_thread(write, *args, **kwargs)
        await self.reload()
        return result

    async def reload(self) -> None:
        await self._read_since(time.monotonic())

    async def _read_since(self, moment: float) -> None:
        """A read that is under way may have begun too early, and missed a change."""
        while self._read_at <= moment:
            self._reading = self._reading or asyncio.create_task(self._reread())
            await asyncio.wait([self._reading])

    async def _reread(self) -> None:
        began, before = time.monotonic(), self.people
        try:
            (self.keys, self.people), today = await asyncio.to_thread(
                lambda: (self._read(), self._ledger.read_today())
            )
            self._ledger.catch_up(today)
            self._problem = ""
        except HearthError as error:
            if error.message != self._problem:
                log.error("Keeping the keys as they were: %s", error)
            self._problem = error.message
        finally:
            self._read_at, self._reading = began, None
        for person, old in before.items():
            if person not in self.people:
                self.on_removed(person)
            elif self.people[person] != old:
                self.on_changed(person)

    def refusal_of(self, key: Key | None) -> HearthError:
        """For a key that has ended, or changed hands. The page's `oldKey` goes by these words."""
        if key and not (key.revoked or key.expired):
            what = "has been given to another person. Send the request again."
        else:
            what = "has expired" if key and not key.revoked else "was revoked"
            what += ", and its person has been removed" if key and key.person not in self.people else ""
            what += ". Ask the server's owner for a new one."
        return HearthError(f"This API key {what}", status=401, code="invalid_api_key")

    def _read(self) -> tuple[dict[str, Key], dict[str, Person]]:
        with self._database.reading() as db:
            valid = ("", *(key.hash for key in self._fixed))
            stored = [key if key.api_key in valid else replace(key, revoked=True) for key in read_keys(db)]
            keys = {key.hash: key for key in [*self._fixed, *stored]}
            return keys, {person.id: person for person in read_people(db)}
