"""An answer in a stored chat.

It belongs to the server, and goes on when the connection that asked has gone.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Protocol

from hearthd import limits
from hearthd.api.chats.place import Place
from hearthd.api.chats.prompt import request_for
from hearthd.api.common.generation import Delta, Generation, Waiting, generate
from hearthd.api.openai.common import timings
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.http.access_log import log_request
from hearthd.http.context import Request
from hearthd.http.errors import explain
from hearthd.protocol.requests import GenerationRequest
from hearthd.store.messages import StoredMessage

log = logging.getLogger("hearthd.chat")

_SAVE_SECONDS = 5.0


class Audience(Protocol):
    def changed(self, chat: str) -> None: ...

    def grew(self, chat: str) -> None: ...

    def is_watched(self, chat: str) -> bool: ...

    def stop_reading(self, chat: str) -> None: ...


class Answer:
    """`new` is what to store first: a question and its empty answer, or the answer alone."""

    def __init__(
        self,
        request: Request,
        place: Place,
        model: Model,
        new: list[StoredMessage],
        audience: Audience,
        on_end: Callable[[], object],
    ) -> None:
        self._request = request
        self._place = place
        self._model = model
        self._audience = audience
        self._writing: asyncio.Task[None] | None = None
        self._stopped = self._accepted = False
        self._abandoned = asyncio.Event()
        self.message = new[-1]
        self.waiting = Waiting()
        self.unsaved = ""  # Why the finished answer is not on the disk yet.
        self.stored: asyncio.Future[HearthError | None] = asyncio.get_running_loop().create_future()
        request.ticket.hold()
        self._life = asyncio.create_task(self._live(new, on_end))

    def stop(self) -> None:
        self._stopped = True
        if self._writing:
            self._writing.cancel()

    async def abandon(self) -> None:
        """Stop, try once to save, and return when that is over."""
        self._abandoned.set()
        self.stop()
        await asyncio.wait([self._life])

    async def _live(self, new: list[StoredMessage], on_end: Callable[[], object]) -> None:
        place = self._place
        try:
            try:
                chat = await asyncio.to_thread(place.store.add, place.chat, new)
                self.stored.set_result(None)
                self._audience.changed(place.chat)
                await self._run([*chat.path(self.message.parent), self.message])
            finally:
                self._audience.stop_reading(place.chat)
                self._request.ticket.release()
            while not await self._save() and not self._abandoned.is_set():
                self._audience.changed(place.chat)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._abandoned.wait(), _SAVE_SECONDS)
        except Exception as error:
            if self.stored.done():
                log.exception("An answer failed")
            else:
                self.stored.set_result(explain(error))
        finally:
            on_end()
            self._audience.changed(place.chat)

    async def _run(self, path: list[StoredMessage]) -> None:
        message, watched_at, saved = self.message, time.monotonic(), 0
        writing = self._writing = asyncio.create_task(self._write(path))
        if self._stopped:
            writing.cancel()
        while not (await asyncio.wait([writing], timeout=_SAVE_SECONDS))[0]:
            if self._audience.is_watched(self._place.chat):
                watched_at = time.monotonic()
            elif time.monotonic() - watched_at > limits.UNWATCHED_SECONDS:
                message.code = "unwatched"
                writing.cancel()
            if (length := len(message.content) + len(message.reasoning)) > saved and await self._save():
                saved = length
        if writing.cancelled():
            message.state = "stopped"
        elif failure := writing.exception():
            error = explain(failure)
            message.state, message.code, message.error = "failed", error.code, _in_plain_words(error)
            if not self._accepted:
                log_request(self._request, error.code)

    async def _write(self, path: list[StoredMessage]) -> None:
        request, message, chat = self._request, self.message, self._place.chat
        wanted = await request_for(request, self._place, path)
        earlier = message.tokens
        async with generate(request, self._model, wanted, stream=True, scope=self._place.scope) as generation:
            self._accepted = True
            async for update in generation.updates():
                if isinstance(update, Waiting):
                    self.waiting = update
                elif isinstance(update, Delta):
                    # No sooner, or a picture that it had half encoded would be begun again.
                    self._audience.stop_reading(chat)
                    message.content += update.text
                    message.reasoning += update.reasoning
                message.tokens = earlier + generation.tokens
                message.used = generation.prepared.prompt_tokens + generation.tokens
                message.context, message.dropped = self._model.context, generation.prepared.dropped_messages
                self._audience.grew(chat)
        message.rate = timings(generation)["predicted_per_second"]
        message.state = "length" if generation.choices[0].finish == "length" else "done"
        if message.state == "length":
            message.code = self._what_ended(wanted, generation)

    def _what_ended(self, wanted: GenerationRequest, generation: Generation) -> str:
        """The page offers Continue for all but "full"."""
        if self.message.used < self.message.context:
            return "own_length" if generation.tokens == wanted.max_tokens else "server_length"
        turns = [each for each in wanted.messages if each.role != "system"]
        questions = sum(each.role == "user" for each in turns[generation.prepared.dropped_messages :])
        return "context" if questions > 1 else "full"

    async def _save(self) -> bool:
        try:
            await asyncio.to_thread(self._place.store.save, self._place.chat, self.message.model_copy())
        except HearthError as error:
            if not self.unsaved:
                log.warning("An answer is not saved yet: %s", error)
            self.unsaved = error.message
            return False
        self.unsaved = ""
        return True


def _in_plain_words(error: HearthError) -> str:
    if not error.overflow:
        return error.message
    tokens, context = error.overflow
    return (
        f"That is too long: {tokens:,} tokens or more, where the model holds {context:,}. Shorten it, or ask "
        "the server's owner for a larger --ctx."
    )
