"""One request while its model answers it. Every dialect reads the same updates."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from hearthd import limits
from hearthd.errors import HearthError, for_the_user
from hearthd.hosting.client import ModelClient
from hearthd.hosting.model import Model
from hearthd.ops.metrics import Metrics
from hearthd.protocol.messages import Cancel, EndReasoning, Prepare, Prepared, Start
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.updates import (
    Choice,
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
from hearthd.serving.work import Work


@dataclass(frozen=True, slots=True)
class Waiting:
    """Where the request stands. Also the heartbeat: it is repeated whenever all is quiet."""

    queue_position: int = 0  # 0 once it has left the queue.
    prompt_done: int = 0
    prompt_total: int = 0
    loading: bool = False  # Its model is being loaded, or is waiting for memory.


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


StreamItem = Waiting | Delta | Choice  # A Choice comes once, when it has ended.


class Generation:
    """A request's life: waiting for its token quota and its model, preparing its prompt, running, ended."""

    def __init__(
        self, work: Work, model: Model, request: GenerationRequest, scope: str, metrics: Metrics
    ) -> None:
        self._work = work
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._client: ModelClient | None = None
        self._call_id = 0
        self._started = asyncio.Event()  # Set when it is running or has ended.
        # Unbounded, so the engine never waits for a reader. max_tokens limits it. None is a heartbeat.
        self._inbox: asyncio.Queue[ChoiceUpdate | None] = asyncio.Queue()
        self._unfinished = {index: Usage() for index in range(request.n)}  # What each choice has used so far.
        self._endings: list[Finished] = []
        self._refusal: HearthError | None = None
        self._heard_at = self._loop.time()
        self._heartbeat = self._loop.call_later(limits.HEARTBEAT_SECONDS, self._beat)
        self.state: Literal["waiting", "preparing", "running", "ended"] = "waiting"
        self.model = model
        self.prepared = Prepared(0, 0, 0)
        self.choices = [Choice(index) for index in range(request.n)]
        self.waiting = Waiting(loading=True)
        self.tokens = 0  # Of the longest answer so far.
        self.usage = Usage()  # Complete once every choice has ended.
        self.load_seconds = 0.0
        work.on_abort(self.cancel)
        work.show_progress(self._describe)
        self._task = asyncio.create_task(self._run(request, scope, work.take_places(request.n)))
        self._task.add_done_callback(self._end_the_rest)
        work.hold_until(self._task)  # The engine says what was used even after a cancel.

    @property
    def rate(self) -> float:
        """Tokens a second, after each choice's first."""
        later_tokens = max(0, self.usage.completion_tokens - len(self.choices))
        return round(later_tokens / max(self.usage.answer_seconds, 1e-3), 2)

    async def wait_for_start(self, patience: float | None) -> None:
        """`patience` limits only the seconds in the waiting state. Preparing is always waited out."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._started.wait()
        if self.state == "preparing":
            await self._started.wait()
        self._work.raise_if_aborted()
        if self._refusal:
            raise self._refusal

    def cancel(self) -> None:
        """If anyone is still reading, the answers end as they stand."""
        if self.state in ("waiting", "preparing"):
            self._task.cancel()
        if self._client and self.state != "ended":
            self._client.send(Cancel(self._call_id))

    def end_reasoning(self) -> None:
        if self._client and self.state == "running":
            self._client.send(EndReasoning(self._call_id))

    async def updates(self) -> AsyncIterator[StreamItem]:
        """Ends when every choice has, or raises the engine's error."""
        if not self._started.is_set():
            yield self.waiting
        while not all(choice.finish for choice in self.choices):
            update = await self._inbox.get()
            if update is None:
                yield self.waiting
                continue
            choice = self.choices[update.index]
            event = update.event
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
                    self._work.raise_if_aborted()
                    yield _ended(choice, event)

    async def collect(self, on_token: Callable[[int, Logprob], None] | None = None) -> list[Choice]:
        """`on_token` gets each choice's logprobs as they come, since writing all at the end takes seconds."""
        async for update in self.updates():
            if on_token and isinstance(update, Delta) and update.token:
                on_token(update.choice, update.token)
        return self.choices

    async def _run(self, request: GenerationRequest, scope: str, at_once: int) -> None:
        work = self._work
        model = self.model
        requester = work.requester
        # First, so that a caller who is over the limit cannot make another model leave.
        await work.reserve_tokens(request.n * model.context)
        asked_at = self._loop.time()
        async with model.lease(requester) as client:
            self.state = "preparing"
            self.load_seconds = self._loop.time() - asked_at
            self._client = client
            self._call_id = client.new_id()
            prepared = await work.call_leased(model, client, Prepare(request, scope), self._call_id)
            self.prepared = prepared
            work.shrink_tokens_to(prepared.prompt_tokens + request.n * prepared.max_tokens)
            self.state = "running"
            self.waiting = Waiting(prompt_total=prepared.prompt_tokens)
            self.usage.prompt_tokens = prepared.prompt_tokens
            self._started.set()
            start = Start(requester.person_id, requester.background, at_once)
            await client.call(start, self._call_id, self._receive)

    def _end_the_rest(self, task: asyncio.Task[None]) -> None:
        """Ends the choices that the engine did not: they never reached it, or its process has died."""
        failure = None if task.cancelled() else task.exception()
        error = for_the_user(failure) if failure else None
        if self.state in ("waiting", "preparing"):
            self._refusal = error
            self.cancel()  # The model's process holds a request until it has run or is cancelled.
        for index, usage in list(self._unfinished.items()):
            finished = Finished("error" if error else "cancelled", usage, error)
            self._receive(ChoiceUpdate(self._call_id, index, finished, [], usage))

    def _receive(self, update: ChoiceUpdate) -> None:
        """Runs even when the reader has gone, so that cancelled work is counted too."""
        self._inbox.put_nowait(update)
        self._heard_at = self._loop.time()
        self.tokens = max(self.tokens, update.usage.completion_tokens)
        self._unfinished[update.index] = update.usage
        if isinstance(update.event, PrefillProgress) and update.index == 0 and not self._endings:
            self.usage.cached_tokens = update.usage.cached_tokens
        if isinstance(update.event, Finished):
            self._endings.append(update.event)
            del self._unfinished[update.index]
            if not self._unfinished:
                self._end()

    def _end(self) -> None:
        work = self._work
        was_running = self.state == "running"
        self.state = "ended"
        self._heartbeat.cancel()
        self._started.set()
        ending = next((ended for ended in self._endings if ended.error), self._endings[-1])
        outcome = ending.error.code if ending.error else ending.reason
        if not was_running:
            work.record_outcome(outcome)
            work.shrink_tokens_to(0)
            return
        # The choices share one prompt, so its usage comes from the choice that computed it.
        prompt_usage = max((ended.usage for ended in self._endings), key=lambda usage: usage.prefill_tokens)
        self.usage = replace(
            prompt_usage,
            prompt_tokens=self.prepared.prompt_tokens,
            completion_tokens=sum(ended.usage.completion_tokens for ended in self._endings),
            answer_seconds=max(ended.usage.answer_seconds for ended in self._endings),
        )
        if work.purpose != "read-ahead":
            self._metrics.observe(self.usage, ending.reason)
        work.record_outcome(outcome, self.usage)
        work.charge(self.usage)

    def _describe(self) -> dict[str, Any]:
        return {"model": self.model.name, "tokens": self.tokens, **asdict(self.waiting)}

    def _beat(self) -> None:
        """One timer for the whole answer. A timeout on each event would cost more than the event."""
        wait = self._heard_at + limits.HEARTBEAT_SECONDS - self._loop.time()
        if wait <= 0:
            self._inbox.put_nowait(None)
            wait = limits.HEARTBEAT_SECONDS
        self._heartbeat = self._loop.call_later(wait, self._beat)


def _ended(choice: Choice, event: Finished) -> Choice:
    if event.error:
        raise event.error
    choice.stop_string = event.stop_string
    choice.reasoning_tokens = event.reasoning_tokens
    if event.reason == "length":
        choice.finish = "length"
    elif event.called:
        choice.finish = "tool_calls"
    else:
        choice.finish = "stop"
    return choice
