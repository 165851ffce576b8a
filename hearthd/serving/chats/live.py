"""One person's running answers and read-aheads, and the updates that their devices get."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from hearthd import limits
from hearthd.errors import HearthError, not_found
from hearthd.hosting.host import ModelHost
from hearthd.protocol.scopes import unsent_of
from hearthd.serving.admission import Admission
from hearthd.serving.chats.answer import Answer
from hearthd.serving.chats.prompt import Ask, ChatPrompts, Draft, thinking_for
from hearthd.serving.chats.storage import CHAT_ID, TEMPORARY, ChatStorage, stored_chats
from hearthd.serving.chats.titles import Titles
from hearthd.serving.generator import Generator
from hearthd.serving.work import Work
from hearthd.store.chat_parts import Chat
from hearthd.store.chats import ChatStore
from hearthd.store.database import Database
from hearthd.store.temporary import MemoryDatabase

_GATHER_SECONDS = 0.05  # Tokens that come within this time go out together.


@dataclass(eq=False)
class _Watcher:
    """A device that follows a chat. Stale marks replace a queue, so a slow device costs no memory."""

    chat: str
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    stale: set[str] = field(default_factory=lambda: {"chat"})  # Of "chat", "list" and "me".


def _as_json(chat: Chat, answer: Answer | None) -> dict[str, Any]:
    """`writing` is the id of the message that is being written, whose text is then the latest."""
    writing = answer.message if answer and answer.message.id in chat.messages else None
    messages = dict(chat.messages)
    if writing:
        messages[writing.id] = writing
    return {
        **vars(chat),
        "messages": [message.model_dump(exclude_defaults=True) for message in messages.values()],
        "writing": writing.id if writing and writing.state == "writing" else None,
        "unsaved": answer.unsaved if answer else "",
    }


def _status_of(answer: Answer) -> dict[str, Any]:
    figures = answer.message.model_dump(include={"tokens", "used", "context", "dropped"})
    return asdict(answer.waiting) | answer.reading | figures


async def _wait_for_change(watcher: _Watcher) -> None:
    """Also returns when a heartbeat is due."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limits.HEARTBEAT_SECONDS):
            await watcher.wake.wait()


