"""What is going on in one person's chats, and the news that their devices get."""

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
from hearthd.serving.chats.answer import Answer
from hearthd.serving.chats.prompt import Ask, ChatPrompts, Draft, thinking_for
from hearthd.serving.chats.storage import CHAT_ID, TEMPORARY, ChatStorage, stored_chats
from hearthd.serving.generator import Generator
from hearthd.serving.work import Work
from hearthd.store.chat_parts import Chat
from hearthd.store.chats import ChatStore
from hearthd.store.database import Database
from hearthd.store.temporary import MemoryDatabase

_GATHER_SECONDS = 0.05  # Tokens that come within this time go out together.


@dataclass(eq=False)
class _Watcher:
    """It holds no queue of events, only what is out of date. So a slow device costs no memory."""

    chat: str
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    stale: set[str] = field(default_factory=lambda: {"chat"})  # Of "chat", "list" and "me".


def _as_json(chat: Chat, answer: Answer | None) -> dict[str, Any]:
    """`writing` is the id of the message that is being written, whose text is then the latest."""
    writing = answer.message if answer and answer.message.id in chat.messages else None
    messages = chat.messages | ({writing.id: writing} if writing else {})
    return {
        **vars(chat),
        "messages": [message.model_dump(exclude_defaults=True) for message in messages.values()],
        "writing": writing.id if writing and writing.state == "writing" else None,
        "unsaved": answer.unsaved if answer else "",
    }


