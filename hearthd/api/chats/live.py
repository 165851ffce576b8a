"""What is going on in one person's chats, and the stream that tells their devices."""

import asyncio
import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

from hearthd import limits
from hearthd.api.chats.answer import Answer
from hearthd.api.chats.place import Place
from hearthd.http.context import Request
from hearthd.http.stream import Frames, event
from hearthd.store.chats import not_found
from hearthd.store.messages import Chat

_GATHER_SECONDS = 0.05  # Tokens that come within this time go out together.


@dataclass(eq=False)
class _Watcher:
    """It holds no queue of events, only what is out of date. So a slow device costs no memory."""

    chat: str
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    stale: set[str] = field(default_factory=lambda: {"chat"})  # Of "chat", "list" and "me".


def as_json(chat: Chat, answer: Answer | None = None) -> dict[str, Any]:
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
    def __init__(self) -> None:
        self.answers: dict[str, Answer] = {}  # By chat.
        self.reading: tuple[str, asyncio.Task[None]] | None = None  # The one read-ahead, and its chat.
        self._watchers: set[_Watcher] = set()
        self._temporary: dict[str, asyncio.Task[None]] = {}
        self._erasing: list[str] = []
        self._closed = False

    def announce(self, what: str, chat: str | None = None) -> None:
        for watcher in self._watchers:
            if chat in (None, watcher.chat):
                watcher.stale.add(what)
                watcher.wake.set()

    def changed(self, chat: str) -> None:
        self.announce("chat", chat)
        self.announce("list")

    def grew(self, chat: str) -> None:
        for watcher in self._watchers:
            if watcher.chat == chat:
                watcher.wake.set()

    def is_watched(self, chat: str) -> bool:
        return any(watcher.chat == chat for watcher in self._watchers)

    def stop_reading(self, chat: str | None = None) -> None:
        if self.reading and chat in (None, self.reading[0]):
            self.reading[1].cancel()

    async def erase(self, place: Place) -> bool:
        self._erasing.append(place.chat)
        try:
            self.stop_reading(place.chat)
            if answer := self.answers.get(place.chat):
                await answer.abandon()
            found = await place.erase()
        finally:
            self._erasing.remove(place.chat)
        self.changed(place.chat)
        return found

    def begin(self, place: Place) -> None:
        """Before work that adds to a chat. In one that is being deleted, it would fill the cache again."""
        if place.chat in self._erasing:
            raise not_found()
        self._keep(place)

    def _keep(self, place: Place) -> None:
        """Starts a temporary chat's time again."""

        async def expire() -> None:
            await asyncio.sleep(limits.TEMPORARY_CHAT_SECONDS)
            del self._temporary[place.chat]
            if self.is_watched(place.chat) or place.chat in self.answers:
                self._keep(place)
            else:
                await self.erase(place)

        if place.temporary and not self._closed:
            if earlier := self._temporary.get(place.chat):
                earlier.cancel()
            self._temporary[place.chat] = asyncio.create_task(expire())

    async def close(self) -> None:
        await asyncio.gather(*(answer.abandon() for answer in list(self.answers.values())))
        self._closed = True
        self.announce("chat")
        for task in self._temporary.values():
            task.cancel()

    async def frames(self, request: Request, place: Place) -> Frames:
        """The whole chat whenever it changes, and in between what its answer has gained."""
        watcher, ticket = _Watcher(place.chat), request.ticket
        ticket.on_end = watcher.wake.set
        self._watchers.add(watcher)
        shown: Answer | None = None
        content = reasoning = 0  # How much of each has been sent.
        try:
            while not ticket.error:
                watcher.wake.clear()
                stale, watcher.stale = watcher.stale, set()
                news: dict[str, Any] = dict.fromkeys(stale, True)
                if "chat" in stale:
                    ticket.keep_memory(0)
                    chat = await place.read()
                    if "chat" in watcher.stale:  # It changed again meanwhile.
                        watcher.stale |= stale
                        continue
                    answer = self.answers.get(place.chat)
                    news["chat"] = chat and as_json(chat, answer)
                    shown = answer if chat and news["chat"]["writing"] else None
                elif shown:
                    news |= {
                        "content": shown.message.content[content:],
                        "reasoning": shown.message.reasoning[reasoning:],
                    }
                if shown:
                    message = shown.message
                    content, reasoning = len(message.content), len(message.reasoning)
                    news["status"] = asdict(shown.waiting) | message.model_dump(
                        include={"tokens", "used", "context", "dropped"}
                    )
                grew = news.get("content") or news.get("reasoning")
                yield event(news)
                chat, news = None, {}  # An open page holds no copy of its chat.
                await request.drained()
                ticket.keep_memory(0)
                if self._closed:
                    return
                if grew:
                    await asyncio.sleep(_GATHER_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(limits.HEARTBEAT_SECONDS):
                        await watcher.wake.wait()
            raise ticket.error.copy()
        finally:
            self._watchers.discard(watcher)
            if place.chat in self._temporary:
                self._keep(place)


def live_chats(request: Request) -> LiveChats:
    return request.app.ctx.state(LiveChats, request.caller.owner)
