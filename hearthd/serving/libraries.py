"""The server's list of libraries. What indexes and searches them is loaded only once there is one."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from hearthd.errors import not_found
from hearthd.helper import Helper
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.serving.admission import Admission
from hearthd.serving.caller import Caller
from hearthd.store.database import Database
from hearthd.store.libraries import Library, LibraryStore
from hearthd.store.names import folded
from hearthd.store.watcher import DatabaseWatcher

if TYPE_CHECKING:
    from hearthd.serving.indexing import Indexing


class Libraries:
    def __init__(
        self, database: Database, watcher: DatabaseWatcher, host: ModelHost, admission: Admission
    ) -> None:
        self.store = LibraryStore(database)
        self.on_changed: Callable[[Library], None] = lambda _: None
        self._host = host
        self._admission = admission
        self._follower = watcher.follow("libraries", self._reread)
        self._every: list[Library] | None = None
        self._indexing: Indexing | None = None
        self._refreshing = asyncio.Lock()

    @cached_property
    def searcher(self) -> Helper:
        return Helper("hearthd.documents.search", seconds=120, idle_seconds=300)

    def open_to(self, caller: Caller) -> list[Library]:
        """An address is not an identity, so a guest gets none."""
        return [
            each for each in self._every or () if not caller.by_address and each.is_open_to(caller.person.id)
        ]

    def find(self, caller: Caller, library_id: str) -> Library:
        """Another person's is refused just as one that never was."""
        if library := next((each for each in self.open_to(caller) if each.id == library_id), None):
            return library
        raise not_found("library")

    def for_turn(
        self, caller: Caller, model: Model, picked: Sequence[str]
    ) -> tuple[list[Library], list[str]]:
        """The libraries that the person picked and their assistant's, and a sentence on any that is gone."""
        found = [library for library in self.open_to(caller) if library.id in picked]
        problems = []
        if len(found) < len(set(picked)):
            problems.append("A library that was picked is no longer there.")
        found += self.named(caller, model.entry.options.libraries)
        return list(dict.fromkeys(found)), problems

    def named(self, caller: Caller, names: tuple[str, ...]) -> list[Library]:
        """For an assistant. Nobody can feed it their own text by sharing a library of the same name."""
        wanted = set(map(folded, names))
        oldest_last = sorted(self.open_to(caller), key=lambda each: (bool(each.folder), -each.created))
        return list({folded(each.name): each for each in oldest_last if folded(each.name) in wanted}.values())

    async def refresh(self) -> None:
        """For a route that has changed a library. Returns when the change is in force."""
        await self._follower.reload()

    async def _reread(self) -> None:
        async with self._refreshing:
            if (every := await asyncio.to_thread(self.store.every)) == self._every or self._host.stopping:
                return
            changed, self._every = set(every) ^ set(self._every or ()), every
            if self._indexing:  # First, or it might write to an index that has just been removed.
                await self._indexing.close()
            self._indexing = self._start_indexing(every) if every else None
            for library in changed:
                self.on_changed(library)
            await asyncio.to_thread(self.store.sweep)

    def files_changed(self) -> None:
        if self._indexing:
            self._indexing.wake()

    def check_indexes(self) -> None:
        """After a search has failed. One that is damaged is made again."""
        if self._indexing:
            self._indexing.check()

    async def close(self) -> None:
        async with self._refreshing:
            if self._indexing:
                await self._indexing.close()
            await self.searcher.close()

    def _start_indexing(self, every: list[Library]) -> "Indexing":
        from hearthd.serving.indexing import Indexing

        return Indexing(every, self.store, self._host, self._admission)
