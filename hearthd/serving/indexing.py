"""Keeps each library's index in step with its files, in the background. All progress is in the index."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from hearthd import limits
from hearthd.documents import decoder, indexer
from hearthd.documents.folders import Listing
from hearthd.errors import HearthError
from hearthd.helper import Helper, HelperEndedError
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import Document
from hearthd.protocol.messages import BatchTexts
from hearthd.serving.admission import Admission
from hearthd.serving.caller import Caller
from hearthd.serving.embedding import embed_for_search, prefixes_of
from hearthd.store.keys import Key
from hearthd.store.libraries import Library, LibraryStore
from hearthd.store.people import Person

log = logging.getLogger("hearthd.libraries")

_TURN_SECONDS = 5.0  # Of one library's reading or embedding, before the others have theirs.
_BATCH_PASSAGES = 16
_UPLOADS_SCAN_FACTOR = 4  # Uploads are scanned this much less often, since a change calls `wake`.
_INDEXER = Caller(Key("", "", background=True), Person("", ""), by_address=True)


@dataclass
class _Followed:
    library: Library
    seen: bytes = b""  # The digest of its last listing.
    scan_at: float = 0.0
    waiting: list[tuple[bytes, str]] = field(default_factory=list)
    embedded_by: str = ""  # The embedder that has made vectors for all the library's passages.
    suspect: bool = False  # The index may be damaged.
    problem: str = ""  # The last error that was logged.


class Indexing:
    """Text and vectors have a task each, so that words can be searched while an embedder waits for memory."""

    def __init__(
        self, libraries: list[Library], store: LibraryStore, host: ModelHost, admission: Admission
    ) -> None:
        self._admission = admission
        self._followed = [_Followed(library) for library in libraries]
        self._store = store
        self._host = host
        # The reader exits soon when idle, which frees the large packages that it has imported.
        self._scanner = Helper(indexer.__name__, seconds=decoder.WAIT_SECONDS, idle_seconds=60)
        self._reader = Helper(indexer.__name__, seconds=decoder.WAIT_SECONDS, idle_seconds=5)
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in (self._read, self._embed)]

    def wake(self) -> None:
        for followed in self._followed:
            if not followed.library.folder:
                followed.scan_at = 0.0

    def check(self) -> None:
        for followed in self._followed:
            followed.suspect = True

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(asyncio.wait(self._tasks), self._scanner.close(), self._reader.close())

    async def _repeat(self, step: Callable[[_Followed], Awaitable[bool]]) -> None:
        """A step returns whether it has more to do."""
        while True:
            busy = [await self._attempt(step, followed) for followed in self._followed]
            await asyncio.sleep(0 if any(busy) else 0.5)

    async def _attempt(self, step: Callable[[_Followed], Awaitable[bool]], followed: _Followed) -> bool:
        try:
            return await step(followed)
        except (HearthError, HelperEndedError, OSError, sqlite3.Error) as error:
            if str(error) != followed.problem and not self._host.stopping:
                log.warning("Indexing the library %s will be tried again: %s", followed.library.id, error)
            followed.problem = str(error)
            followed.seen = b""
            if type(error) is sqlite3.DatabaseError:  # The index is damaged, or of another version.
                await asyncio.to_thread(self._store.drop_index, followed.library.id)
                followed.scan_at = 0.0
        except Exception:
            log.exception("Indexing the library %s failed", followed.library.id)
        await asyncio.sleep(min(limits.SCAN_SECONDS, _TURN_SECONDS))
        return False

    async def _read(self, followed: _Followed) -> bool:
        index = self._store.index_of(followed.library)
        if followed.suspect:
            followed.suspect = False
            await self._scanner.run(indexer.check, index)
        await self._scan_if_due(followed, index)
        replaced = False
        began = time.monotonic()
        while followed.waiting and time.monotonic() - began < _TURN_SECONDS:
            file, stamp = followed.waiting.pop()
            replaced |= await self._add_file(followed.library, index, file, stamp)
            followed.embedded_by = ""
        if replaced:
            await self._reader.run(indexer.purge, index)
        return bool(followed.waiting)

    async def _scan_if_due(self, followed: _Followed, index: Path) -> None:
        library = followed.library
        now = time.monotonic()
        if now < followed.scan_at:
            return
        factor = 1 if library.folder else _UPLOADS_SCAN_FACTOR
        followed.scan_at = now + limits.SCAN_SECONDS * factor
        files = await asyncio.to_thread(self._files_of, library)
        private = await asyncio.to_thread(self._store.hidden_from, library)
        followed.seen, waiting = await self._scanner.run(indexer.scan, index, files, private, followed.seen)
        if waiting is not None:
            followed.waiting = waiting
            followed.embedded_by = ""

    async def _add_file(self, library: Library, index: Path, file: bytes, stamp: str) -> bool:
        """Returns whether the file replaced an earlier version in the index."""
        try:
            data = None
            if not library.folder:
                data = await asyncio.to_thread(self._store.upload_data, library, file.decode())
            return await self._reader.run(indexer.add, index, file, stamp, library.folder, data)
        except HelperEndedError:
            return await self._scanner.run(indexer.put, index, file, stamp, Document(problem=decoder.CRASHED))
        except HearthError as error:
            if error.status != 404:
                raise
            return False  # The file has just been removed.

    def _files_of(self, library: Library) -> bytes | Listing:
        if library.folder:
            return library.folder
        uploads = self._store.uploads(library).items()
        stamps = {name.encode(): f"{added * 1e9:.0f} {size}" for name, (added, size) in uploads}
        return Listing(stamps, {b"": ""})

    async def _embed(self, followed: _Followed) -> bool:
        model = self._host.defaults.get("embedding")
        if not model or not followed.seen or followed.embedded_by == model.entry.file.fingerprint:
            return False
        path = self._store.index_of(followed.library)
        embedder = model.entry.file.fingerprint
        followed.embedded_by = embedder  # Set first, so that a file which comes meanwhile can clear it.
        began = time.monotonic()
        passages: dict[int, str] = {}
        vectors: list[bytes] = []
        try:
            while passages := await self._scanner.run(
                indexer.swap_vectors, path, embedder, list(passages), vectors, _BATCH_PASSAGES
            ):
                if vectors and time.monotonic() - began > _TURN_SECONDS:
                    break
                vectors = await self._vectors(model, list(passages.values()))
        except BaseException:
            followed.embedded_by = ""
            raise
        if passages:
            followed.embedded_by = ""
        return bool(passages)

    async def _vectors(self, model: Model, texts: list[str]) -> list[bytes]:
        """Embedding all but stops while people are being answered: each change of model costs them time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3 * _TURN_SECONDS):
                while self._host.is_answering:  # noqa: ASYNC110
                    await asyncio.sleep(0.25)
        _, prefix = prefixes_of(model)
        inputs = BatchTexts([prefix + text for text in texts], truncate=True)
        with contextlib.closing(self._admission.admit(_INDEXER, "indexing")) as work:
            return await embed_for_search(work, model, inputs)
