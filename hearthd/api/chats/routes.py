"""/chats. A chat's id means something only beside its person's, so no route can reach another's chat."""

import asyncio
import contextlib
import hashlib
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, StringConstraints
from sanic import Blueprint, HTTPResponse

from hearthd import limits
from hearthd.api.chats.answer import Answer
from hearthd.api.chats.live import as_json, live_chats
from hearthd.api.chats.place import CHAT_ID, TEMPORARY, Place, stored_chats
from hearthd.api.chats.prompt import request_for
from hearthd.api.common.attachments import checked_attachment
from hearthd.api.common.generation import generate
from hearthd.api.openai.common import error_body
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.stream import event, json_reply, write_stream
from hearthd.protocol.attachments import MOST_ATTACHMENTS
from hearthd.store.chats import not_found
from hearthd.store.messages import Chat, Id, StoredMessage

_Title = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class _Draft(Body):
    parent: Id | None = None
    content: str = ""
    files: list[Id] = Field(default_factory=list, max_length=MOST_ATTACHMENTS)
    model: str = ""


class _Ask(_Draft):
    """With `question`, an id, the draft is stored as a message and answered.

    Without, `parent` is answered.
    """

    id: Id  # The answer's. The client chooses it, so that sending this twice does no harm.
    question: Id | None = None
    resume: bool = False  # Carry on the answer that has this id.


class _Stop(Body):
    id: Id | None = None  # So that a Stop which arrives late leaves the next answer alone.


class _Change(Body):
    title: _Title | None = None
    leaf: Id | None = None


class _Import(Body):
    id: Id
    title: str = ""
    updated: float = Field(0, ge=0, le=8.64e15)
    leaf: str = ""
    messages: list[StoredMessage] = Field(max_length=limits.MESSAGES)


def blueprint() -> Blueprint:
    routes = Blueprint("chats")
    for method, path, handler, work in (
        ("GET", "", listing, "other"),
        ("POST", "", import_chat, "other"),
        ("GET", "/<chat>", read, "other"),
        ("PATCH", "/<chat>", change, "other"),
        ("DELETE", "/<chat>", delete, "other"),
        ("GET", "/<chat>/events", events, "watch"),
        ("POST", "/<chat>/answers", ask, "answer"),
        ("POST", "/<chat>/stop", stop, "other"),
        ("POST", "/<chat>/read-ahead", read_ahead, "read-ahead"),
        ("POST", "/<chat>/files", add_file, "other"),
        ("GET", "/<chat>/files/<file>", read_file, "other"),
        ("DELETE", "/<chat>/files/<file>", drop_file, "other"),
    ):
        routes.add_route(handler, f"/chats{path}", [method], ctx_work=work)
    return routes


async def listing(request: Request) -> HTTPResponse:
    store = stored_chats(request)
    for chat, file in await asyncio.to_thread(store.abandoned_files):
        with contextlib.suppress(HearthError):  # A full disk must not hide the list.
            await _drop_unsent(request, chat, file)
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
    incoming = Chat(chat, body.title[:200].strip() or "Untitled", body.updated, body.leaf, messages)
    gained = await asyncio.to_thread(stored_chats(request).merge, incoming)
    live_chats(request).changed(chat)
    return json_reply({"id": chat, "gained": gained})


async def read(request: Request, chat: str) -> HTTPResponse:
    if not (found := await Place(request, chat).read()):
        raise not_found()
    return json_reply(as_json(found, live_chats(request).answers.get(chat)))


async def change(request: Request, chat: str) -> HTTPResponse:
    body = validate(_Change, read_object(request))
    await asyncio.to_thread(Place(request, chat).store.change, chat, body.title, body.leaf)
    live_chats(request).changed(chat)
    return json_reply({})


async def delete(request: Request, chat: str) -> HTTPResponse:
    # It is finished even if the device leaves.
    if not await asyncio.shield(live_chats(request).erase(Place(request, chat))):
        raise not_found()
    return json_reply({})


async def events(request: Request, chat: str) -> None:
    request.models.check_running()
    frames = live_chats(request).frames(request, Place(request, chat))
    await write_stream(request, frames, lambda error: event(error_body(error)))


async def ask(request: Request, chat: str) -> HTTPResponse:
    """Replies when the question is on the disk. The answer comes through `events`."""
    place, live, body = Place(request, chat), live_chats(request), validate(_Ask, read_object(request))
    model = request.allowed.choose(body.model, "chat")
    stored = await place.read()
    known = stored.messages if stored else {}
    new = [await _question(place, body, body.question)] if body.question else []
    running = live.answers.get(chat)
    if not (running and running.message.id == body.id) and (body.resume or body.id not in known):
        if running:
            message = (
                running.unsaved or "An answer is being written in this chat. Stop it, or wait for its end."
            )
            raise HearthError(message, status=409, code="answer_running")
        answer = _answer_to(body, known | {each.id: each for each in new}).model_copy(
            update={"state": "writing", "code": "", "error": "", "model": model.name}
        )
        live.begin(place)
        running = live.answers[chat] = Answer(
            request, place, model, [*new, answer], live, lambda: live.answers.pop(chat)
        )
    if running and (error := await asyncio.shield(running.stored)):
        raise error.copy()
    request.ctx.logged = True  # The answer writes the line, when it ends.
    return json_reply({"id": body.id})