class LiveChats:
    def __init__(
        self,
        database: Database,
        host: ModelHost,
        admission: Admission,
        prompts: ChatPrompts,
        generator: Generator,
    ) -> None:
        self._host = host
        self._prompts = prompts
        self._generator = generator
        self._database = database
        self._answers: dict[str, Answer] = {}  # By chat.
        self._reading: dict[str, asyncio.Task[int]] = {}  # At most one read-ahead, by its chat.
        self._titles = Titles(host, admission, prompts, generator, self.changed)
        self._watchers: set[_Watcher] = set()
        self._temporary: dict[str, asyncio.Task[None]] = {}  # Each temporary chat's expiry timer.
        self._erasing: list[str] = []
        self._closed = False

    def open(self, work: Work, chat: str) -> ChatStorage:
        if not CHAT_ID.fullmatch(chat):
            raise not_found()
        if chat.startswith(TEMPORARY):
            store = ChatStore(self._memory, work.caller.person.id, limits.TEMPORARY_CHAT_BYTES)
        else:
            store = stored_chats(self._database, work.caller)
        return ChatStorage(work, chat, store)

    async def read(self, storage: ChatStorage) -> dict[str, Any] | None:
        # An answer that finishes during the read has newer text than the database.
        earlier = self._answers.get(storage.chat)
        chat = await storage.read()
        return _as_json(chat, self._answers.get(storage.chat, earlier)) if chat else None

    async def ask(self, storage: ChatStorage, ask: Ask) -> None:
        """Returns when the question is on the disk. The answer comes through `watch`."""
        model = storage.work.allowed_models.choose(ask.model, "chat")
        stored = await storage.read()
        known = stored.messages if stored else {}
        new = [await ask.to_question(storage, ask.question)] if ask.question else []
        running = self._answers.get(storage.chat)
        is_running = running is not None and running.message.id == ask.id
        is_stored = ask.id in known and not ask.resume
        is_repeat = is_running or is_stored
        if not is_repeat:
            if running:
                message = (
                    running.unsaved
                    or "An answer is being written in this chat. Stop it, or wait for its end."
                )
                raise HearthError(message, status=409, code="answer_running")
            answer = ask.to_answer(known | {question.id: question for question in new})
            self._prompts.check_allowed(storage.work.caller, answer)
            fresh_start = {"state": "writing", "code": "", "error": "", "model": model.name}
            new.append(answer.model_copy(update=fresh_start))
            self.prepare_to_write(storage)
            self._titles.cancel(storage.chat)
            running = Answer(storage, model, new, self, self._prompts, self._generator)
            self._answers[storage.chat] = running
        if running:
            await asyncio.shield(running.question_stored)

    async def running_answer(self, storage: ChatStorage, answer_id: str | None) -> Answer | None:
        """The answer that is being written in the chat. If `answer_id` is given, it must match."""
        if answer := self._answers.get(storage.chat):
            return answer if answer_id in (None, answer.message.id) else None
        if not await storage.read():
            raise not_found()
        return None

    async def read_ahead(self, storage: ChatStorage, draft: Draft) -> int | None:
        """Puts the chat and the draft in the prompt cache. Returns its tokens, or None if overtaken."""
        model = storage.work.allowed_models.choose(draft.model, "chat")

        async def read() -> int:
            stored = await storage.read()
            if draft.parent and not (stored and draft.parent in stored.messages):
                raise not_found()
            earlier = stored.path(draft.parent) if stored else []
            path = [*earlier, await draft.to_question(storage, "draft")]
            thinking = thinking_for(model, think=draft.think, spoken=draft.spoken)
            request = await self._prompts.request_for(storage, model, path, thinking=thinking)
            request = replace(request, read_ahead=True)
            scope = unsent_of(storage.scope) if draft.files else storage.scope
            async with self._generator.generate(
                storage.work, model, request, stream=False, scope=scope
            ) as generation:
                await generation.collect()
            return generation.prepared.prompt_tokens

        self.cancel_read_ahead()
        self.prepare_to_write(storage)
        task = asyncio.create_task(read())
        self._reading[storage.chat] = task
        storage.work.hold_until(task)
        try:
            await asyncio.wait([task])
        finally:
            if self._reading.get(storage.chat) is task:
                self.cancel_read_ahead(storage.chat)
        return None if task.cancelled() else task.result()

    async def drop_unsent(self, storage: ChatStorage, file: str) -> bool:
        """Deletes a file, unless a message holds it. Returns whether it was deleted."""
        if not await asyncio.to_thread(storage.store.drop_unsent, storage.chat, file):
            return False
        self.cancel_read_ahead(storage.chat)
        await self._host.forget(unsent_of(storage.scope))  # It may have been read ahead.
        return True

    def announce(self, what: str, chat: str | None = None) -> None:
        for watcher in self._watchers:
            if chat in (None, watcher.chat):
                watcher.stale.add(what)
                watcher.wake.set()

    def changed(self, chat: str) -> None:
        self.announce("chat", chat)
        self.announce("list")

    def ended(self, chat: str) -> None:
        answer = self._answers.pop(chat)
        if (
            answer.message.state in ("done", "length")
            and chat not in self._erasing
            and not self._host.stopping
        ):
            self._titles.start(answer.storage, answer.model)
        self.changed(chat)

    def grew(self, chat: str) -> None:
        for watcher in self._watchers:
            if watcher.chat == chat:
                watcher.wake.set()

    def is_watched(self, chat: str) -> bool:
        return any(watcher.chat == chat for watcher in self._watchers)

    def cancel_read_ahead(self, chat: str | None = None) -> None:
        for reading_chat in list(self._reading):
            if chat in (None, reading_chat):
                self._reading.pop(reading_chat).cancel()

    async def erase(self, storage: ChatStorage) -> bool:
        """A running answer stops at once, but is kept until the chat is gone, since deleting may fail."""
        self._erasing.append(storage.chat)
        try:
            self.cancel_read_ahead(storage.chat)
            self._titles.cancel(storage.chat)
            if answer := self._answers.get(storage.chat):
                await answer.stop()
            # The cache goes first: a crash between the two leaves a chat that can be deleted again.
            await self._host.forget(storage.scope)
            found = await asyncio.to_thread(storage.store.delete, storage.chat)
            if answer:
                await answer.abandon()
        finally:
            self._erasing.remove(storage.chat)
        self.changed(storage.chat)
        return found

    def prepare_to_write(self, storage: ChatStorage) -> None:
        """Call it before adding to a chat. Work in a chat that is being deleted would refill the cache."""
        if storage.chat in self._erasing:
            raise not_found()
        self._restart_expiry(storage)

    def _restart_expiry(self, storage: ChatStorage) -> None:
        """Does nothing for a stored chat, since only temporary chats expire."""

        async def expire() -> None:
            await asyncio.sleep(limits.TEMPORARY_CHAT_SECONDS)
            del self._temporary[storage.chat]
            if self.is_watched(storage.chat) or storage.chat in self._answers:
                self._restart_expiry(storage)
            else:
                await self.erase(storage)

        if storage.temporary and not self._closed:
            if earlier := self._temporary.get(storage.chat):
                earlier.cancel()
            self._temporary[storage.chat] = asyncio.create_task(expire())

    async def close(self) -> None:
        await asyncio.gather(*(answer.abandon() for answer in list(self._answers.values())))
        self._closed = True
        self._titles.cancel()
        self.announce("chat")
        for task in self._temporary.values():
            task.cancel()

    async def watch(self, storage: ChatStorage) -> AsyncGenerator[dict[str, Any], None]:
        """The whole chat whenever it changes, and in between what its answer has gained."""
        watcher = _Watcher(storage.chat)
        work = storage.work
        work.on_abort(watcher.wake.set)
        self._watchers.add(watcher)
        shown: Answer | None = None
        content_sent = 0
        reasoning_sent = 0
        try:
            while not work.error:
                watcher.wake.clear()
                stale = watcher.stale
                watcher.stale = set()
                update: dict[str, Any] = dict.fromkeys(stale, True)
                if "chat" in stale:
                    work.shrink_memory_to(0)
                    update["chat"] = await self.read(storage)
                    if "chat" in watcher.stale:  # It changed again meanwhile.
                        watcher.stale |= stale
                        continue
                    is_writing = bool(update["chat"] and update["chat"]["writing"])
                    shown = self._answers.get(storage.chat) if is_writing else None
                elif shown:
                    update["content"] = shown.message.content[content_sent:]
                    update["reasoning"] = shown.message.reasoning[reasoning_sent:]
                if shown:
                    content_sent = len(shown.message.content)
                    reasoning_sent = len(shown.message.reasoning)
                    update["status"] = _status_of(shown)
                grew = update.get("content") or update.get("reasoning")
                yield update
                update.clear()  # An open page holds no copy of its chat.
                work.shrink_memory_to(0)
                if self._closed:
                    return
                if grew:
                    await asyncio.sleep(_GATHER_SECONDS)
                await _wait_for_change(watcher)
            raise work.error.copy()
        finally:
            self._watchers.discard(watcher)
            if storage.chat in self._temporary:
                self._restart_expiry(storage)

    async def follow_text(self, storage: ChatStorage, message_id: str) -> AsyncGenerator[str, None]:
        """A message's text so far, and then what it gains until it is finished. A heartbeat is empty."""
        length = 0
        writing = True
        async with contextlib.aclosing(self.watch(storage)) as watching:
            while writing:
                update = await anext(watching, None)
                if update is None:
                    return
                text = update.get("content", "")
                if "chat" in update:
                    listed = update["chat"]["messages"] if update["chat"] else []
                    messages = {message["id"]: message for message in listed}
                    if message_id not in messages:
                        raise not_found("answer")
                    text = messages[message_id].get("content", "")[length:]
                    writing = update["chat"]["writing"] == message_id
                length += len(text)
                yield text

    @cached_property
    def _memory(self) -> MemoryDatabase:
        return MemoryDatabase()
