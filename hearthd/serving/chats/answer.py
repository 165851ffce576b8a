"""An answer in a stored chat. It goes on when the connection that asked for it has gone."""

import asyncio
import contextlib
import logging
import time
from itertools import dropwhile, islice
from typing import Protocol

from hearthd import limits
from hearthd.errors import HearthError, for_the_user
from hearthd.hosting.model import Model
from hearthd.protocol.requests import GenerationRequest
from hearthd.serving.caller import Caller
from hearthd.serving.chats.prompt import ChatPrompts, thinking_for
from hearthd.serving.chats.storage import ChatStorage
from hearthd.serving.generation import Delta, Generation, Waiting
from hearthd.serving.generator import Generator
from hearthd.store.chat_parts import StoredMessage

log = logging.getLogger("hearthd.chat")

_SAVE_SECONDS = 5.0


class Audience(Protocol):
    """What an answer needs of `LiveChats`, which tells the person's devices."""

    def ended(self, chat: str) -> None: ...

    def changed(self, chat: str) -> None: ...

    def grew(self, chat: str) -> None: ...

    def is_watched(self, chat: str) -> bool: ...

    def cancel_read_ahead(self, chat: str) -> None: ...


class Answer:
    """`new` is what to store first: a question and its empty answer, or the answer alone."""

    def __init__(
        self,
        storage: ChatStorage,
        model: Model,
        new: list[StoredMessage],
        audience: Audience,
        prompts: ChatPrompts,
        generator: Generator,
    ) -> None:
        self._prompts = prompts
        self._generator = generator
        self.storage = storage
        self._chat = storage.chat
        self.model = model
        self._audience = audience
        self._generation: Generation | None = None
        self._stopped = asyncio.Event()
        self._abandoned = asyncio.Event()
        self.message = new[-1]  # Its state is "writing" until its last save has been tried.
        self.waiting = Waiting()
        self._parts: tuple[int, int] | None = None
        self.unsaved = ""  # Why the finished answer is not on the disk yet.
        # Each task waits for the one before: store the question, write the answer, and save its final state.
        self.question_stored = asyncio.create_task(asyncio.to_thread(storage.store.add, storage.chat, new))
        self._running = asyncio.create_task(self._run())
        self._final_save = asyncio.create_task(self._save_when_ended())
        storage.work.hold_until(self._running)

    @property
    def reading(self) -> dict[str, int]:
        """How far the work on its documents is, before its prompt can be made."""
        scans = None if self._generation else self._prompts.pages_read(self.storage.work.caller)
        if self._parts:
            return dict(zip(("parts_done", "parts_total"), self._parts, strict=True))
        return dict(zip(("scans_done", "scans_total"), scans, strict=True)) if scans else {}

    def _on_part(self, done: int, total: int) -> None:
        self._parts = (done, total)
        self._audience.grew(self._chat)

    async def stop(self) -> None:
        """Returns when the model has been told to stop."""
        self._stopped.set()
        await asyncio.wait([self._running])

    def end_reasoning(self) -> None:
        if self._generation:
            self._generation.end_reasoning()

    async def abandon(self) -> None:
        """Stops the answer, and returns after one last try to save it."""
        self._abandoned.set()
        await self.stop()
        await asyncio.wait([self._final_save])

    async def _save_when_ended(self) -> None:
        try:
            ended = await self._running
            while not await self._save(ended) and not self._abandoned.is_set():
                self.message = ended
                self._audience.changed(self._chat)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SAVE_SECONDS):
                        await self._abandoned.wait()
            self.message = ended
        except Exception as error:
            if (
                not self.question_stored.exception()
            ):  # A failure to store is reported by the request that asked.
                log.error("An answer failed", exc_info=error)
        finally:
            self._audience.ended(self._chat)

    async def _run(self) -> StoredMessage:
        """Writes the answer, and returns the message in its final state."""
        chat = await self.question_stored
        message = self.message
        self._audience.changed(self._chat)
        writing = asyncio.create_task(self._write([*chat.path(message.parent), message]))
        stopping = asyncio.create_task(self._stopped.wait())
        stopping.add_done_callback(lambda _: writing.cancel())
        await self._save_while_writing(writing, message)
        stopping.cancel()
        self._audience.cancel_read_ahead(self._chat)
        return self._final_message(writing, message)

    async def _save_while_writing(
        self, writing: asyncio.Task[dict[str, str]], message: StoredMessage
    ) -> None:
        """Saves new text every few seconds, and cancels an answer that nobody has watched for too long."""
        watched_at = time.monotonic()
        saved_length = 0
        while True:
            done, _ = await asyncio.wait([writing], timeout=_SAVE_SECONDS)
            if done:
                return
            if self._audience.is_watched(self._chat):
                watched_at = time.monotonic()
            elif time.monotonic() - watched_at > limits.UNWATCHED_SECONDS:
                message.code = "unwatched"
                writing.cancel()
            length = len(message.content) + len(message.reasoning)
            if length > saved_length and await self._save(message):
                saved_length = length

    def _final_message(self, writing: asyncio.Task[dict[str, str]], message: StoredMessage) -> StoredMessage:
        if writing.cancelled():
            return message.model_copy(update={"state": "stopped"})
        failure = writing.exception()
        if not failure:
            return message.model_copy(update=writing.result())
        error = for_the_user(failure)
        self.storage.work.record_outcome(error.code)
        words = _words_for(self.storage.work.caller, error)
        return message.model_copy(update={"state": "failed", "code": error.code, "error": words})

    async def _write(self, path: list[StoredMessage]) -> dict[str, str]:
        """Returns the message's fields that say how the answer ended."""
        storage = self.storage
        message = self.message
        thinking = thinking_for(self.model, think=message.think, spoken=message.spoken)
        is_new = not (message.content or message.reasoning)  # One that is carried on keeps its sources.
        request = await self._prompts.request_for(
            storage,
            self.model,
            path,
            thinking=thinking,
            to_source=message if is_new else None,
            on_part=self._on_part,
        )
        self._parts = None
        earlier_tokens = message.tokens
        if message.search:
            self._audience.changed(self._chat)
        async with self._generator.generate(
            storage.work, self.model, request, stream=True, scope=storage.scope
        ) as generation:
            self._generation = generation
            async for update in generation.updates():
                if isinstance(update, Waiting):
                    self.waiting = update
                elif isinstance(update, Delta):
                    # Stopped any sooner, the read-ahead would lose a picture that it had half encoded.
                    self._audience.cancel_read_ahead(self._chat)
                    message.content += update.text
                    message.reasoning += update.reasoning
                message.tokens = earlier_tokens + generation.tokens
                message.used = generation.prepared.prompt_tokens + generation.tokens
                message.context = self.model.context
                message.dropped = _dropped_turns(request, generation.prepared.dropped_messages)
                self._audience.grew(self._chat)
        message.rate = generation.rate
        if generation.choices[0].finish == "length":
            return {"state": "length", "code": self._what_ended(request, generation)}
        return {"state": "stopped" if storage.work.outcome == "cancelled" else "done"}

    def _what_ended(self, request: GenerationRequest, generation: Generation) -> str:
        """The code of the limit that cut the answer short. The page offers Continue for all but "full"."""
        if self.message.used < self.message.context:
            return "own_length" if generation.tokens == request.max_tokens else "server_length"
        turns = [turn for turn in request.messages if turn.role != "system"]
        questions = sum(turn.role == "user" for turn in turns[int(self.message.dropped) :])
        return "context" if questions > 1 else "full"

    async def _save(self, message: StoredMessage) -> bool:
        try:
            await asyncio.to_thread(self.storage.store.save, self._chat, message.model_copy())
        except HearthError as error:
            if not self.unsaved:
                log.warning("An answer is not saved yet: %s", error)
            self.unsaved = error.message
            return False
        self.unsaved = ""
        return True


def _dropped_turns(request: GenerationRequest, dropped_messages: int) -> int:
    """The notes between a chat's turns are not counted, since nobody sees them."""
    after_opening = dropwhile(lambda message: message.role == "system", request.messages)
    return sum(message.role != "system" for message in islice(after_opening, dropped_messages))


def _words_for(caller: Caller, error: HearthError) -> str:
    """A stored answer keeps only an error's code and words, so the words are chosen here."""
    if "context_length" in error.fields:
        return (
            f"That is too long: {error.fields['prompt_tokens']:,} tokens or more, where the model holds "
            f"{error.fields['context_length']:,}. Shorten it, or ask the server's owner for a larger --ctx."
        )
    if error.owner_fix and not caller.key.admin:
        return f"{error.fields['cause']} Ask whoever runs this server."
    return error.message
