"""A stored chat's files as one request takes them. A document is read once, and goes whole if it can."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS, PLACEHOLDER, Attachment, Document
from hearthd.protocol.messages import Tokenize
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.serving.attachments import needs_text, ocr_advice, shown_scans, unread_parts, with_documents_read
from hearthd.serving.chats.storage import ChatStorage
from hearthd.serving.documents import DocumentReader
from hearthd.store.chat_parts import File, StoredMessage

_SHARE_OF_CONTEXT = 0.7  # For documents. The rest is for the chat and its answer.
_QUICK_TOKENS = 8000  # What a processor reads in about a minute.
_PAGE_TOKENS = 6  # For the line that gives a page's number.
_MOST_BYTES_A_TOKEN = 8


@dataclass
class ChatFiles:
    parts: dict[str, list[str | Attachment]] = field(default_factory=dict)  # By their question's id.
    to_search: dict[str, tuple[str, Document]] = field(default_factory=dict)  # By id. The newest is last.
    whole_tokens: int = 0  # The tokens of the last question's documents that go whole.
    newest: list[str] = field(default_factory=list)  # The ids of the last documents that were attached.
    unread: list[str] = field(default_factory=list)  # A sentence on each of the last question's files.


async def files_of(
    reader: DocumentReader,
    storage: ChatStorage,
    model: Model,
    turns: Sequence[StoredMessage],
    wanted_whole: set[str],
) -> ChatFiles:
    """What goes whole depends only on its own turn, so that later turns find it in the prompt cache."""
    files = ChatFiles()
    kept = _newest_files(turns)
    await storage.work.reserve_memory(sum(file.size for file in kept))
    most_tokens = int(model.context * _SHARE_OF_CONTEXT)
    room_in_chat = most_tokens  # No limit: below zero, it means that older documents are searched too.
    dropped_turns = next((turn.dropped for turn in reversed(turns) if turn.context), 0)
    questions = [(index, turn) for index, turn in enumerate(turns) if turn.role == "user"]
    for index, turn in reversed(questions):
        is_last_question = turn is questions[-1][1]
        must_be_quick = model.info.plan.uses_cpu and turn.id not in wanted_whole
        room_in_turn = min(most_tokens, _QUICK_TOKENS) if must_be_quick else most_tokens
        parts = files.parts.setdefault(turn.id, [])
        files.newest = files.newest or [file.id for file in turn.files if not file.picture]
        for file in turn.files:
            # Compared by identity, since an equal file may be in an older turn too.
            if not any(file is kept_file for kept_file in kept):
                parts.append(f"[An earlier attachment, {file.name}, is left out.]")
                continue
            attachment = await _attachment(reader, storage, model, file)
            unread = unread_parts(attachment, model)
            if unread and is_last_question:
                files.unread.append(f"Not read in {file.name}: {'; '.join(unread)}.")
            document = None if file.picture else attachment.document
            tokens = await _tokens(storage, model, document, most_tokens) if document else 0
            goes_whole = tokens <= room_in_turn
            if goes_whole:
                room_in_turn -= tokens
                room_in_chat -= tokens
                parts.append(attachment)
                if is_last_question:
                    files.whole_tokens += tokens
            else:
                lacking = f" Not read: {'; '.join(unread)}." if unread else ""
                parts.append(
                    f"[File: {file.name}. It is long, so only the sources below are shown.{lacking}]"
                )
            # A document that went whole is searched too, once its turn may be trimmed away.
            may_be_trimmed = room_in_chat < 0 or index < dropped_turns
            if document and tokens and (not goes_whole or may_be_trimmed):
                files.to_search = {file.id: (file.name, document)} | files.to_search
    return files


async def check(reader: DocumentReader, storage: ChatStorage, model: Model, file: File) -> list[str]:
    """Raises if the model cannot take the file. Otherwise returns what the model will not get of it."""
    attachment = replace(await _attachment(reader, storage, model, file), name=file.name)
    if file.picture:
        await reader.check_picture(storage.work, attachment)
    question = Message("user", PLACEHOLDER, attachments=(attachment,))
    await with_documents_read(reader, storage.work, model, GenerationRequest((question,)))
    unread = unread_parts(attachment, model)
    needs_ocr = attachment.document and attachment.document.unrecognized
    if unread and needs_ocr and storage.work.caller.key.admin:
        unread[-1] += f". {ocr_advice().rstrip('.')}"
    return unread


async def _attachment(reader: DocumentReader, storage: ChatStorage, model: Model, file: File) -> Attachment:
    store = storage.store
    chat = storage.chat
    name = "" if file.picture else file.name
    if file.picture and not needs_text(file.size, model):
        return Attachment(await asyncio.to_thread(store.file_data, chat, file.id), True)
    document = await asyncio.to_thread(store.document, chat, file.id)
    needs_data = not document or file.picture or shown_scans(document, model)
    data = await asyncio.to_thread(store.file_data, chat, file.id) if needs_data else b""
    if not document:
        try:
            document = await reader.read(storage.work, data, name, remember=False)
        except HearthError:
            if not (file.picture and model.sees):
                raise
            return Attachment(data, True, document=Document())  # The picture itself will do.
        # One with scans that OCR has not seen is read again next time, when the extra may be there.
        if not (document.problem or document.unrecognized):
            with suppress(HearthError):  # So too on a full disk.
                await asyncio.to_thread(store.keep_document, chat, file.id, document)
    return Attachment(data, file.picture, name, document=document)


async def _tokens(storage: ChatStorage, model: Model, document: Document, most: int) -> int:
    """The document's tokens. A document that is plainly over `most` gets its characters as an estimate."""
    if not document.characters or document.characters > most * _MOST_BYTES_A_TOKEN:
        return document.characters
    text = "\n".join(page.text for page in document.pages)
    tokens = await storage.work.call(model, Tokenize(text, special=False, framed=False))
    return len(tokens) + _PAGE_TOKENS * document.pages[-1].number


def _newest_files(turns: Sequence[StoredMessage]) -> list[File]:
    """The newest files, as many as one request to the API could hold."""
    kept: list[File] = []
    size = 0
    for turn in reversed(turns):
        if turn.role != "user":
            continue
        for file in turn.files:
            size += file.size
            if len(kept) == MOST_ATTACHMENTS or size > limits.BODY_BYTES:
                return kept
            kept.append(file)
    return kept
