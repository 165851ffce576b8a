"""A database for temporary chats, which never touches the disk."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hearthd.store import schema


class MemoryDatabase:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("PRAGMA temp_store = MEMORY")
        schema.migrate(self._db)
        self._db.commit()
        self._lock = threading.Lock()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db

    reading = removing = writing
