"""The server's list of libraries. The code that indexes and searches is loaded only once a library exists."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from hearthd import limits
from hearthd.errors import HearthError, not_found, unavailable
from hearthd.helper import Helper
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.models import assistants
from hearthd.models.catalog import Entry
from hearthd.serving.admission import Admission
from hearthd.serving.caller import Caller
from hearthd.serving.ocr import Ocr
from hearthd.store.database import Database
from hearthd.store.libraries import Library, LibraryStore
from hearthd.store.watcher import DatabaseWatcher
from hearthd.threads import OwnThread

if TYPE_CHECKING:
    from hearthd.serving.indexing import Indexing


class Libraries:
    def __init__(
        self, database: Database, watcher: DatabaseWatcher, host: ModelHost, admission: Admission, ocr: Ocr
    ) -> None:
        self.store = LibraryStore(database)
        self.on_changed: Callable[[], None] = lambda: None
        self._host = host
        self._admission = admission
        self._ocr = ocr
        self._follower = watcher.follow("libraries", self._reread)
        self._every: list[Library] | None = None
        self._indexing: dict[Library, Indexing] = {}
        self._folder_threads = defaultdict[str, OwnThread](OwnThread)  # By library.
        self._refreshing = asyncio.Lock()

    @cached_property
    def searcher(self) -> Helper:
        return Helper("hearthd.documents.search", seconds=120, idle_seconds=300)

    def open_to(self, caller: Caller) -> list[Library]:
        """An address is not an identity, so a guest gets no libraries."""
        if caller.by_address:
            return []
        return [library for library in self._every or () if library.is_open_to(caller.person.id)]

    def find(self, caller: Caller, library_id: str) -> Library:
        """Another person's library gets the same error as a library that does not exist."""
        for library in self.open_to(caller):
            if library.id == library_id:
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
        for library in assistants.libraries_of(model.entry, self._every or []).values():
            if library and library in self.open_to(caller):
                found.append(library)
            else:
                problems.append(f"A library of {model.name} is gone, or is not open to you.")
        return list(dict.fromkeys(found)), list(dict.fromkeys(problems))

    def notices_for(self, entry: Entry) -> list[str]:
        return assistants.notices(entry, self._every or [])

    async def read_from_folder(self, library: Library, path: bytes) -> bytes:
        """Each library has a thread of its own for this, so a share that stalls holds up nothing else."""
        from hearthd.documents import folders

        thread = self._folder_threads[library.id]
        try:
            async with asyncio.timeout(limits.FOLDER_SECONDS):
                return await thread.run(folders.read_file, library.folder, path)
        except TimeoutError:
            raise unavailable(
                f"{library.name}'s folder is out of reach. Try again later.", "library_unreachable"
            ) from None
        except (OSError, HearthError):
            raise not_found("file") from None

    async def refresh(self) -> None:
        """For a route that has changed a library. Returns when the change is in force."""
        await self._follower.reload()

    async def _reread(self) -> None:
        async with self._refreshing:
            every = await asyncio.to_thread(self.store.every)
            if every == self._every or self._host.stopping:
                return
            self._every = every
            # First, or one might write to an index that has just been removed. They all begin afresh, since
            # a new private folder changes what the others may hold.
            await self._stop_indexing()
            self._indexing = self._start_indexing(every) if every else {}
            self.on_changed()
            await asyncio.to_thread(self.store.sweep)

    def files_changed(self, library: Library) -> None:
        if indexing := self._indexing.get(library):
            indexing.files_changed()

    def is_behind(self, library: Library) -> bool:
        return library in self._indexing and self._indexing[library].is_behind

    def models_changed(self) -> None:
        for indexing in self._indexing.values():
            indexing.embedder_changed()

    def check_indexes(self) -> None:
        """Call it after a search has failed. A damaged index is then built again."""
        for indexing in self._indexing.values():
            indexing.check()

    async def close(self) -> None:
        async with self._refreshing:
            await self._stop_indexing()
            await self.searcher.close()

    def _start_indexing(self, every: list[Library]) -> dict[Library, "Indexing"]:
        from hearthd.serving.indexing import Indexers, Indexing

        shared = Indexers(self.store, self._host, self._admission, self._ocr)
        return {library: Indexing(library, shared) for library in every}

    async def _stop_indexing(self) -> None:
        stopping = self._indexing
        self._indexing = {}
        await asyncio.gather(*(indexing.close() for indexing in stopping.values()))
