"""How much of their storage a person has used: for their chats, and for what they have put in libraries."""

import sqlite3

from hearthd.errors import HearthError

ROW_BYTES = 256  # What a row costs beside its text, so that empty ones count too.


def used_by(db: sqlite3.Connection, person: str) -> int:
    chats = "SELECT total(bytes) FROM chats WHERE person = ?1"
    uploads = "SELECT total(length(data) + ?2) FROM uploads JOIN libraries ON library = id WHERE person = ?1"
    return int(db.execute(f"SELECT ({chats}) + ({uploads})", (person, ROW_BYTES)).fetchone()[0])


def over_quota(quota: int) -> HearthError:
    size = f"{quota / 2**20:,.1f} MiB" if quota >> 20 else f"{quota >> 10} KiB"
    if quota:
        message = f"Your chats and files may take {size}, and there is no room for this. Delete some"
    else:
        message = "New messages and files are not kept for you. Use a temporary chat"
    return HearthError(
        f"{message}, or ask the server's owner for more storage.", status=413, code="storage_full"
    )
