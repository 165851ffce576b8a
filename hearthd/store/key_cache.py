"""The server's copy of the keys and people, which commands in other processes may change at any time."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar

from hearthd.errors import HearthError
from hearthd.store.database import Database
from hearthd.store.keys import Key, hash_key, read_keys
from hearthd.store.ledger import Ledger
from hearthd.store.people import SHARED, Person, read_people
from hearthd.store.sign_ins import SignIn, read_sign_ins
from hearthd.store.watcher import DatabaseWatcher

P = ParamSpec("P")
T = TypeVar("T")
PATIENCE_SECONDS = 0.25


class KeyCache:
    def __init__(
        self, database: Database, watcher: DatabaseWatcher, ledger: Ledger, api_key: str | None
    ) -> None:
        self._database = database
        self._ledger = ledger
        self._fixed = [Key(SHARED, hash_key(api_key), person=SHARED)] if api_key else []
        self._follower = watcher.follow("keys", self._reread)
        self._next_expiry: asyncio.TimerHandle | None = None
        self.keys, self.people, self.sign_ins = self._read()  # By hash, by id and by hash.
        self.on_keys_changed: Callable[[], object] = lambda: None  # Also called when a key expires.
        self.on_person_removed: Callable[[str], object] = lambda person: None
        self.on_household_changed: Callable[[], object] = lambda: None  # Any person, key or sign-in.

    def find(self, secret: str) -> Key | None:
        """Finds a key by its secret, a sign-in's or its stand-in's. Timing a hash lookup reveals no key."""
        if sign_in := self.find_sign_in(secret):
            return self.keys.get(sign_in.key)
        hashed = hash_key(secret)
        return self.keys.get(hashed) or next(
            (key for key in self.keys.values() if key.browser == hashed), None
        )

    def find_sign_in(self, secret: str) -> SignIn | None:
        sign_in = self.sign_ins.get(hash_key(secret))
        return None if not sign_in or sign_in.is_invitation else sign_in

    def is_claimed(self, key: Key) -> bool:
        """False while the key's only link has not been opened, so that nobody can use the key."""
        sign_ins = (sign_in for sign_in in self.sign_ins.values() if not sign_in.is_invitation)
        return key.has_secret or any(sign_in.key == key.hash for sign_in in sign_ins)

    def person_of(self, key: Key) -> Person:
        """A trusted address has no entry, and so no rules."""
        return self.people.get(key.person) or Person(key.person, key.name)

    async def refresh(self) -> None:
        """A writer on a slow disk can hold the file for seconds. The cached keys serve until then."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._follower.catch_up()

    async def change(self, write: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `write` on a thread, and returns once its change is in force."""
        result = await asyncio.to_thread(write, *args, **kwargs)
        await self.reload()
        return result

    async def reload(self) -> None:
        await self._follower.reload()

    async def _reread(self) -> None:
        household = await asyncio.to_thread(self._read)
        self._ledger.catch_up(await asyncio.to_thread(self._ledger.read_today))
        has_changed = household != (self.keys, self.people, self.sign_ins)
        earlier_people = self.people
        self.keys, self.people, self.sign_ins = household
        self._announce_keys()
        for person_id in earlier_people.keys() - self.people.keys():
            self.on_person_removed(person_id)
        if has_changed:
            self.on_household_changed()

    def _announce_keys(self) -> None:
        """Calls `on_keys_changed` at once, and again when the next key expires."""
        if self._next_expiry:
            self._next_expiry.cancel()
        expiries = [key.expires for key in self.keys.values() if key.expires and not key.expired]
        if expiries:
            seconds = min(expiries) - time.time()
            self._next_expiry = asyncio.get_running_loop().call_later(seconds, self._announce_keys)
        self.on_keys_changed()

    def refusal_of(self, key: Key | None) -> HearthError:
        """The error for a key that was revoked, has expired, or was given to another person."""
        if key and not (key.revoked or key.expired):
            message = "This API key has been given to another person. Send the request again."
            return HearthError(message, status=401, code="invalid_api_key", fields={"key_state": "moved"})
        is_expired = key is not None and not key.revoked
        person_removed = key is not None and key.person not in self.people
        cause = "This API key has expired" if is_expired else "This API key was revoked"
        if person_removed:
            cause += ", and its person has been removed"
        fields = {"key_state": "expired" if is_expired else "revoked", "person_removed": person_removed}
        message = f"{cause}. Ask the server's owner for a new one."
        return HearthError(message, status=401, code="invalid_api_key", fields=fields)

    def _read(self) -> tuple[dict[str, Key], dict[str, Person], dict[str, SignIn]]:
        with self._database.reading() as db:
            valid = ("", *(key.hash for key in self._fixed))
            stored = [key if key.api_key in valid else replace(key, revoked=True) for key in read_keys(db)]
            keys = {key.hash: key for key in [*self._fixed, *stored]}
            people = {person.id: person for person in read_people(db)}
            return keys, people, {sign_in.hash: sign_in for sign_in in read_sign_ins(db)}
