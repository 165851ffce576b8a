"""A person's PIN, which keeps others at a shared browser out of their account.

Whoever is at a browser can read its storage. So for a person with a PIN it holds only a stand-in for their
key, which does nothing without an unlock token. The PIN buys that token, and a switch of person drops it.
"""

import hmac
import secrets
import time

from hearthd.errors import HearthError, too_many
from hearthd.store.keys import Key, hash_key
from hearthd.store.people import Person

_FREE_TRIES = 5
_FIRST_WAIT, _LONGEST_WAIT = 60, 86400


def hash_pin(pin: str, salt: str = "") -> str:
    """No hash could protect so few digits from someone who has the database, and they have the chats too."""
    salt = salt or secrets.token_hex(16)
    return f"{salt} {hash_key(salt + pin)}"


def browser_secret(secret: str) -> str:
    """The same for every browser, and the key cannot be had back from it."""
    return "hb-" + hash_key(f"browser {secret}")


def unlock_token(person: Person, key: Key) -> str:
    """It outlasts a restart, and ends when the PIN changes."""
    return hmac.new(person.pin.encode(), key.hash.encode(), "sha256").hexdigest()


def is_unlocked(person: Person, key: Key, token: str) -> bool:
    return not person.pin or hmac.compare_digest(
        token.encode(errors="replace"), unlock_token(person, key).encode()
    )


class PinTries:
    """One person's, on all their devices together. After the first few, each wrong one doubles the wait."""

    def __init__(self) -> None:
        self._against, self._wrong, self._next_at = "", 0, 0.0

    def check(self, person: Person, pin: str) -> None:
        if self._against != person.pin:
            self._against, self._wrong, self._next_at = person.pin, 0, 0.0
        if (wait := self._next_at - time.monotonic()) > 0:
            minutes = int(wait // 60) + 1
            message = f"Too many wrong PINs. Try again in {minutes} minute{'s' * (minutes > 1)}."
            raise too_many(message, "too_many_wrong_pins", wait)
        if not person.pin or hmac.compare_digest(hash_pin(pin, person.pin.split()[0]), person.pin):
            self._wrong = 0
            return
        self._wrong += 1
        if self._wrong >= _FREE_TRIES:
            wait = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** (self._wrong - _FREE_TRIES))
            self._next_at = time.monotonic() + wait
        raise HearthError("That is not the PIN.", status=403, code="wrong_pin", param="pin")
