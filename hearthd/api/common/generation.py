"""The one path from a request to the engine and back. Every dialect reads the same updates."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from hearthd import limits
from hearthd.api.common.attachments import with_usable_attachments
from hearthd.api.common.fields import Json
from hearthd.errors import HearthError
from hearthd.hosting.client import ModelClient
from hearthd.hosting.model import Model
from hearthd.hosting.supervisor import Tenant
from hearthd.http.access_log import log_request
from hearthd.http.context import Request
from hearthd.http.model_calls import call_in_turn, call_model
from hearthd.protocol.messages import Cancel, CountTokens, Prepare, Prepared, Render, Start
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.updates import (
    CallArguments,
    CallStart,
    ChoiceUpdate,
    Finished,
    Logprob,
    Piece,
    PrefillProgress,
    Queued,
    Reasoning,
    Text,
    Usage,
)
from hearthd.serving.fixed_prompt import under_system_prompt


@dataclass(frozen=True, slots=True)
class Waiting:
    """Where the request stands. Also the heartbeat: it is repeated whenever all is quiet."""

    queue_position: int = 0  # 0 once it has left the queue.
    prompt_done: int = 0
    prompt_total: int = 0
    loading: bool = False  # Its model is being loaded, or is waiting for room.


@dataclass(frozen=True, slots=True)
class Delta:
    choice: int
    pieces: list[Piece]
    token: Logprob | None  # Only when logprobs were asked for.

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Text))

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces if isinstance(piece, Reasoning))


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


class ActiveGenerations(set["Generation"]):
    """Those that are in an engine now."""


@contextlib.asynccontextmanager
async def generate(
    request: Request, model: Model, wanted: GenerationRequest, *, stream: bool, scope: str = ""
) -> AsyncIterator[Generation]:
    """Refusals are raised on entry, unless a stream's model is slow to load. Leaving stops the work."""
    wanted = _for_caller(request, model, wanted)
    async with contextlib.AsyncExitStack() as held:
        generation = Generation(request, model, wanted, scope or request.caller.owner, held)
        try:
            await generation.wait_for_start(limits.SILENT_LOAD_SECONDS if stream else None)
            yield generation
        finally:
            await generation.leave()


async def count_tokens(request: Request, model: Model, wanted: GenerationRequest) -> int:
    """The length of the prompt that `generate` would build, even if that would not fit."""
    return await call_model(
        request, model, CountTokens(_bounded(request, model, wanted), request.caller.owner)
    )


async def render_prompt(request: Request, model: Model, wanted: GenerationRequest) -> str:
    return await call_model(request, model, Render(_bounded(request, model, wanted), request.caller.owner))


def _bounded(request: Request, model: Model, wanted: GenerationRequest) -> GenerationRequest:
    """For work that no context limits."""
    if sum(len(message.content) for message in wanted.messages) > limits.TOKENIZE_CHARACTERS:
        raise HearthError(f"At most {limits.TOKENIZE_CHARACTERS} characters are counted at once. Send less.")
    return _for_caller(request, model, wanted)


def _for_caller(request: Request, model: Model, wanted: GenerationRequest) -> GenerationRequest:
    wanted = with_usable_attachments(request, model, wanted)
    if fixed := request.caller.person.rules.system_prompt:
        wanted = under_system_prompt(wanted, fixed)
    return model.fill_in(wanted)


def chat_model(request: Request, data: Json) -> Model:
    return request.allowed.choose(data.get("model") or request.args.get("model"), "chat")


def trims(request: Request, truncation: str | None) -> bool:
    """Whether to drop old turns: as the request says, or else as the server is set."""
    return truncation == "auto" if truncation else request.models.settings.overflow == "trim"


