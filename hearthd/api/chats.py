"""/chats. A chat's id means something only beside its person's, so no route can reach another's chat."""

import asyncio
import contextlib
import hashlib
from typing import Annotated

from pydantic import Field, StringConstraints
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.answering import error_body
from hearthd.api.common.attachments import uploaded
from hearthd.api.context import Request
from hearthd.errors import HearthError, not_found
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import Frames, event, json_reply, write_stream
from hearthd.serving.chats.answer import Answer
from hearthd.serving.chats.files import check
from hearthd.serving.chats.prompt import Ask, Draft
from hearthd.serving.chats.storage import CHAT_ID, TEMPORARY, ChatStorage, stored_chats
from hearthd.store.chat_parts import Chat, Id, StoredMessage
from hearthd.store.chats import ChatStore

_Title = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class _WhichAnswer(Body):
    id: Id | None = None  # So that a Stop which arrives late leaves the next answer alone.


class _Change(Body):
    title: _Title | None = None
    leaf: Id | None = None
    pinned: bool | None = None


class _Copy(Body):
    person: str


class _Import(Body):
    id: Id
    title: str = ""
    updated: float = Field(0, ge=0, le=8.64e15)
    leaf: str = ""
    pinned: bool = False
    messages: list[StoredMessage] = Field(max_length=limits.MESSAGES)


def _open(request: Request, chat: str) -> ChatStorage:
    return request.session.chats.open(request.work, chat)


async def listing(request: Request) -> HTTPResponse:
    store = stored_chats(request.app.ctx.database, request.caller)
    for chat, file in await asyncio.to_thread(store.abandoned_files):
        with contextlib.suppress(HearthError):  # A full disk must not hide the list.
            await request.session.chats.drop_unsent(_open(request, chat), file)
    return json_reply({"chats": await asyncio.to_thread(store.listing, request.args.get("q", ""))})


async def import_chat(request: Request) -> HTTPResponse:
    body = validate(_Import, read_object(request))
    messages: dict[str, StoredMessage] = {}
    for message in body.messages:
        if message.id in messages or (message.parent is not None and message.parent not in messages):
            raise HearthError(
                "Each message needs an id of its own, and must come after its parent.", param="messages"
            )
        messages[message.id] = message
    usable = CHAT_ID.fullmatch(body.id) and not body.id.startswith(TEMPORARY)
    chat = body.id if usable else hashlib.sha256(body.id.encode()).hexdigest()[:32]
    incoming = Chat(
        chat, body.title[:200].strip() or "Untitled", body.updated, body.leaf, messages, body.pinned
    )
    gained = await asyncio.to_thread(stored_chats(request.app.ctx.database, request.caller).merge, incoming)
    request.session.chats.changed(chat)
    return json_reply({"id": chat, "gained": gained})


async def read(request: Request, chat: str) -> HTTPResponse:
    contents = await request.session.chats.read(_open(request, chat))
    if not contents:
        raise not_found()
    return json_reply(contents)


async def change(request: Request, chat: str) -> HTTPResponse:
    body = validate(_Change, read_object(request))
    await asyncio.to_thread(_open(request, chat).store.change, chat, body.title, body.leaf, body.pinned)
    request.session.chats.changed(chat)
    return json_reply({})


async def send_copy(request: Request, chat: str) -> HTTPResponse:
    ctx = request.app.ctx
    storage = _open(request, chat)
    body = validate(_Copy, read_object(request))
    person = ctx.key_cache.people.get(body.person)
    if not person or request.caller.by_address:
        raise not_found("person")
    await request.work.reserve_memory(await asyncio.to_thread(storage.store.text_size, chat))
    theirs = ChatStore(ctx.database, person.id, person.rules.storage)
    note = f"from {request.caller.person.name}"
    try:
        copy = await asyncio.to_thread(storage.store.copy_to, theirs, chat, note)
    except HearthError as error:
        if error.code == "storage_full":
            error.message = f"{person.name} has no room for this chat. Ask them to delete some of theirs."
        raise
    ctx.sessions[person.id].chats.changed(copy)
    return json_reply({})


async def delete(request: Request, chat: str) -> HTTPResponse:
    # The deletion is finished even if the device leaves.
    if not await asyncio.shield(request.session.chats.erase(_open(request, chat))):
        raise not_found()
    return json_reply({})


async def events(request: Request, chat: str) -> None:
    request.all_models.check_running()
    watching = request.session.chats.watch(_open(request, chat))

    async def frames() -> Frames:
        async with contextlib.aclosing(watching):
            async for update in watching:
                yield event(update)
                await request.drained()

    await write_stream(request, frames(), lambda error: event(error_body(error)))


async def ask(request: Request, chat: str) -> HTTPResponse:
    storage = _open(request, chat)
    body = validate(Ask, read_object(request))
    await request.session.chats.ask(storage, body)
    return json_reply({"id": body.id})


async def _running_answer(request: Request, chat: str) -> Answer | None:
    storage = _open(request, chat)
    body = validate(_WhichAnswer, read_object(request) if request.body else {})
    return await request.session.chats.running_answer(storage, body.id)


async def stop(request: Request, chat: str) -> HTTPResponse:
    if answer := await _running_answer(request, chat):
        await answer.stop()
    return json_reply({})


async def answer_now(request: Request, chat: str) -> HTTPResponse:
    if answer := await _running_answer(request, chat):
        answer.end_reasoning()
    return json_reply({})


async def read_ahead(request: Request, chat: str) -> HTTPResponse:
    storage = _open(request, chat)
    draft = validate(Draft, read_object(request))
    tokens = await request.session.chats.read_ahead(storage, draft)
    return json_reply({"read": False} if tokens is None else {"read": True, "tokens": tokens})


async def add_file(request: Request, chat: str) -> HTTPResponse:
    """The body is the file itself."""
    storage = _open(request, chat)
    name, attachment = uploaded(request)
    request.session.chats.prepare_to_write(storage)
    file = await asyncio.to_thread(
        storage.store.add_file, chat, name, request.body, picture=attachment.is_picture
    )
    return json_reply(file.model_dump())


async def check_file(request: Request, chat: str, file: str) -> HTTPResponse:
    """Reads an uploaded file, so that the page can say what is wrong with it before it is sent."""
    storage = _open(request, chat)
    model = request.allowed_models.choose(read_object(request).get("model"), "chat")
    (stored_file,) = await asyncio.to_thread(storage.store.files, chat, [file])
    await request.work.reserve_memory(stored_file.size)
    return json_reply({"unread": await check(request.app.ctx.documents, storage, model, stored_file)})


async def read_file(request: Request, chat: str, file: str) -> HTTPResponse:
    store = _open(request, chat).store
    (stored_file,) = await asyncio.to_thread(store.files, chat, [file])
    await request.work.reserve_memory(stored_file.size)
    data = await asyncio.to_thread(store.file_data, chat, file)
    return HTTPResponse(data, content_type="application/octet-stream")


async def drop_file(request: Request, chat: str, file: str) -> HTTPResponse:
    if not await request.session.chats.drop_unsent(_open(request, chat), file):
        raise not_found("unsent file")
    return json_reply({})