class LiveChats:
    def __init__(
        self, database: Database, host: ModelHost, prompts: ChatPrompts, generator: Generator
    ) -> None:
        self._host = host
        self._prompts = prompts
        self._generator = generator
        self._database = database
        self._answers: dict[str, Answer] = {}  # By chat.
        self._reading: dict[str, asyncio.Task[int]] = {}  # At most one read-ahead, by its chat.
        self._watchers: set[_Watcher] = set()
        self._temporary: dict[str, asyncio.Task[None]] = {}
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
        # If it ends during the read, it knows better than the read.
        earlier = self._answers.get(storage.chat)
        chat = await storage.read()
        return _as_json(chat, self._answers.get(storage.chat, earlier)) if chat else None

    async def ask(self, storage: ChatStorage, ask: Ask) -> None:
        """Returns when the question is on the disk. The answer comes through `watch`."""
        model, stored = storage.work.allowed_models.choose(ask.model, "chat"), await storage.read()
        known = stored.messages if stored else {}
        new = [await ask.to_question(storage, ask.question)] if ask.question else []
        running = self._answers.get(storage.chat)
        repeated = (running and running.message.id == ask.id) or (ask.id in known and not ask.resume)
        if running and not repeated:
            message = (
                running.unsaved or "An answer is being written in this chat. Stop it, or wait for its end."
            )
            raise HearthError(message, status=409, code="answer_running")
        if not repeated:
            answer = ask.to_answer(known | {each.id: each for each in new})
            self._prompts.check_allowed(storage.work.caller, answer)
            new.append(
                answer.model_copy(update={"state": "writing", "code": "", "error": "", "model": model.name})
            )
            self.begin(storage)
            running = self._answers[storage.chat] = Answer(
                storage, model, new, self, self._prompts, self._generator
            )
        if running:
            await asyncio.shield(running.stored)

    async def running_answer(self, storage: ChatStorage, answer_id: str | None) -> Answer | None:
        """The one that is being written in the chat, unless it is not the one with that id."""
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
            path = [*(stored.path(draft.parent) if stored else ()), await draft.to_question(storage, "draft")]
            thinking = thinking_for(model, think=draft.think, spoken=draft.spoken)
            request = replace(
                await self._prompts.request_for(storage, model, path, thinking=thinking), read_ahead=True
            )
            scope = unsent_of(storage.scope) if draft.files else storage.scope
            async with self._generator.generate(
                storage.work, model, request, stream=False, scope=scope
            ) as generation:
                await generation.collect()
            return generation.prepared.prompt_tokens

        self.stop_reading()
        self.begin(storage)
        task = self._reading[storage.chat] = asyncio.create_task(read())
        storage.work.outlast(task)
        try:
            await asyncio.wait([task])
        finally:
            if self._reading.get(storage.chat) is task:
                self.stop_reading(storage.chat)
        return None if task.cancelled() else task.result()

    async def drop_unsent(self, storage: ChatStorage, file: str) -> bool:
        """Only a file that no message holds."""
        if not await asyncio.to_thread(storage.store.drop_unsent, storage.chat, file):
            return False
        self.stop_reading(storage.chat)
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
        del self._answers[chat]
        self.changed(chat)

    def grew(self, chat: str) -> None:
        for watcher in self._watchers:
            if watcher.chat == chat:
                watcher.wake.set()

    def is_watched(self, chat: str) -> bool:
        return any(watcher.chat == chat for watcher in self._watchers)

    def stop_reading(self, chat: str | None = None) -> None:
        for each in [each for each in self._reading if chat in (None, each)]:
            self._reading.pop(each).cancel()

    async def erase(self, storage: ChatStorage) -> bool:
        """A running answer stops at once. Its text is kept until the chat is gone, as that may be refused."""
        self._erasing.append(storage.chat)
        try:
            self.stop_reading(storage.chat)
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

    def begin(self, storage: ChatStorage) -> None:
        """Before work that adds to a chat. In one that is being deleted, it would fill the cache again."""
        if storage.chat in self._erasing:
            raise not_found()
        self._keep(storage)

    def _keep(self, storage: ChatStorage) -> None:
        """Starts a temporary chat's time again."""

        async def expire() -> None:
            await asyncio.sleep(limits.TEMPORARY_CHAT_SECONDS)
            del self._temporary[storage.chat]
            if self.is_watched(storage.chat) or storage.chat in self._answers:
                self._keep(storage)
            else:
                await self.erase(storage)

        if storage.temporary and not self._closed:
            if earlier := self._temporary.get(storage.chat):
                earlier.cancel()
            self._temporary[storage.chat] = asyncio.create_task(expire())

    async def close(self) -> None:
        await asyncio.gather(*(answer.abandon() for answer in list(self._answers.values())))
        self._closed = True
        self.announce("chat")
        for task in self._temporary.values():
            task.cancel()

    async def watch(self, storage: ChatStorage) -> AsyncGenerator[dict[str, Any], None]:
        """The whole chat whenever it changes, and in between what its answer has gained."""
        watcher, work = _Watcher(storage.chat), storage.work
        work.on_abort(watcher.wake.set)
        self._watchers.add(watcher)
        shown: Answer | None = None
        content = reasoning = 0  # How much of each has been sent.
        try:
            while not work.error:
                watcher.wake.clear()
                stale, watcher.stale = watcher.stale, set()
                update: dict[str, Any] = dict.fromkeys(stale, True)
                if "chat" in stale:
                    work.keep_memory(0)
                    update["chat"] = await self.read(storage)
                    if "chat" in watcher.stale:  # It changed again meanwhile.
                        watcher.stale |= stale
                        continue
                    shown = (
                        self._answers.get(storage.chat)
                        if update["chat"] and update["chat"]["writing"]
                        else None
                    )
                elif shown:
                    update["content"] = shown.message.content[content:]
                    update["reasoning"] = shown.message.reasoning[reasoning:]
                if shown:
                    content, reasoning = len(shown.message.content), len(shown.message.reasoning)
                    figures = shown.message.model_dump(include={"tokens", "used", "context", "dropped"})
                    update["status"] = asdict(shown.waiting) | figures
                grew = update.get("content") or update.get("reasoning")
                yield update
                update.clear()  # An open page holds no copy of its chat.
                work.keep_memory(0)
                if self._closed:
                    return
                if grew:
                    await asyncio.sleep(_GATHER_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(limits.HEARTBEAT_SECONDS):
                        await watcher.wake.wait()
            raise work.error.copy()
        finally:
            self._watchers.discard(watcher)
            if storage.chat in self._temporary:
                self._keep(storage)

    async def follow_text(self, storage: ChatStorage, message_id: str) -> AsyncGenerator[str, None]:
        """A message's text so far, and then what it gains until it is finished. A heartbeat is empty."""
        length, writing = 0, True
        async with contextlib.aclosing(self.watch(storage)) as watching:
            while writing and (update := await anext(watching, None)) is not None:
                text = update.get("content", "")
                if "chat" in update:
                    messages = {each["id"]: each for each in (update["chat"] or {}).get("messages", ())}
                    if message_id not in messages:
                        raise not_found("answer")
                    text = messages[message_id].get("content", "")[length:]
                    writing = update["chat"]["writing"] == message_id
                length += len(text)
                yield text

    @cached_property
    def _memory(self) -> MemoryDatabase:
        return MemoryDatabase()
