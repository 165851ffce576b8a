"""The one path from a request to the engine and back. Every dialect reads the same updates."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from hearthd.errors import HearthError
from hearthd.http import limits
from hearthd.http.access_log import log_request
from hearthd.http.context import Request
from hearthd.http.errors import explain
from hearthd.http.key_limiter import busy, off_loop
from hearthd.protocol import CallArguments, CallStart, GenerationRequest, Piece, Reasoning, Text
from hearthd.runtime.engine.job import Event, Finished, Job, PrefillProgress, Queued, SampledToken, Usage

if TYPE_CHECKING:
    from hearthd.runtime.chat import PreparedRequest
    from hearthd.service import LoadedModel


@dataclass(frozen=True, slots=True)
class Waiting:
    """Where the request stands. Also the heartbeat: it is repeated whenever all is quiet."""

    queue_position: int = 0  # 0 once it has left the queue.
    prompt_done: int = 0
    prompt_total: int = 0


@dataclass(frozen=True, slots=True)
class Delta:
    choice: int
    pieces: list[Piece]
    token: SampledToken | None  # Only when logprobs were asked for.


@dataclass
class StreamedCall:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Choice:
    """An answer so far. It is also the update that says the answer has ended."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[StreamedCall] = field(default_factory=list)
    tokens: list[SampledToken] = field(default_factory=list)  # Only when logprobs were asked for.
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None
    reasoning_tokens: int = 0

    def add(self, piece: Piece) -> None:
        match piece:
            case Text():
                self.text += piece.text
            case Reasoning():
                self.reasoning += piece.text
            case CallStart():
                self.calls.append(StreamedCall(piece.id, piece.name))
            case CallArguments():
                self.calls[piece.index].arguments += piece.text


Update = Waiting | Delta | Choice
_Message = tuple[int, Event, list[Piece]]  # A choice's index, its event, and the text that came with it.


@contextlib.asynccontextmanager
async def generate(request: Request, generation_request: GenerationRequest) -> AsyncIterator[Generation]:
    """Every refusal is raised on entry, before a stream opens. Leaving stops whatever still runs."""
    ready = request.service.require_ready()
    ready.vocab.check(generation_request.sampling.logit_bias, "logit_bias")
    _check_queue(request, ready)
    prepared = await off_loop(request, lambda: ready.chat.prepare(generation_request))
    _check_queue(request, request.service.require_ready())
    generation = Generation(request, ready, generation_request, prepared)
    try:
        yield generation
    finally:
        generation.cancel()


async def count_tokens(request: Request, generation_request: GenerationRequest) -> int:
    """The length of the prompt that `generate` would build, even if that would not fit."""
    if sum(len(message.content) for message in generation_request.messages) > limits.TOKENIZE_CHARACTERS:
        raise HearthError(f"At most {limits.TOKENIZE_CHARACTERS} characters are counted at once. Send less.")
    chat = request.service.require_ready().chat
    return await off_loop(request, lambda: chat.count(generation_request))


def trims(request: Request, truncation: str | None) -> bool:
    """Whether to drop old turns: as the request says, or else as the server is set."""
    return truncation == "auto" if truncation else request.service.options.overflow == "trim"


def _check_queue(request: Request, ready: LoadedModel) -> None:
    active = request.app.ctx.generations
    full = sum(len(other.choices) for other in active) >= ready.parallel + request.service.options.queue
    # One key's flood must not shut out a key that has nothing in the queue.
    if full and any(other.owner == request.caller.owner for other in active):
        raise busy()


