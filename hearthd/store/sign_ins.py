"""How a browser gets in: a link holds an invitation, which the browser trades once for a sign-in.

A sign-in is a secret of one browser's own. It acts as its key, with that key's rights, until either ends.
"""

import secrets
import sqlite3
import time
from dataclasses import dataclass

from hearthd.errors import HearthError
from hearthd.store.database import Database
from hearthd.store.keys import change_key, hash_key, read_keys

SIGN_IN_PREFIX = "hs-"
INVITATION_DAYS = 7
_MOST_FOR_A_KEY = 1000


@dataclass(frozen=True)
class SignIn:
    hash: str  # Of its secret.
    key: str  # The key's hash.
    # A browser keeps HTTP and HTTPS apart, so it may hold two sign-ins. They share this, and end together.
    browser: str
    expires: float | None  # Only an invitation does.

    @property
    def is_invitation(self) -> bool:
        return self.expires is not None


def read_sign_ins(db: sqlite3.Connection) -> list[SignIn]:
    return [SignIn(*row) for row in db.execute("SELECT hash, key, browser, expires FROM sign_ins")]


def link_to(url: str, invitation: str) -> str:
    # Browsers do not send a fragment, so the invitation stays out of proxies' logs.
    return f"{url}/#invitation={invitation}"


def used_invitation() -> HearthError:
    message = (
        "This link has been used or has expired. A link works only once. For a new one, choose Add a device "
        "in Settings on a device that is signed in, or ask whoever runs this server."
    )
    return HearthError(message, status=410, code="invitation_used")


class SignInStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def invite(self, key_hash: str, *, browser: str = "", seconds: float = INVITATION_DAYS * 86400) -> str:
        """Returns the invitation's secret. `browser` is given if that browser is signed in already."""
        secret = "hi-" + secrets.token_hex(24)
        with self._database.writing() as db:
            db.execute(
                "DELETE FROM sign_ins WHERE expires < ? OR key IN (SELECT hash FROM keys WHERE revoked)",
                (time.time(),),
            )
            (count,) = db.execute("SELECT count(*) FROM sign_ins WHERE key = ?", (key_hash,)).fetchone()
            if count >= _MOST_FOR_A_KEY:
                raise HearthError("Too many browsers are signed in with this key. Use another.", status=409)
            row = (hash_key(secret), key_hash, browser or secrets.token_hex(16), time.time() + seconds)
            db.execute("INSERT INTO sign_ins VALUES (?, ?, ?, ?)", row)
        return secret

    def accept(self, invitation: SignIn, secret: str) -> None:
        """Turns the invitation into a sign-in with that secret. Of two browsers, only the first succeeds."""
        with self._database.writing() as db:
            accepted = db.execute(
                "UPDATE OR IGNORE sign_ins SET hash = ?, expires = NULL WHERE hash = ? AND expires > ?",
                (hash_key(secret), invitation.hash, time.time()),
            )
            if not accepted.rowcount:
                raise used_invitation()

    def sign_out(self, browser: str) -> None:
        """A key that has no secret is revoked with its last sign-in, since nothing could use it again."""
        with self._database.removing() as db:
            ended = {sign_in.key for sign_in in read_sign_ins(db) if sign_in.browser == browser}
            db.execute("DELETE FROM sign_ins WHERE browser = ?", (browser,))
            unused = ended - {sign_in.key for sign_in in read_sign_ins(db)}
            for key in read_keys(db):
                if key.hash in unused and not key.has_secret and not key.revoked:
                    change_key(db, key.name, {"revoked": True})
