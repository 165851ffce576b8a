"""A stored chat's files as one request takes them. A document is read once, and goes whole if it can."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS, Attachment, Document
from hearthd.protocol.messages import Tokenize
from hearthd.serving.chats.storage import ChatStorage
from hearthd.serving.documents import DocumentReader
from hearthd.store.chat_parts import File, StoredMessage

_SHARE_OF_CONTEXT = 0.7  # For documents. The rest is for the chat and its answer.
_QUICK_TOKENS = 8000  # What a processor reads in about a minute.
_PAGE_TOKENS = 6  # For its number.
_MOST_BYTES_A_TOKEN = 8


@dataclass
class ChatFiles:
    parts: dict[str, list[str | Attachment]] = field(default_factory=dict)  # By their question's id.
    to_search: dict[str, tuple[str, Document]] = field(default_factory=dict)  # By id. The newest is last.
    taken: int = 0  # The tokens of the last question's that go whole.
    would_fit: bool = (
        False  # One of the last question's was left to a search only because it is slow to read.
    )


async def files_of(
    reader: DocumentReader,
    storage: ChatStorage,
    model: Model,
    turns: Sequence[StoredMessage],
    wanted_whole: set[str],
) -> ChatFiles:
    """What goes whole depends only on its own turn, so that later turns find it in the prompt cache."""
    found, kept = ChatFiles(), _newest_files(turns)
    await storage.work.reserve_memory(sum(file.size for file in kept))
    fits = room_in_chat = int(model.context * _SHARE_OF_CONTEXT)
    dropped = next((turn.dropped for turn in reversed(turns) if turn.context), 0)
    questions = [(at, turn) for at, turn in enumerate(turns) if turn.role == "user"]
    for at, turn in reversed(questions):
        slow = model.info.plan.uses_cpu and turn.id not in wanted_whole
        room, parts = min(fits, _QUICK_TOKENS) if slow else fits, found.parts.setdefault(turn.id, [])
        for file in turn.files:
            if not any(file is each for each in kept):  # An equal one may be in an older turn too.
                parts.append(f"[An earlier attachment, {file.name}, is left out.]")
                continue
            attachment = await _attachment(reader, storage, model, file)
            tokens = await _tokens(storage, model, attachment.document, fits) if attachment.document else 0
            if whole := tokens <= room:
                room, room_in_chat = room - tokens, room_in_chat - tokens
            parts.append(
                attachment if whole else f"[File: {file.name}. It is long, so only passages are shown.]"
            )
            if turn is questions[-1][1]:
                found.taken += tokens * whole
                found.would_fit |= not whole and slow and tokens <= fits
            # One that went whole is searched too once its turn may be trimmed away.
            if attachment.document and tokens and (not whole or room_in_chat < 0 or at < dropped):
                found.to_search = {file.id: (file.name, attachment.document)} | found.to_search
    return found


async def _attachment(reader: DocumentReader, storage: ChatStorage, model: Model, file: File) -> Attachment:
    store, chat = storage.store, storage.chat
    document = None if file.picture else await asyncio.to_thread(store.document, chat, file.id)
    needs_data = not document or (document.scans and model.sees)
    data = await asyncio.to_thread(store.file_data, chat, file.id) if needs_data else b""
    if not (file.picture or document):
        document = await reader.read(storage.work, data, file.name, remember=False)
        if not document.problem:
            with suppress(HearthError):  # On a full disk it is read again next time.
                await asyncio.to_thread(store.keep_document, chat, file.id, document)
    return Attachment(data, file.picture, "" if file.picture else file.name, document=document)


async def _tokens(storage: ChatStorage, model: Model, document: Document, most: int) -> int:
    """Exact unless it is plainly over `most`."""
    if not document.characters or document.characters > most * _MOST_BYTES_A_TOKEN:
        return document.characters
    text = "\n".join(page.text for page in document.pages)
    tokens = await storage.work.call(model, Tokenize(text, special=False, framed=False))
    return len(tokens) + _PAGE_TOKENS * document.pages[-1].number


def _newest_files(turns: Sequence[StoredMessage]) -> list[File]:
    """As many as one request to the API could hold."""
    kept: list[File] = []
    for file in (file for turn in reversed(turns) if turn.role == "user" for file in turn.files):
        if len(kept) == MOST_ATTACHMENTS or sum(each.size for each in kept) + file.size > limits.BODY_BYTES:
            break
        kept.append(file)
    return kept