class Generation:
    def __init__(
        self,
        request: Request,
        model: Model,
        wanted: GenerationRequest,
        scope: str,
        held: contextlib.AsyncExitStack,
    ) -> None:
        self._request = request
        self._ticket = request.ticket
        self.tokens = 0  # Of the longest answer so far.
        self._client: ModelClient | None = None
        self._call_id = 0
        self._loop = asyncio.get_running_loop()
        # Unbounded, so the engine never waits for a client. It cannot outgrow max_tokens.
        self._inbox: asyncio.Queue[ChoiceUpdate | None] = asyncio.Queue()
        self._endings: list[Finished] = []
        self._accepted = False  # From then on it writes the request's log line itself.
        self._heard_at = 0.0
        self._heartbeat: asyncio.TimerHandle | None = None  # From when the engine has the request.
        self.owner, self.key = request.caller.owner, request.caller.key
        self.model = model
        self.prepared = Prepared(0, 0, 0)
        self.choices = [Choice(index) for index in range(wanted.n)]
        self.waiting = Waiting(loading=True)
        self.usage = Usage()  # Complete once every choice has ended.
        self.load_seconds = 0.0
        self._at_once = self._ticket.take_places(wanted.n)
        self._ticket.on_end, self._ticket.describe = self.cancel, self._describe
        self._starting = asyncio.create_task(self._start(wanted, scope, held))

    @property
    def ended(self) -> bool:
        return len(self._endings) == len(self.choices)

    async def wait_for_start(self, patience: float | None) -> None:
        """`patience` covers only the wait for the model. Preparing the request is always waited for."""
        await asyncio.wait([self._starting], timeout=patience)
        if self._client:
            await asyncio.wait([self._starting])
        self._ticket.raise_if_ended()
        if self._starting.done():
            self._starting.result()
        self._request.ctx.logged = self._accepted = True

    def cancel(self) -> None:
        """If anyone is still reading, the answers end as they stand."""
        if self._heartbeat is None:
            self._starting.cancel()
        if self._client and not self.ended:
            self._client.send(Cancel(self._call_id))

    async def leave(self) -> None:
        self.cancel()
        if self._heartbeat is None:
            self._ticket.keep_tokens(0)
            [outcome] = await asyncio.gather(self._starting, return_exceptions=True)
            if self._accepted:
                log_request(self._request, outcome.code if isinstance(outcome, HearthError) else "cancelled")

    async def _start(self, wanted: GenerationRequest, scope: str, held: contextlib.AsyncExitStack) -> None:
        request, model, ticket = self._request, self.model, self._ticket
        background = request.caller.key.background or wanted.read_ahead
        # First, so that a caller who is over the limit cannot make another model leave.
        await ticket.reserve_tokens(wanted.n * model.context)
        asked_at = self._loop.time()
        client = self._client = await held.enter_async_context(model.lease(Tenant(self.owner, background)))
        self._call_id, self.load_seconds = client.new_id(), self._loop.time() - asked_at
        prepared = self.prepared = await call_in_turn(request, client, Prepare(wanted, scope), self._call_id)
        ticket.keep_tokens(prepared.prompt_tokens + wanted.n * prepared.max_tokens)
        ticket.hold()  # Until the engine has said what it used, which comes after a cancel.
        self.waiting = Waiting(prompt_total=prepared.prompt_tokens)
        self.usage.prompt_tokens = prepared.prompt_tokens
        self._heard_at = self._loop.time()
        self._heartbeat = self._loop.call_later(limits.HEARTBEAT_SECONDS, self._beat)
        request.app.ctx.state(ActiveGenerations).add(self)
        if prepared.dropped_tokens or prepared.dropped_messages:
            request.ctx.headers["x-dropped-messages"] = str(prepared.dropped_messages)
            request.ctx.headers["x-dropped-tokens"] = str(prepared.dropped_tokens)
        client.start(Start(self._call_id, self.owner, background, self._at_once), wanted.n, self._receive)

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when every choice has, or raises the engine's error."""
        while not self._starting.done():
            yield self.waiting
            await asyncio.wait([self._starting], timeout=limits.HEARTBEAT_SECONDS)
        self._ticket.raise_if_ended()
        if self._starting.cancelled():
            for choice in self.choices:
                yield _ended(choice, Finished("cancelled", self.usage))
            return
        self._starting.result()
        while not all(choice.finish for choice in self.choices):
            update = await self._inbox.get()
            if update is None:
                yield self.waiting
                continue
            choice, event = self.choices[update.index], update.event
            for piece in update.pieces:
                choice.add(piece)
            token = event if isinstance(event, Logprob) else None
            if update.pieces or token:
                yield Delta(update.index, update.pieces, token)
            match event:
                case Queued() if update.index == 0:
                    self.waiting = replace(self.waiting, queue_position=event.position)
                    yield self.waiting
                case PrefillProgress() if update.index == 0:
                    self.waiting = Waiting(0, event.done, event.total)
                    yield self.waiting
                case Finished():
                    self._ticket.raise_if_ended()
                    yield _ended(choice, event)

    async def collect(self, on_token: Callable[[int, Logprob], None] | None = None) -> list[Choice]:
        """`on_token` gets each choice's logprobs as they come.

        Writing them all at the end would take seconds.
        """
        async for update in self.updates():
            if on_token and isinstance(update, Delta) and update.token:
                on_token(update.choice, update.token)
        return self.choices

    def _receive(self, update: ChoiceUpdate) -> None:
        """Runs even when the client has gone, so that cancelled work is counted too."""
        self._inbox.put_nowait(update)
        self._heard_at, self.tokens = self._loop.time(), max(self.tokens, update.usage.completion_tokens)
        if isinstance(update.event, PrefillProgress) and not (update.index or self._endings):
            self.usage.cached_tokens = update.usage.cached_tokens
        if isinstance(update.event, Finished):
            self._endings.append(update.event)
            if self.ended:
                self._record_usage()

    def _describe(self) -> Json:
        return {"model": self.model.name, "tokens": self.tokens, **asdict(self.waiting)}

    def _beat(self) -> None:
        """One timer for the whole answer. A timeout on each event would cost more than the event."""
        wait = self._heard_at + limits.HEARTBEAT_SECONDS - self._loop.time()
        if wait <= 0:
            self._inbox.put_nowait(None)
        self._heartbeat = self._loop.call_later(wait if wait > 0 else limits.HEARTBEAT_SECONDS, self._beat)

    def _record_usage(self) -> None:
        assert self._heartbeat
        self._heartbeat.cancel()
        # The choices share one prompt: it counts once, as the choice that computed it saw it.
        first = max((ended.usage for ended in self._endings), key=lambda usage: usage.prefill_tokens)
        self.usage = replace(
            first,
            prompt_tokens=self.prepared.prompt_tokens,
            completion_tokens=sum(ended.usage.completion_tokens for ended in self._endings),
            answer_seconds=max(ended.usage.answer_seconds for ended in self._endings),
        )
        last = next((ended for ended in self._endings if ended.error), self._endings[-1])
        self._request.app.ctx.state(ActiveGenerations).discard(self)
        if self._ticket.work != "read-ahead":
            self._request.app.ctx.metrics.observe(self.usage, last.reason)
        self._ticket.charge(self.usage)
        self._ticket.release()
        log_request(self._request, last.error.code if last.error else last.reason, self.usage)


def _ended(choice: Choice, event: Finished) -> Choice:
    if event.error:
        raise event.error
    choice.stop_string, choice.reasoning_tokens = event.stop_string, event.reasoning_tokens
    choice.finish = "length" if event.reason == "length" else "tool_calls" if event.called else "stop"
    return choice
