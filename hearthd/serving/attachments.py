"""Makes a request's documents into text, and leaves it the pictures that its model can take.

Those of the newest turn must be readable. Earlier ones become notes if they are not, or are too many.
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
    messages, start = list(request.messages), _newest_turn(request.messages)
    newest = [*request.attachments, *(one for each in messages[start:] for one in each.attachments)]
    if len(newest) > MOST_ATTACHMENTS:
        raise HearthError(f"A request may hold {MOST_ATTACHMENTS} pictures and files. Send fewer.")
    if problem := next(filter(None, (each.problem for each in newest)), None):
        raise HearthError(problem, code="unsupported_content")
    _check_vision(work, model, newest)
    expander = _Expander(reader, work, model)
    # Before a raw prompt, where trimming leaves them.
    first, pictures = await expander.expand(
        f"{PLACEHOLDER}\n" * len(request.attachments), request.attachments
    )
    for at in reversed([at for at, each in enumerate(messages) if each.attachments]):
        own = tuple(replace(each, optional=at < start) for each in messages[at].attachments)
        content, own = await expander.expand(messages[at].content, own)
        messages[at] = replace(messages[at], content=content, attachments=own)
    return replace(request, messages=tuple(messages), memory=first + request.memory, attachments=pictures)


class _Expander:
    """It is given the newest files first, and counts down what a request may still hold."""

    def __init__(self, reader: DocumentReader, work: Work, model: Model) -> None:
        self._reader = reader
        self._work, self._model = work, model
        self._files = self._pictures = MOST_ATTACHMENTS
        self._characters = limits.ALL_DOCUMENTS_CHARACTERS

    async def expand(self, text: str, attachments: Sequence[Attachment]) -> _Expanded:
        text, *rest = text.split(PLACEHOLDER)
        pictures: tuple[Attachment, ...] = ()
        for attachment, after in zip(attachments, rest, strict=True):
            try:
                piece, own = await self._expand_one(attachment)
            except HearthError as error:
                if not attachment.optional or error.status != 400:
                    raise
                piece, own = UNREAD, ()
            text, pictures = text + piece + after, pictures + own
        return text, pictures

    async def _expand_one(self, attachment: Attachment) -> _Expanded:
        self._files -= 1
        if attachment.problem or self._files < 0 or (attachment.is_picture and not self._pictures):
            raise HearthError(
                f"A request may hold {MOST_ATTACHMENTS} pictures and scanned pages. Send fewer."
            )
        if attachment.is_picture:
            self._pictures -= 1
            return PLACEHOLDER, (attachment,)
        document = attachment.document or await self._reader.read(
            self._work, attachment.data, attachment.name, remember=True
        )
        self._check(attachment, document)
        self._characters -= document.characters
        text, scans = f"[File: {attachment.name or 'unnamed'}]\n", list[Attachment]()
        for page in document.pages:
            text += (
                f"{chr(10) * (page.number > 1)}[Page {page.number}]\n{page.text}"
                if page.number
                else page.text
            )
            if page.scan and self._model.sees and self._pictures:
                text, self._pictures = text + PLACEHOLDER, self._pictures - 1
                scans.append(replace(attachment, is_picture=True, page=page.number, document=None))
            elif page.scan:
                text += "\n" * bool(page.text) + _UNSEEN_SCAN
        return text + "\n[End of file]", tuple(scans)

    def _check(self, attachment: Attachment, document: Document) -> None:
        sees, wordless = self._model.sees, sum(page.scan and not page.text for page in document.pages)
        if document.problem:
            raise HearthError(
                attachment.sentence(document.problem), owner_fix=document.owner_fix, code="invalid_attachment"
            )
        if document.characters > self._characters:
            most = limits.ALL_DOCUMENTS_CHARACTERS
            message = f"A request's documents may have {most:,} characters. Send fewer."
            raise HearthError(message, code="invalid_attachment")
        if sees and wordless > self._pictures and not attachment.optional:
            problem = (
                f"takes the message over {MOST_ATTACHMENTS} pictures and scanned pages. Send a part of it"
            )
            raise HearthError(attachment.sentence(problem), code="invalid_attachment")
        if any(page.number for page in document.pages) and not (document.characters or (sees and wordless)):
            fix = "Send it as pictures" if sees else "If it is a scan, use a model that can see"
            raise HearthError(attachment.sentence(f"holds no text. {fix}"), code="unsupported_content")


def _newest_turn(messages: Sequence[Message]) -> int:
    """Where it starts: at the user's last message, or at the results of the calls that came after it."""
    start = max((at for at, each in enumerate(messages) if each.role in ("user", "tool")), default=0)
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
