"""Reads people's documents. Each person has a decoder of their own, so nobody waits for another's file."""

import asyncio
import hashlib
from pathlib import Path

from cachetools import LRUCache

from hearthd.errors import shutting_down
from hearthd.helper import Helper, HelperEndedError
from hearthd.protocol.attachments import Document, is_recording
from hearthd.serving.work import Work

_IDLE_SECONDS = 5
_REMEMBERED_CHARACTERS = 4 << 20
_ENTRY_CHARACTERS = 4096  # So that empty ones count too.

_Key = tuple[str, bytes]  # A person, and a file's digest.


class DocumentReader:
    def __init__(self, scratch_folder: Path) -> None:
        self._scratch_folder = scratch_folder
        self._decoders: dict[str, Helper] = {}
        self._reading: dict[_Key, asyncio.Task[Document]] = {}
        self._known = LRUCache[_Key, Document](_REMEMBERED_CHARACTERS, _size_of)

    async def read(self, work: Work, data: bytes, name: str, *, remember: bool) -> Document:
        """`remember` is for apps, which send a chat's files again with each turn."""
        person = work.caller.person.id
        key = person, await asyncio.to_thread(lambda: hashlib.sha256(data).digest() + name.encode())
        decoder = self._decoder_of(person)
        if not (document := self._known.get(key)) and is_recording(data):
            from hearthd.serving.speech.transcription import read_voice_note

            document = await read_voice_note(work, data, self._scratch_folder)
            remember &= not document.problem  # The owner may add the model that was lacking.
        elif not document:
            # One at a time, or a person who cancels could queue up files without end.
            while key not in self._reading and (own := [each for each in self._reading if each[0] == person]):
                await asyncio.wait([self._reading[own[0]]])
            if key not in self._reading:
                self._reading[key] = asyncio.create_task(self._decode(decoder, key, data, name))
            document = await asyncio.shield(self._reading[key])
        if remember and self._decoders.get(person) is decoder and _size_of(document) <= self._known.maxsize:
            self._known[key] = document
        return document

    async def forget(self, person: str) -> None:
        for key in [key for key in self._known if key[0] == person]:
            del self._known[key]
        if decoder := self._decoders.pop(person, None):
            await decoder.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.forget, list(self._decoders)))

    def _decoder_of(self, person: str) -> Helper:
        """Its process starts only when it is used."""
        from hearthd.documents import decoder

        new = Helper(decoder.__name__, seconds=decoder.WAIT_SECONDS, idle_seconds=_IDLE_SECONDS)
        return self._decoders.setdefault(person, new)

    async def _decode(self, helper: Helper, key: _Key, data: bytes, name: str) -> Document:
        from hearthd.documents import decoder

        try:
            return await helper.run(decoder.read_document, data, name)
        except HelperEndedError:
            if key[0] not in self._decoders:  # It was closed, which is no fault of the file's.
                raise shutting_down() from None
            return Document(problem=decoder.CRASHED)
        finally:
            del self._reading[key]


def _size_of(document: Document) -> int:
    return document.characters + _ENTRY_CHARACTERS
