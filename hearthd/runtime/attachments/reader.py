"""Replaces a request's attachments by their text, and by placeholders for their pictures."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from hearthd.child import Child
from hearthd.errors import HearthError
from hearthd.protocol.attachments import MOST_ATTACHMENTS, PLACEHOLDER, UNSEEN, Attachment
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.scopes import readable_from, tag_of
from hearthd.runtime import limits
from hearthd.runtime.attachments import decoder
from hearthd.runtime.attachments.decoder import DecodeRequest, Part, Pixels

# A prompt's text holds picture number n as the lone surrogate FIRST_PLACE + n.
FIRST_PLACEHOLDER = 0xDA00
PLACEHOLDERS = f"[{chr(FIRST_PLACEHOLDER)}-{chr(FIRST_PLACEHOLDER + MOST_ATTACHMENTS)}]"
_UNREAD = "[An attachment was here, which the model cannot read.]"
_OUT_OF_TIME = "attachments_too_slow"
_REMEMBERED_CHARACTERS = 4 << 20


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes
    width: int
    height: int
    rgb: Callable[[], bytes]  # It may have to decode the file again. That is needed only for encoding.


class _Decoding:
    """One child for all of a request's files, started only if one is new."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._deadline = time.monotonic() + limits.ALL_DECODING_SECONDS
        self.characters = 0

    def decode(self, decode_request: DecodeRequest) -> list[Part]:
        if time.monotonic() > self._deadline:
            raise HearthError(
                "This request's files take too long to read. Send fewer at once.", code=_OUT_OF_TIME
            )
        child = self._child = self._child or Child(decoder.__name__)
        child.channel.send(decode_request)
        try:
            if child.channel.has_message(limits.DECODER_SECONDS):
                reply: list[Part] | HearthError = child.channel.receive()
                if isinstance(reply, HearthError):
                    raise reply
                return reply
        except EOFError:
            pass
        message = "A file is damaged, or takes too much time or memory to read. Save it again, or send less."
        raise HearthError(message, code="invalid_attachment")

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


def _decode_again(decode_request: DecodeRequest, number: int) -> bytes:
    decoding = _Decoding()
    try:
        part = decoding.decode(decode_request)[number]
    finally:
        decoding.close()
    assert isinstance(part, Pixels)
    return part.rgb


class AttachmentReader:
    """Safe to use from several threads. Clients send a chat's files again with each turn, so it remembers
    each scope's latest: their text and their pictures' sizes, but no pixels."""

    def __init__(self, most_pixels: int) -> None:
        self._most_pixels = most_pixels
        self._known: OrderedDict[tuple[str, bytes], list[Part]] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, request: GenerationRequest, scope: str) -> tuple[GenerationRequest, list[Picture]]:
        pictures: list[Picture] = []
        decoding = _Decoding()

        def filled(text: str, attachments: tuple[Attachment, ...]) -> str:
            first, *rest = text.split(PLACEHOLDER)
            pieces = (self._text_of(each, scope, decoding, pictures) for each in attachments)
            return first + "".join(piece + after for piece, after in zip(pieces, rest, strict=True))

        try:
            messages = tuple(
                replace(each, content=filled(each.content, each.attachments), attachments=())
                for each in request.messages
            )
            # Before a raw prompt, where trimming leaves them.
            memory = (
                filled(f"{PLACEHOLDER}\n" * len(request.attachments), request.attachments) + request.memory
            )
        finally:
            decoding.close()
        return replace(request, messages=messages, memory=memory, attachments=()), pictures

    def forget(self, prefix: bytes) -> None:
        with self._lock:
            for key in [key for key in self._known if tag_of(key[0]).startswith(prefix)]:
                del self._known[key]

    def _text_of(
        self, attachment: Attachment, scope: str, decoding: _Decoding, pictures: list[Picture]
    ) -> str:
        if attachment.is_picture and not self._most_pixels:
            return UNSEEN
        if attachment.problem:
            return _UNREAD
        optional, attachment = attachment.optional, replace(attachment, optional=False)
        decode_request = DecodeRequest(attachment, self._most_pixels)
        digest = hashlib.sha256(repr(attachment).encode() + attachment.data).digest()
        with self._lock:
            parts = next(
                filter(None, (self._known.get((each, digest)) for each in readable_from(scope))), None
            )
            if optional and (scope, b"unread" + digest) in self._known:
                return _UNREAD
        try:
            parts = parts or decoding.decode(decode_request)
        except HearthError as error:
            decoding.close()  # It may still be at that file.
            if not optional or error.code == _OUT_OF_TIME:
                raise
            digest, parts = b"unread" + digest, [_UNREAD]
        self._remember((scope, digest), parts)
        decoding.characters += sum(len(part) for part in parts if isinstance(part, str))
        if decoding.characters > limits.ALL_DOCUMENTS_CHARACTERS:
            message = (
                f"A request's documents may have {limits.ALL_DOCUMENTS_CHARACTERS:,} characters. Send fewer."
            )
            raise HearthError(message, code="invalid_attachment")
        text = ""
        for number, part in enumerate(parts):
            if isinstance(part, str):
                text += part
                continue
            if len(pictures) == MOST_ATTACHMENTS:
                raise HearthError(
                    f"A request may hold {MOST_ATTACHMENTS} pictures and scanned pages. Send fewer."
                )
            rgb = partial(bytes, part.rgb) if part.rgb else partial(_decode_again, decode_request, number)
            text += chr(FIRST_PLACEHOLDER + len(pictures))
            pictures.append(Picture(digest + number.to_bytes(4), part.width, part.height, rgb))
        return text

    def _remember(self, key: tuple[str, bytes], parts: list[Part]) -> None:
        def size(parts: list[Part]) -> int:
            return 4096 + sum(len(part) for part in parts if isinstance(part, str))

        with self._lock:
            self._known[key] = [part if isinstance(part, str) else replace(part, rgb=b"") for part in parts]
            self._known.move_to_end(key)
            while sum(map(size, self._known.values())) > _REMEMBERED_CHARACTERS:
                self._known.popitem(last=False)
