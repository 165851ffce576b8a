"""Replaces a request's pictures by placeholders, and decodes them in a helper process."""

import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial

from cachetools import LRUCache

from hearthd.documents import decoder
from hearthd.documents.decoder import Pixels
from hearthd.errors import HearthError
from hearthd.helper import BlockingHelper, HelperEndedError
from hearthd.protocol.attachments import MOST_ATTACHMENTS, PLACEHOLDER, UNREAD, UNSEEN, Attachment
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.scopes import readable_from, tag_of
from hearthd.runtime import limits

# A prompt's text holds picture number n as the lone surrogate FIRST_PLACEHOLDER + n.
FIRST_PLACEHOLDER = 0xDA00
PLACEHOLDERS = f"[{chr(FIRST_PLACEHOLDER)}-{chr(FIRST_PLACEHOLDER + MOST_ATTACHMENTS)}]"
_REMEMBERED = 1024
_UNREADABLE = Pixels(0, 0, b"")


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes
    width: int
    height: int
    rgb: Callable[[], bytes]  # May decode the file again. Only the vision encoder needs the pixels.


class PictureReader:
    """Safe to use from several threads.

    Clients send a chat's pictures again with each turn, so the reader remembers the sizes of each scope's
    latest pictures, but not their pixels.
    """

    def __init__(self, most_pixels: int) -> None:
        self._most_pixels = most_pixels
        self._known = LRUCache[tuple[str, bytes], Pixels](_REMEMBERED)
        self._lock = threading.Lock()

    def read(self, request: GenerationRequest, scope: str) -> tuple[GenerationRequest, list[Picture]]:
        pictures: list[Picture] = []
        deadline = time.monotonic() + limits.ALL_PICTURES_SECONDS
        digest_of = cache(lambda data: hashlib.sha256(data).digest())  # A scan's pages share their data.

        def placeholder(attachment: Attachment) -> str:
            if not self._most_pixels:
                return UNSEEN
            if time.monotonic() > deadline:
                message = "This request's pictures take too long to read. Send fewer at once."
                raise HearthError(message, code="attachments_too_slow")
            digest = digest_of(attachment.data) + attachment.page.to_bytes(4)
            pixels = self._pixels(attachment, scope, digest, helper)
            if pixels == _UNREADABLE:
                return UNREAD
            rgb = partial(bytes, pixels.rgb) if pixels.rgb else partial(self._decode_again, attachment)
            pictures.append(Picture(digest, pixels.width, pixels.height, rgb))
            return chr(FIRST_PLACEHOLDER + len(pictures) - 1)

        def filled(text: str, attachments: tuple[Attachment, ...]) -> str:
            first, *rest = text.split(PLACEHOLDER)
            return first + "".join(
                placeholder(attachment) + after for attachment, after in zip(attachments, rest, strict=True)
            )

        with closing(_helper()) as helper:
            messages = tuple(
                replace(message, content=filled(message.content, message.attachments), attachments=())
                for message in request.messages
            )
            memory = filled(request.memory, request.attachments)
        return replace(request, messages=messages, memory=memory, attachments=()), pictures

    def forget(self, prefix: bytes) -> None:
        with self._lock:
            for key in [key for key in self._known if tag_of(key[0]).startswith(prefix)]:
                del self._known[key]

    def _pixels(self, attachment: Attachment, scope: str, digest: bytes, helper: BlockingHelper) -> Pixels:
        with self._lock:
            known = (self._known.get((readable, digest)) for readable in readable_from(scope))
            pixels = next(filter(None, known), None)
        if not pixels or (pixels == _UNREADABLE and not attachment.optional):
            try:
                pixels = self._decode(attachment, helper)
            except HearthError as error:
                if not attachment.optional or error.code != "invalid_attachment":
                    raise
                pixels = _UNREADABLE
        with self._lock:
            self._known[scope, digest] = replace(pixels, rgb=b"")
        return pixels

    def _decode(self, attachment: Attachment, helper: BlockingHelper) -> Pixels:
        try:
            return helper.run(decoder.read_picture, attachment, self._most_pixels)
        except HelperEndedError:
            raise HearthError(attachment.sentence(decoder.CRASHED), code="invalid_attachment") from None

    def _decode_again(self, attachment: Attachment) -> bytes:
        with closing(_helper()) as helper:
            return self._decode(attachment, helper).rgb


def _helper() -> BlockingHelper:
    return BlockingHelper(decoder.__name__, limits.ALL_PICTURES_SECONDS)