def _answer_to(body: _Ask, known: dict[str, StoredMessage]) -> StoredMessage:
    if not body.resume:
        question = known.get(body.question or body.parent or "")
        if not question or question.role != "user" or body.id == question.id:
            raise not_found("question")
        return StoredMessage(id=body.id, parent=question.id, role="assistant")
    begun = known.get(body.id)
    if not begun or begun.role != "assistant" or not begun.parent or body.question:
        raise not_found("answer")
    if any(each.parent == begun.id for each in known.values()):
        raise HearthError("The chat has gone on from this answer, so it stays as it is.", status=409)
    return begun


async def _question(place: Place, draft: _Draft, identity: str) -> StoredMessage:
    files = await asyncio.to_thread(place.store.files, place.chat, draft.files) if draft.files else []
    if sum(file.size for file in files) > limits.BODY_BYTES:
        raise HearthError(
            f"A message's files may have {limits.BODY_BYTES >> 20} MiB together. Send fewer.", param="files"
        )
    return StoredMessage(id=identity, parent=draft.parent, role="user", content=draft.content, files=files)


async def stop(request: Request, chat: str) -> HTTPResponse:
    place, body = Place(request, chat), validate(_Stop, read_object(request) if request.body else {})
    if answer := live_chats(request).answers.get(chat):
        if body.id in (None, answer.message.id):
            answer.stop()
    elif not await place.read():
        raise not_found()
    return json_reply({})


async def read_ahead(request: Request, chat: str) -> HTTPResponse:
    """Replies when the chat and the draft are in the prompt cache. The draft itself is not stored."""
    place, live, draft = Place(request, chat), live_chats(request), validate(_Draft, read_object(request))
    model = request.allowed.choose(draft.model, "chat")
    result: dict[str, Any] = {"read": False}

    async def work() -> None:
        stored = await place.read()
        if draft.parent and not (stored and draft.parent in stored.messages):
            raise not_found()
        path = [*(stored.path(draft.parent) if stored else ()), await _question(place, draft, "draft")]
        wanted = replace(await request_for(request, place, path), read_ahead=True)
        async with generate(request, model, wanted, stream=False, scope=place.scope) as generation:
            await generation.collect()
        result.update(read=True, tokens=generation.prepared.prompt_tokens)

    live.stop_reading()
    live.begin(place)
    task = asyncio.create_task(work())
    live.reading = chat, task
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        if live.reading == (chat, task):  # A failed task holds the whole draft.
            live.reading = None
    if not task.cancelled():
        task.result()
    return json_reply(result)


async def add_file(request: Request, chat: str) -> HTTPResponse:
    """The body is the file itself."""
    place, name = Place(request, chat), " ".join(request.args.get("name", "").split())[:200] or "unnamed"
    if not request.body:
        raise HearthError(f"{name} is empty. Choose another file.", code="invalid_attachment")
    attachment = checked_attachment(request.body, name=name, media_type=request.content_type)
    if attachment.problem:
        raise HearthError(attachment.problem, code="invalid_attachment")
    live_chats(request).begin(place)
    file = await asyncio.to_thread(
        place.store.add_file, chat, name, request.body, picture=attachment.is_picture
    )
    return json_reply(file.model_dump())


async def read_file(request: Request, chat: str, file: str) -> HTTPResponse:
    store = Place(request, chat).store
    (found,) = await asyncio.to_thread(store.files, chat, [file])
    await request.ticket.reserve_memory(found.size)
    data = await asyncio.to_thread(store.file_data, chat, file)
    return HTTPResponse(data, content_type="application/octet-stream")


async def drop_file(request: Request, chat: str, file: str) -> HTTPResponse:
    """Only one that no message holds."""
    if not await _drop_unsent(request, chat, file):
        raise not_found("unsent file")
    return json_reply({})


async def _drop_unsent(request: Request, chat: str, file: str) -> bool:
    place = Place(request, chat)
    if not await asyncio.to_thread(place.store.drop_unsent, chat, file):
        return False
    if chat not in live_chats(request).answers:  # Forgetting would end the answer.
        live_chats(request).stop_reading(chat)
        await place.uncache()  # It may have been read ahead.
    return True
