"""The server's copy of the keys."""

import asyncio
import threading

import pytest

from hearthd.store import key_cache
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.ledger import Ledger


@pytest.mark.parametrize("way", ["refresh", "reload"])
def test_a_read_that_began_before_a_change_does_not_stand_for_it(tmp_path, monkeypatch, way):
    monkeypatch.setattr(key_cache, "FRESH_SECONDS", 0)
    monkeypatch.setattr(key_cache, "PATIENCE_SECONDS", 30)
    database, read, go_on = Database(tmp_path).prepare(), threading.Event(), threading.Event()
    ledger = Ledger(database)
    today = ledger.read_today()

    def read_today():
        read.set()  # The keys are read just before this.
        go_on.wait(30)
        return today

    monkeypatch.setattr(ledger, "read_today", read_today)

    async def main():
        cache = key_cache.KeyCache(database, ledger, None)
        earlier = asyncio.create_task(cache.refresh())
        await asyncio.to_thread(read.wait, 30)
        key = KeyStore(database).add("phone")
        go_on.set()
        await getattr(cache, way)()
        assert cache.find(key.secret).name == "phone"
        await earlier

    asyncio.run(main())
