"""Keeps a library's index in step with its files, in the background. All progress is in the index.

Each library has its own tasks and its own helper process, so a share that stalls holds up no other.
"""

import asyncio
import contextlib
import logging
import math
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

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
from hearthd.serving.folder_watch import FolderWatch
from hearthd.serving.ocr import Ocr
from hearthd.store.keys import Key
from hearthd.store.libraries import Library, LibraryStore
from hearthd.store.people import Person

log = logging.getLogger("hearthd.libraries")

_TURN_SECONDS = 5.0  # Of one library's work, before another has its turn.
_AT_ONCE = 2  # Libraries that are being read.
_BATCH_FILES = 2000
_BATCH_PASSAGES = 16
_POLLS_A_SCAN = 20  # Only a listing finds a file that another machine has changed in its place.
_POLLS_A_SCAN_UNWATCHED = 3
_ATTEMPTS = 2  # For a file that ends its reader. The next start of the server tries it again.
_INDEXER = Caller(Key("", "", background=True), Person("", ""), by_address=True)


@dataclass
class Indexers:
    """What all the libraries' indexing shares."""

    store: LibraryStore
    host: ModelHost
    admission: Admission
    ocr: Ocr
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_AT_ONCE))

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Few helpers run at once. One that overstays, perhaps on a stalled share, is no longer counted."""
        await self.turns.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self.turns.release)
            timer = asyncio.get_running_loop().call_later(2 * _TURN_SECONDS, held.close)
            try:
                yield
            finally:
                timer.cancel()


class Indexing:
    """Text, scans and vectors have a task each, so that the slow ones hold up no new file and no removal."""

    def __init__(self, library: Library, shared: Indexers) -> None:
        self._library = library
        self._shared = shared
        self._index = shared.store.index_of(library)
        self._helper = Helper(indexer.__name__, seconds=decoder.WAIT_SECONDS, idle_seconds=3)
        self._waiting: list[tuple[bytes, str]] = []
        self._with_scans: dict[tuple[bytes, str], None] = {}  # In order. They wait for OCR.
        self._crashes = Counter[tuple[bytes, str]]()
        self._alone = 0  # So many files are read one by one, to find which of a batch ended the helper.
        self._scan_at = 0.0
        self._next_scan_allowed = 0.0
        self._purge_at: float | None = None
        self._is_suspect = False  # The index may be damaged.
        self._logged = ""
        self.is_behind = False  # Its index could not be written, so it may hold what has gone.
        self._has_files = asyncio.Event()
        self._has_scans = asyncio.Event()
        self._has_passages = asyncio.Event()
        self._watch = FolderWatch(library.folder, self.files_changed) if library.folder else None
        steps = [self._read, self._read_scans, self._embed]
        if self._watch:
            steps.append(partial(self._poll, self._watch))
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in steps]

    def files_changed(self) -> None:
        self._scan_at = min(self._scan_at, self._next_scan_allowed)
        self._has_files.set()

    def embedder_changed(self) -> None:
        self._has_passages.set()

    def check(self) -> None:
        self._is_suspect = True
        self.files_changed()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._watch:
            self._watch.close()
        await asyncio.gather(asyncio.wait(self._tasks), self._helper.close())

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
                continue
            except (HearthError, HelperEndedError, OSError, sqlite3.Error) as error:
                if str(error) != self._logged and not self._shared.host.stopping:
                    log.warning("Indexing the library %s will be tried again: %s", self._library.id, error)
                self._logged = str(error)
                self.is_behind |= isinstance(error, sqlite3.OperationalError)
                if type(error) is sqlite3.DatabaseError:  # The index is damaged, or of another version.
                    await asyncio.to_thread(self._shared.store.drop_index, self._library.id)
                    self._scan_at = 0.0
                    self._has_files.set()
                    await asyncio.sleep(min(1, limits.SCAN_SECONDS))
                    continue
            except Exception:
                log.exception("Indexing the library %s failed", self._library.id)
            await asyncio.sleep(limits.SCAN_SECONDS)

    async def _poll(self, watch: FolderWatch) -> None:
        await asyncio.sleep(limits.SCAN_SECONDS)
        loop = asyncio.get_running_loop()
        await watch.poll(on_stall=lambda: loop.run_in_executor(None, indexer.note_stall, self._index))

    async def _read(self) -> None:
        """Takes one turn, and then waits until there is more to do."""
        self._has_files.clear()
        if self._waiting or time.time() >= self._due_at():
            async with self._shared.turn():
                await self._take_turn()
            self._has_passages.set()
        if not self._waiting:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._due_at() - time.time()):
                    await self._has_files.wait()

    def _due_at(self) -> float:
        return min(self._scan_at, self._purge_at or math.inf)

    async def _take_turn(self) -> None:
        if self._is_suspect:
            self._is_suspect = False
            await self._helper.run(indexer.check, self._index)
        if time.time() >= self._scan_at:
            await self._scan()
        began = time.monotonic()
        while self._waiting and time.monotonic() - began < _TURN_SECONDS:
            await self._add_files()
        self._purge_at = await self._helper.run(indexer.purge_if_due, self._index)
        self.is_behind = False

    async def _scan(self) -> None:
        began = time.time()
        is_watched = not self._watch or self._watch.sees_all
        self._scan_at = began + limits.SCAN_SECONDS * (
            _POLLS_A_SCAN if is_watched else _POLLS_A_SCAN_UNWATCHED
        )
        try:
            files: bytes | Listing = self._library.folder
            if not files:
                files = await asyncio.to_thread(self._uploads)
            private = await asyncio.to_thread(self._shared.store.hidden_from, self._library)
            scanned = await self._helper.run(indexer.scan, self._index, files, private)
        except Exception:
            self._scan_at = 0.0
            raise
        still_there = set(scanned.waiting)
        self._with_scans = {key: None for key in self._with_scans if key in still_there}
        self._waiting = [key for key in scanned.waiting if key not in self._with_scans]
        if self._watch:
            # A folder that is being filled is listed again only after a while, and a large one after longer.
            self._next_scan_allowed = time.time() + min(10 * (time.time() - began), 2 * limits.SCAN_SECONDS)
            self._scan_at = max(self._scan_at, self._next_scan_allowed)
            await self._watch.follow(scanned.folders)

    def _uploads(self) -> Listing:
        uploads = self._shared.store.uploads(self._library).items()
        return Listing({name.encode(): f"{added * 1e9:.0f} {size}" for name, (added, size) in uploads})

    async def _add_files(self) -> None:
        files = await self._next_files()
        if not files:
            return
        try:
            count, with_scans = await self._add(files)
        except HelperEndedError:
            self._alone = max(self._alone, len(files))
            if len(files) == 1:
                self._crashes[self._waiting[-1]] += 1
            return
        del self._waiting[len(self._waiting) - count :]
        self._alone = max(0, self._alone - count)
        if with_scans:
            self._with_scans |= dict.fromkeys(with_scans)
            self._has_scans.set()

    async def _next_files(self) -> list[indexer.File]:
        folder = self._library.folder
        if folder:
            count = 1 if self._alone else _BATCH_FILES
            return [indexer.File(folder, path, stamp) for path, stamp in reversed(self._waiting[-count:])]
        if upload := await self._file_of(*self._waiting[-1]):
            return [upload]
        self._waiting.pop()
        return []

    async def _file_of(self, path: bytes, stamp: str) -> indexer.File | None:
        """None for an upload that has just been removed."""
        if self._library.folder:
            return indexer.File(self._library.folder, path, stamp)
        try:
            data = await asyncio.to_thread(self._shared.store.upload_data, self._library, path.decode())
        except HearthError as error:
            if error.status != 404:
                raise
            return None
        return indexer.File(b"", path, stamp, data)

    async def _add(self, files: list[indexer.File]) -> tuple[int, list[tuple[bytes, str]]]:
        if self._crashes[self._waiting[-1]] < _ATTEMPTS:
            return await self._helper.run(indexer.add, self._index, files)
        await self._give_up_on(files[0].path)
        return 1, []

    async def _give_up_on(self, path: bytes) -> None:
        unstamped = indexer.File(b"", path, "")
        await self._helper.run(indexer.store, self._index, [(unstamped, Document(problem=decoder.CRASHED))])

    async def _read_scans(self) -> None:
        """Reads one file that has scans, or waits until there is one."""
        if not self._with_scans:
            self._has_scans.clear()
            await self._has_scans.wait()
            return
        key = next(iter(self._with_scans))
        file = await self._file_of(*key)
        if file and self._crashes[key] >= _ATTEMPTS:
            await self._give_up_on(file.path)
        elif file:
            async with self._shared.turn():
                result = await self._with_scans_read(file)
            if not result:
                self._crashes[key] += 1
                return
            if key in self._with_scans:
                await self._helper.run(indexer.store, self._index, [(file, result)])
        self._with_scans.pop(key, None)
        self._has_passages.set()

    async def _with_scans_read(self, file: indexer.File) -> Document | OSError | None:
        """None if the file ended one of the processes that read it."""

        async def draw(page: int, pixels: int) -> bytes:
            if (file.path, file.stamp) not in self._with_scans:
                raise FileNotFoundError  # It has changed or gone meanwhile.
            return await self._helper.run(indexer.draw, file, page, pixels)

        try:
            document = await self._helper.run(indexer.read, file)
            return await self._shared.ocr.read_scans(document, draw, background=True)
        except HelperEndedError:
            return None
        except HearthError as error:
            self._shared.host.check_running()
            return None if error.code == "ocr_failed" else OSError(0, error.message.rstrip("."))
        except OSError as error:
            return error

    async def _embed(self) -> None:
        """Makes the vectors that are missing, and then waits until more may be."""
        await self._has_passages.wait()
        self._has_passages.clear()
        passages: dict[int, str] = {}
        vectors: list[bytes] = []
        model = self._shared.host.defaults.get("embedding")
        try:
            while model and model is self._shared.host.defaults.get("embedding"):
                embedder = model.entry.file.fingerprint
                passages = await self._helper.run(
                    indexer.swap_vectors, self._index, embedder, list(passages), vectors, _BATCH_PASSAGES
                )
                if not passages:
                    break
                vectors = await self._vectors(model, list(passages.values()))
        except Exception:
            self._has_passages.set()
            raise

    async def _vectors(self, model: Model, texts: list[str]) -> list[bytes]:
        """Embedding all but stops while people are being answered: each change of model costs them time."""
        await self._shared.host.wait_for_quiet(3 * _TURN_SECONDS)
        _, prefix = prefixes_of(model)
        inputs = BatchTexts([prefix + text for text in texts], truncate=True)
        with contextlib.closing(self._shared.admission.admit(_INDEXER, "indexing")) as work:
            return await embed_for_search(work, model, inputs)
