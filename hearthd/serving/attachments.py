"""Turns a request's documents into text, and keeps the pictures that its model can take.

The newest turn's attachments must be readable. Earlier ones become notes if they are unreadable or too many.
"""

from collections.abc import Sequence
from dataclasses import replace

from hearthd import extras, limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS, PLACEHOLDER, UNREAD, Attachment, Document, Page
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.serving.documents import DocumentReader
from hearthd.serving.work import Work

_UNSEEN_SCAN = "[This page is a scan, which the model cannot see.]"
_SMALL_PICTURE_BYTES = 32 << 10  # A model that can see makes out all that so small a file holds.
_FEW_SCANS = 4  # Of more, a model that can see gets only those on which OCR found nothing.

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


def needs_text(picture_bytes: int, model: Model) -> bool:
    """Whether a picture goes through OCR. Scaled down for a model that can see, small print is lost."""
    return extras.is_installed("ocr") and (not model.sees or picture_bytes > _SMALL_PICTURE_BYTES)


def shown_scans(document: Document, model: Model) -> list[Page]:
    """The pages that the model gets as pictures."""
    scans = [page for page in document.pages if page.scan and page.number and model.sees]
    if len(scans) <= _FEW_SCANS:
        return scans
    return [page for page in scans if page.unread or not (page.recognized and page.text)]


def unread_parts(attachment: Attachment, model: Model) -> list[str]:
    """What a reader of the file would see and this model will not get."""
    document = attachment.document
    if not document or document.problem:
        return []
    if attachment.is_picture:
        return [] if model.sees else ["all but the picture's text, since the model cannot see"]
    shown = shown_scans(document, model)
    if not (document.characters or document.unread):
        return ["all of it, since it holds no text"]
    return Document(tuple(page for page in document.pages if page not in shown)).unread


def ocr_advice() -> str:
    return (
        ""
        if extras.is_installed("ocr")
        else f"To read scans and photos, run `{extras.install_command('ocr')}`."
    )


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
            return await self._expand_picture(attachment)
        document = await self._document_of(attachment)
        self._check(attachment, document)
        self._characters_left -= document.characters
        text = f"[File: {attachment.name or 'unnamed'}]\n"
        shown = shown_scans(document, self._model)
        scans: list[Attachment] = []
        for page in document.pages:
            if page.number > 1:
                text += "\n"
            if page.number:
                text += f"[Page {page.number}]\n"
            text += page.text
            if page in shown and self._pictures_left:
                text += PLACEHOLDER
                self._pictures_left -= 1
                scans.append(replace(attachment, is_picture=True, page=page.number, document=None))
            elif page.scan and page.number and not (page.recognized and page.text):
                text += f"\n{_UNSEEN_SCAN}" if page.text else _UNSEEN_SCAN
        if unread := unread_parts(replace(attachment, document=document), self._model):
            text += f"\n[Not read, so say so if it is asked about: {'; '.join(unread)}.]"
        return text + "\n[End of file]", tuple(scans)

    async def _expand_picture(self, picture: Attachment) -> _Expanded:
        model = self._model
        document = await self._document_of(picture) if needs_text(len(picture.data), model) else Document()
        words = "".join(page.text for page in document.pages)
        self._characters_left -= len(words)
        if words and not model.sees:
            return (
                f"[A picture that the model cannot see. The text in it:]\n{words}\n[End of picture]",
                (),
            )
        if not (model.sees or picture.optional):
            raise _cannot_see(self._work, model, document)
        self._pictures_left -= 1
        text = (
            f"{PLACEHOLDER}\n[The text in that picture:]\n{words}\n[End of picture]" if words else PLACEHOLDER
        )
        return text, (replace(picture, document=None),)

    async def _document_of(self, attachment: Attachment) -> Document:
        if attachment.document:
            return attachment.document
        try:
            return await self._reader.read(self._work, attachment.data, attachment.name, remember=True)
        except HearthError:
            if not (attachment.is_picture and self._model.sees):
                raise
            return Document()  # The picture itself will do.

    def _check(self, attachment: Attachment, document: Document) -> None:
        sees = self._model.sees
        wordless = sum(page.scan and not page.text for page in document.pages if page.number)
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
        should_have_text = any(page.number or page.scan or page.unread for page in document.pages)
        if should_have_text and not (document.characters or (sees and wordless)):
            unread = "; ".join(document.unread)
            cause = f"holds no text that can be read, only {unread}" if unread else "holds no text"
            fix = "Send it as pictures" if sees else "If it is a scan, use a model that can see"
            advice = ocr_advice() if document.unrecognized else ""
            raise HearthError(
                attachment.sentence(f"{cause}. {fix}"), owner_fix=advice, code="unsupported_content"
            )


def _newest_turn(messages: Sequence[Message]) -> int:
    """The index of the user's last message, or of the first of the tool results that end the chat."""
    inputs = [index for index, message in enumerate(messages) if message.role in ("user", "tool")]
    start = max(inputs, default=0)
    while start and messages[start - 1].role == messages[start].role == "tool":
        start -= 1
    return start


def _cannot_see(work: Work, model: Model, document: Document) -> HearthError:
    """`document` is what OCR made of the picture."""
    cause = f"{model.name} reads only text, and cannot see a picture."
    if unread := "".join(page.unread for page in document.pages):
        cause += f" This one holds {unread}."
    seeing = [other.name for other in work.allowed_models.in_order() if other.sees and not other.problem]
    if seeing:
        cause += f" Ask {' or '.join(seeing[:3])}, which can."
        return HearthError(cause, owner_fix=ocr_advice(), code="unsupported_content")
    fix = "The owner can add one with `python app.py model add HuggingFaceTB/SmolVLM-256M-Instruct`."
    return HearthError(
        f"{cause} No model here can.", owner_fix=f"{fix} {ocr_advice()}".strip(), code="unsupported_content"
    )
