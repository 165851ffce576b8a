"""Reads people's documents. Each person has a decoder of their own, so nobody waits for another's file."""

import asyncio
import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

from cachetools import LRUCache

from hearthd import extras
from hearthd.errors import HearthError, shutting_down
from hearthd.helper import Helper, HelperEndedError
from hearthd.protocol.attachments import Attachment, Document, Scan, is_recording
from hearthd.serving.ocr import Ocr
from hearthd.serving.work import Work

_IDLE_SECONDS = 5
_CHECKED_PIXELS = 64 * 64
_REMEMBERED_CHARACTERS = 4 << 20
_ENTRY_CHARACTERS = 4096  # Added to each document's size, so that empty documents count too.

_Key = tuple[str, bytes]  # A person, and a file's digest.


class DocumentReader:
    def __init__(self, scratch_folder: Path, ocr: Ocr) -> None:
        self._ocr = ocr
        self._pages_read: dict[str, tuple[int, int]] = {}  # By person, while OCR is reading for them.
        self._scratch_folder = scratch_folder
        self._decoders: dict[str, Helper] = {}
        self._reading: dict[_Key, asyncio.Task[Document]] = {}
        self._waiting = Counter[_Key]()
        self._known = LRUCache[_Key, Document](_REMEMBERED_CHARACTERS, _size_of)

    async def read(self, work: Work, data: bytes, name: str, *, remember: bool) -> Document:
        """`remember` is for apps, which send a chat's files again with each turn. A picture is one scan."""
        person = work.caller.person.id
        decoder = self._decoder_of(person)  # Before any wait, so that `forget` finds it.
        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).digest() + name.encode())
        key = (person, digest)
        document = self._known.get(key)
        if document and document.unrecognized and extras.is_installed("ocr"):
            document = None  # The extra has been added since.
        if not document and is_recording(data):
            from hearthd.serving.speech.transcription import read_voice_note

            document = await read_voice_note(work, data, self._scratch_folder)
            if document.problem:
                remember = False  # The owner may add the model that was lacking.
        elif not document:
            await self._wait_for_other_files(key)
            if key not in self._reading:
                self._reading[key] = asyncio.create_task(self._decode(decoder, key, data, name))
            document = await self._result_of(key)
        was_forgotten = self._decoders.get(person) is not decoder
        if remember and not was_forgotten and _size_of(document) <= self._known.maxsize:
            self._known[key] = document
        return document

    def pages_read(self, person: str) -> tuple[int, int] | None:
        """While OCR reads a file of theirs: how many of its scans are done, and how many it has."""
        return self._pages_read.get(person)

    async def check_picture(self, work: Work, picture: Attachment) -> None:
        """Raises if it cannot be decoded."""
        from hearthd.documents import decoder

        try:
            await self._decoder_of(work.caller.person.id).run(decoder.read_picture, picture, _CHECKED_PIXELS)
        except HelperEndedError:
            raise HearthError(picture.sentence(decoder.CRASHED), code="invalid_attachment") from None

    async def forget(self, person: str) -> None:
        for key in [key for key in self._known if key[0] == person]:
            del self._known[key]
        if decoder := self._decoders.pop(person, None):
            await decoder.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.forget, list(self._decoders)))

    async def _result_of(self, key: _Key) -> Document:
        self._waiting += Counter([key])
        try:
            return await asyncio.shield(self._reading[key])
        finally:
            self._waiting -= Counter([key])

    async def _wait_for_other_files(self, key: _Key) -> None:
        """A person's files are read one at a time, or cancelled requests could queue up files without end."""
        person, _ = key
        while key not in self._reading:
            running = [task for (owner, _), task in self._reading.items() if owner == person]
            if not running:
                return
            await asyncio.wait([running[0]])

    def _decoder_of(self, person: str) -> Helper:
        """A decoder's process starts only when the decoder is used."""
        from hearthd.documents import decoder

        new = Helper(decoder.__name__, seconds=decoder.WAIT_SECONDS, idle_seconds=_IDLE_SECONDS)
        return self._decoders.setdefault(person, new)

    async def _decode(self, helper: Helper, key: _Key, data: bytes, name: str) -> Document:
        from hearthd.documents import decoder

        person, _ = key

        async def draw(index: int, pixels: int) -> bytes:
            page = document.pages[index]
            return await helper.run(decoder.draw_for_ocr, page.inner or Scan(data, page.number), pixels)

        def on_page(done: int, total: int) -> None:
            if not self._waiting[key]:  # A long scan is not finished for someone who has left.
                raise asyncio.CancelledError
            self._pages_read[person] = (done, total)

        try:
            document = await helper.run(decoder.read_document, data, name)
            return _without_pictures(await self._ocr.read_scans(document, draw, on_page=on_page))
        except HelperEndedError:
            if person not in self._decoders:  # The decoder was closed, so the file is not at fault.
                raise shutting_down() from None
            return Document(problem=decoder.CRASHED)
        finally:
            del self._reading[key]
            self._pages_read.pop(person, None)


def _without_pictures(document: Document) -> Document:
    """A picture from inside a file has served once OCR has seen it."""
    return replace(document, pages=tuple(replace(page, inner=None) for page in document.pages))


def _size_of(document: Document) -> int:
    return document.characters + _ENTRY_CHARACTERS
