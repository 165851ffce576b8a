"""A person's PIN, which keeps others at a shared browser out of their account.

Whoever is at a browser can read its storage. So the browser of a person with a PIN holds only a stand-in for
their key, which does nothing without an unlock token. The PIN buys that token, and switching person drops it.
"""

import hmac
import secrets
import time

from hearthd.errors import HearthError, too_many
from hearthd.store.keys import Key, hash_key
from hearthd.store.people import Person

_FREE_TRIES = 5
_FIRST_WAIT = 60
_LONGEST_WAIT = 86400


def hash_pin(pin: str, salt: str = "") -> str:
    """No hash could protect so few digits from someone who has the database, and they have the chats too."""
    salt = salt or secrets.token_hex(16)
    return f"{salt} {hash_key(salt + pin)}"


def browser_secret(secret: str) -> str:
    """The stand-in for a key. It is the same in every browser, and does not reveal the key."""
    return "hb-" + hash_key(f"browser {secret}")


def unlock_token(person: Person, key: Key) -> str:
    """The token survives a restart, and stops working when the PIN changes."""
    return hmac.new(person.pin.encode(), key.hash.encode(), "sha256").hexdigest()


def is_unlocked(person: Person, key: Key, token: str) -> bool:
    if not person.pin:
        return True
    return hmac.compare_digest(token.encode(errors="replace"), unlock_token(person, key).encode())


class PinTries:
    """One person's tries, on all their devices. After the first few, each wrong PIN doubles the wait."""

    def __init__(self) -> None:
        self._pin_hash = ""  # The PIN that the tries were made against.
        self._wrong = 0
        self._next_at = 0.0

    def check(self, person: Person, pin: str) -> None:
        if self._pin_hash != person.pin:
            self._pin_hash = person.pin
            self._wrong = 0
            self._next_at = 0.0
        wait = self._next_at - time.monotonic()
        if wait > 0:
            minutes = int(wait // 60) + 1
            unit = "minutes" if minutes > 1 else "minute"
            message = f"Too many wrong PINs. Try again in {minutes} {unit}."
            raise too_many(message, "too_many_wrong_pins", wait)
        if not person.pin or hmac.compare_digest(hash_pin(pin, person.pin.split()[0]), person.pin):
            self._wrong = 0
            return
        self._wrong += 1
        if self._wrong >= _FREE_TRIES:
            wait = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** (self._wrong - _FREE_TRIES))
            self._next_at = time.monotonic() + wait
        raise HearthError("That is not the PIN.", status=403, code="wrong_pin", param="pin")