class Generation:
    def __init__(
        self,
        request: Request,
        ready: LoadedModel,
        generation_request: GenerationRequest,
        prepared: PreparedRequest,
    ) -> None:
        self._request = request
        self._engine = ready.engine
        self._loop = asyncio.get_running_loop()
        # Unbounded, so the engine never waits for a client. It cannot outgrow max_tokens.
        self._inbox: asyncio.Queue[_Message | None] = asyncio.Queue()
        self._ended: list[Finished] = []
        self._replies = [prepared.guide() for _ in range(generation_request.n)]
        self.owner = request.caller.owner
        self.model = ready.file.name
        self.context = ready.context
        self.prepared = prepared
        self.choices = [Choice(index) for index in range(generation_request.n)]
        self.waiting = Waiting(prompt_total=len(prepared.tokens))
        self.usage = Usage(prompt_tokens=len(prepared.tokens))  # Complete once every choice has ended.
        self._jobs = [self._job(generation_request, index) for index in range(generation_request.n)]

        self._settle = request.caller.admit()
        self._heard_at = self._loop.time()
        self._heartbeat = self._loop.call_later(limits.HEARTBEAT_SECONDS, self._beat)
        request.ctx.logged = True
        request.app.ctx.generations.add(self)
        if prepared.dropped_tokens or prepared.dropped_messages:
            request.ctx.headers["x-dropped-messages"] = str(prepared.dropped_messages)
            request.ctx.headers["x-dropped-tokens"] = str(prepared.dropped_tokens)
        for job in self._jobs:
            self._engine.submit(job)

    def cancel(self) -> None:
        """If anyone is still reading, the answers end as they stand."""
        if len(self._ended) < len(self._jobs):
            for job in self._jobs:
                self._engine.cancel(job)

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when every choice has, or raises the engine's error."""
        while not all(choice.finish for choice in self.choices):
            message = await self._inbox.get()
            if message is None:
                yield self.waiting
                continue
            index, event, pieces = message
            choice = self.choices[index]
            for piece in pieces:
                choice.add(piece)
            token = event if isinstance(event, SampledToken) and event.logprob is not None else None
            if token:
                choice.tokens.append(token)
            if pieces or token:
                yield Delta(index, pieces, token)
            match event:
                case Queued() if index == 0:
                    self.waiting = replace(self.waiting, queue_position=event.position)
                    yield self.waiting
                case PrefillProgress() if index == 0:
                    self.waiting = Waiting(0, event.done, event.total)
                    yield self.waiting
                case Finished():
                    yield self._end(choice, event)

    async def collect(self) -> list[Choice]:
        async for _ in self.updates():
            pass
        return self.choices

    def _job(self, generation_request: GenerationRequest, index: int) -> Job:
        reply = self._replies[index]
        unsent: list[_Message] = []

        def emit(event: Event) -> None:
            if isinstance(event, Finished) and not event.error:
                try:
                    reply.close()
                except Exception as error:  # The last event must go out whatever happens.
                    event = Finished("error", event.usage, explain(error))
            pieces = reply.drain()
            if pieces or not isinstance(event, SampledToken) or event.logprob is not None:
                unsent.append((index, event, pieces))
            if not isinstance(event, SampledToken):
                flush()

        def flush() -> None:
            if unsent:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._receive, unsent.copy())
                unsent.clear()

        sampling = generation_request.sampling
        if index and sampling.seed is not None and sampling.seed != -1:
            sampling = sampling.model_copy(update={"seed": abs(sampling.seed) + index})
        prepared, background = self.prepared, self._request.caller.background
        return Job(
            self.owner,
            prepared.tokens,
            prepared.max_tokens,
            sampling,
            reply,
            emit,
            generation_request.logprobs,
            background,
            flush,
        )

    def _receive(self, messages: list[_Message]) -> None:
        """Runs even when the client has gone, so that cancelled work is counted too."""
        for message in messages:
            self._inbox.put_nowait(message)
        index, event, _ = messages[-1]  # Those before it are tokens.
        self._heard_at = self._loop.time()
        if isinstance(event, PrefillProgress) and not (index or self._ended):
            self.usage.cached_tokens = self._jobs[0].usage.cached_tokens
        if isinstance(event, Finished):
            self._ended.append(event)
            if len(self._ended) == len(self._jobs):
                self._record_usage()

    def _beat(self) -> None:
        """One timer for the whole answer. A timeout on each event would cost more than the event."""
        wait = self._heard_at + limits.HEARTBEAT_SECONDS - self._loop.time()
        if wait <= 0:
            self._inbox.put_nowait(None)
        self._heartbeat = self._loop.call_later(wait if wait > 0 else limits.HEARTBEAT_SECONDS, self._beat)

    def _record_usage(self) -> None:
        self._heartbeat.cancel()
        # The choices share one prompt: it counts once, as the choice that computed it saw it.
        first = max((ended.usage for ended in self._ended), key=lambda usage: usage.prefill_tokens)
        self.usage = replace(
            first,
            completion_tokens=sum(ended.usage.completion_tokens for ended in self._ended),
            answer_seconds=max(ended.usage.answer_seconds for ended in self._ended),
        )
        last = next((ended for ended in self._ended if ended.error), self._ended[-1])
        self._request.app.ctx.generations.discard(self)
        self._request.app.ctx.metrics.observe(self.usage, last.reason)
        self._settle(self.usage)
        log_request(self._request, last.error.code if last.error else last.reason, self.usage)

    def _end(self, choice: Choice, event: Finished) -> Choice:
        if event.error:
            raise event.error
        reply = self._replies[choice.index]
        choice.stop_string, choice.reasoning_tokens = reply.stop_string, reply.reasoning_tokens
        choice.finish = "length" if event.reason == "length" else "tool_calls" if reply.called else "stop"
        return choice
