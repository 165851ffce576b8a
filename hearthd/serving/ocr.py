"""Has scanned pages and photos of paper read. One process does that for everyone, a page at a time."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property

from hearthd import extras, limits
from hearthd.errors import HearthError, unavailable
from hearthd.helper import Helper, HelperEndedError
from hearthd.hosting.host import ModelHost
from hearthd.protocol.attachments import Document, Page
from hearthd.protocol.plans import RAM

log = logging.getLogger("hearthd")

_IDLE_SECONDS = 20
_WAIT_SECONDS = 1200  # Processor time is the real limit. This one ends a process that is stuck.
_QUIET_PATIENCE_SECONDS = 60
_GLANCE_PIXELS = 200_000
_LEAST_PHOTO_CHARACTERS = 4  # Fewer are mostly shapes that look like letters.

# Draws the document's page of this index as a JPEG of at most so many pixels, in the file's own decoder.
Draw = Callable[[int, int], Awaitable[bytes]]


class Ocr:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    @cached_property
    def _helper(self) -> Helper:
        return Helper("hearthd.documents.ocr_calls", seconds=_WAIT_SECONDS, idle_seconds=_IDLE_SECONDS)

    async def close(self) -> None:
        await self._helper.close()

    async def read_scans(
        self,
        document: Document,
        draw: Draw,
        *,
        background: bool = False,
        on_page: Callable[[int, int], None] = lambda done, total: None,
    ) -> Document:
        """The document with its scans' text. Without the extra, it is as it was."""
        if not (document.unrecognized and extras.is_installed("ocr")):
            return document
        pages = list(document.pages)
        scans = [index for index, page in enumerate(pages) if page.scan and not page.recognized]
        for done, index in enumerate(scans):
            on_page(done, len(scans))
            if background:
                await self._host.wait_for_quiet(_QUIET_PATIENCE_SECONDS)
            self._check_memory()
            try:
                pages[index] = await self._read_page(pages[index], index, draw, glance_first=background)
            except HearthError as error:
                if error.status != 400:
                    raise
                if len(pages) == 1:
                    return Document(problem=error.message)
                pages[index] = replace(pages[index], recognized=True, unread="a scan that is damaged")
            except HelperEndedError as ending:
                log.warning("A scan was not read. %s", ending)
                raise unavailable("Reading a scan was cut short. Try again.", "ocr_failed") from None
        return replace(document, pages=tuple(pages))

    async def _read_page(self, page: Page, index: int, draw: Draw, *, glance_first: bool) -> Page:
        """`glance_first` is for folders, where most photos are not of paper."""
        from hearthd.documents import ocr_calls

        page = replace(page, recognized=True)
        is_photo = not (page.inner.number if page.inner else page.number)
        if is_photo and glance_first:
            lines = await self._helper.run(ocr_calls.count_lines, await draw(index, _GLANCE_PIXELS))
            if not lines:
                return page
        reading = await self._helper.run(ocr_calls.read, await draw(index, limits.OCR_PIXELS))
        unread = "; ".join(filter(None, (page.unread, reading.unread)))
        if len(reading.text) < (_LEAST_PHOTO_CHARACTERS if is_photo else 1):
            return replace(page, unread=unread)
        # The rest of the page's own text is drawn on it too, so OCR has read that again.
        text = "\n".join(filter(None, (reading.text, page.comments)))
        return replace(page, text=f"{text}\n\n" if page.inner else text, unread=unread)

    def _check_memory(self) -> None:
        memory = self._host.memory
        if not self._helper.is_running and memory.spare() - memory.used.get(RAM, 0) < limits.OCR_BYTES:
            raise HearthError(
                f"Reading scans takes {limits.OCR_BYTES >> 20} MiB of memory, and the models leave less.",
                owner_fix="Unload one, or give a smaller --ctx.",
                status=503,
                code="ocr_memory_short",
            )
