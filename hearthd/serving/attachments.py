"""Turns a request's documents into text, and keeps the pictures that its model can take.

The newest turn's attachments must be readable. Earlier ones become notes if they are unreadable or too many.
"""

from collections.abc import Sequence
from dataclasses import replace

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS, PLACEHOLDER, UNREAD, Attachment, Document
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.serving.documents import DocumentReader
from hearthd.serving.work import Work

_UNSEEN_SCAN = "[This page is a scan, which the model cannot see.]"

_Expanded = tuple[str, tuple[Attachment, ...]]  # Text, and a picture for each placeholder in it.


async def with_documents_read(
    reader: DocumentReader, work: Work, model: Model, request: GenerationRequest
) -> GenerationRequest:
    messages = list(request.messages)
    newest_start = _newest_turn(request.messages)
    newest = list(request.attachments)
    for message in messages[newest_start:]:
        newest.extend(message.attachments)
    if len(newest) > MOST_ATTACHMENTS:
        raise HearthError(f"A request may hold {MOST_ATTACHMENTS} pictures and files. Send fewer.")
    for attachment in newest:
        if attachment.problem:
            raise HearthError(attachment.problem, code="unsupported_content")
    _check_vision(work, model, newest)
    expander = _Expander(reader, work, model)
    # A raw prompt's attachments go in front, in `memory`, which trimming leaves alone.
    placeholders = f"{PLACEHOLDER}\n" * len(request.attachments)
    prefix, raw_pictures = await expander.expand(placeholders, request.attachments)
    for index in reversed(range(len(messages))):
        message = messages[index]
        if not message.attachments:
            continue
        optional = index < newest_start
        attachments = tuple(replace(attachment, optional=optional) for attachment in message.attachments)
        content, pictures = await expander.expand(message.content, attachments)
        messages[index] = replace(message, content=content, attachments=pictures)
    return replace(
        request, messages=tuple(messages), memory=prefix + request.memory, attachments=raw_pictures
    )


def unread_parts(document: Document, model: Model) -> list[str]:
    """What a reader of the file would see and this model will not get."""
    if document.scans and not model.sees:
        return [f"{document.scans} of its pages, which are scans"]
    return [] if document.characters or document.scans else ["all of it, since it holds no text"]


class _Expander:
    """Replaces placeholders with files' text, newest first, and counts down what the request may hold."""

    def __init__(self, reader: DocumentReader, work: Work, model: Model) -> None:
        self._reader = reader
        self._work = work
        self._model = model
        self._files_left = MOST_ATTACHMENTS
        self._pictures_left = MOST_ATTACHMENTS
        self._characters_left = limits.ALL_DOCUMENTS_CHARACTERS

    async def expand(self, text: str, attachments: Sequence[Attachment]) -> _Expanded:
        text, *rest = text.split(PLACEHOLDER)
        pictures: tuple[Attachment, ...] = ()
        for attachment, after in zip(attachments, rest, strict=True):
            try:
                piece, new_pictures = await self._expand_one(attachment)
            except HearthError as error:
                if not attachment.optional or error.status != 400:
                    raise
                piece = UNREAD
                new_pictures = ()
            text += piece + after
            pictures += new_pictures
        return text, pictures

    async def _expand_one(self, attachment: Attachment) -> _Expanded:
        self._files_left -= 1
        if attachment.problem or self._files_left < 0 or (attachment.is_picture and not self._pictures_left):
            raise HearthError(
                f"A request may hold {MOST_ATTACHMENTS} pictures and scanned pages. Send fewer."
            )
        if attachment.is_picture:
            self._pictures_left -= 1
            return PLACEHOLDER, (attachment,)
        document = attachment.document or await self._reader.read(
            self._work, attachment.data, attachment.name, remember=True
        )
        self._check(attachment, document)
        self._characters_left -= document.characters
        text = f"[File: {attachment.name or 'unnamed'}]\n"
        scans: list[Attachment] = []
        for page in document.pages:
            if page.number > 1:
                text += "\n"
            if page.number:
                text += f"[Page {page.number}]\n"
            text += page.text
            if page.scan and self._model.sees and self._pictures_left:
                text += PLACEHOLDER
                self._pictures_left -= 1
                scans.append(replace(attachment, is_picture=True, page=page.number, document=None))
            elif page.scan:
                if page.text:
                    text += "\n"
                text += _UNSEEN_SCAN
        return text + "\n[End of file]", tuple(scans)

    def _check(self, attachment: Attachment, document: Document) -> None:
        sees = self._model.sees
        wordless = sum(page.scan and not page.text for page in document.pages)
        if document.problem:
            raise HearthError(
                attachment.sentence(document.problem), owner_fix=document.owner_fix, code="invalid_attachment"
            )
        if document.characters > self._characters_left:
            most = limits.ALL_DOCUMENTS_CHARACTERS
            message = f"A request's documents may have {most:,} characters. Send fewer."
            raise HearthError(message, code="invalid_attachment")
        if sees and wordless > self._pictures_left and not attachment.optional:
            problem = (
                f"takes the message over {MOST_ATTACHMENTS} pictures and scanned pages. Send a part of it"
            )
            raise HearthError(attachment.sentence(problem), code="invalid_attachment")
        has_pages = any(page.number for page in document.pages)
        has_content = document.characters or (sees and wordless)
        if has_pages and not has_content:
            fix = "Send it as pictures" if sees else "If it is a scan, use a model that can see"
            raise HearthError(attachment.sentence(f"holds no text. {fix}"), code="unsupported_content")


def _newest_turn(messages: Sequence[Message]) -> int:
    """The index of the user's last message, or of the first of the tool results that end the chat."""
    inputs = [index for index, message in enumerate(messages) if message.role in ("user", "tool")]
    start = max(inputs, default=0)
    while start and messages[start - 1].role == messages[start].role == "tool":
        start -= 1
    return start


def _check_vision(work: Work, model: Model, newest: Sequence[Attachment]) -> None:
    if model.sees or not any(attachment.is_picture for attachment in newest):
        return
    cause = f"{model.name} reads only text, and cannot see a picture."
    seeing = [other.name for other in work.allowed_models.in_order() if other.sees and not other.problem]
    if seeing:
        raise HearthError(f"{cause} Ask {' or '.join(seeing[:3])}, which can.", code="unsupported_content")
    fix = "The owner can add one with `python app.py model add HuggingFaceTB/SmolVLM-256M-Instruct`."
    raise HearthError(f"{cause} No model here can.", owner_fix=fix, code="unsupported_content")
