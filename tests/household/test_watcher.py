"""How the server's copies of stored data follow the database."""

import asyncio

import pytest

from hearthd.errors import HearthError
from hearthd.store import watcher as watching
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.watcher import DatabaseWatcher
from tests.harness import wait_until


@pytest.mark.parametrize("way", ["catch_up", "reload"])
def test_a_read_that_began_before_a_change_does_not_stand_for_it(tmp_path, way):
    database = Database(tmp_path).prepare()
    seen = []

    async def main():
        began, go_on = asyncio.Event(), asyncio.Event()

        async def read():
            seen.append([key.name for key in KeyStore(database).all_keys()])
            began.set()
            await go_on.wait()

        follower = DatabaseWatcher(database).follow("keys", read)
        follower.poll()
        await began.wait()
        KeyStore(database).add("phone")
        go_on.set()
        await getattr(follower, way)()
        await follower.catch_up()

    asyncio.run(main())
    assert seen == [[], ["phone"]]


def test_a_follower_that_is_stuck_delays_no_other(tmp_path):
    async def main():
        watcher = DatabaseWatcher(Database(tmp_path).prepare())
        keys_were_read = asyncio.Event()

        async def read_keys():
            keys_were_read.set()

        watcher.follow("models", asyncio.Event().wait)
        watcher.follow("keys", read_keys)
        watcher.start()
        assert await asyncio.wait_for(keys_were_read.wait(), 30)
        watcher.stop()

    asyncio.run(main())


def test_a_read_that_fails_is_tried_until_it_succeeds(tmp_path):
    async def main():
        failures = [HearthError("The disk is busy.")] * 3
        succeeded = asyncio.Event()

        async def read():
            if failures:
                raise failures.pop()
            succeeded.set()

        follower = DatabaseWatcher(Database(tmp_path).prepare()).follow("keys", read)
        for _ in range(4):
            follower.poll()
            await asyncio.sleep(0)
        assert succeeded.is_set()

    asyncio.run(main())


def test_an_idle_watcher_sleeps_until_the_database_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(watching, "_IDLE_POLL_SECONDS", 3600)
    database = Database(tmp_path).prepare()

    async def main():
        watcher = DatabaseWatcher(database)
        loop = asyncio.get_running_loop()
        key_was_seen = asyncio.Event()

        async def read():
            if KeyStore(database).all_keys():
                key_was_seen.set()

        watcher.follow("keys", read)
        watcher.start()
        await asyncio.to_thread(wait_until, lambda: watcher._next_poll.when() > loop.time() + 60)
        KeyStore(database).add("phone")
        assert await key_was_seen.wait()
        watcher.stop()

    asyncio.run(asyncio.wait_for(main(), 30))
