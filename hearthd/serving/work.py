"""One thing that a caller has asked for, and its share of memory, tokens and calls to models."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Any, Literal, TypeVar

from hearthd import limits
from hearthd.errors import HearthError, too_many
from hearthd.hosting.client import ModelClient
from hearthd.hosting.model import Model
from hearthd.hosting.supervisor import Requester
from hearthd.protocol.messages import Operation
from hearthd.protocol.updates import Usage
from hearthd.serving.caller import AllowedModels, Caller
from hearthd.store.keys import Key
from hearthd.store.ledger import Account, Ledger, accounts_of
from hearthd.store.rules import Limits

T = TypeVar("T")

# Each route declares one. "other" needs nothing but memory for its body.
# "audio" is an app's speech. "voice" is the page's, which goes with an answer that is counted already.
Purpose = Literal[
    "answer", "embedding", "audio", "voice", "read-ahead", "tokenizer", "indexing", "watch", "other"
]
METERED = ("answer", "embedding", "audio")  # What requests-per-minute and max-parallel count.


class InFlight:
    """All the work that has been admitted and not yet released. Work waits here for its share."""

    def __init__(self, on_release: Callable[[Work], None]) -> None:
        self._works: set[Work] = set()
        self._on_release = on_release
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[Work]:
        return iter(list(self._works))

    def add(self, work: Work) -> None:
        self._works.add(work)

    def release(self, work: Work) -> None:
        self._works.remove(work)
        self._on_release(work)
        self.wake()

    def running_for(self, account: Account) -> int:
        return sum(work.running for work in self if account in work.accounts and work.purpose in METERED)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Conditions are tried again in the order in which they began to wait."""
        while not condition():
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class Work:
    """One thing that a caller has asked for. It holds a place in the queue, memory and tokens.

    Only its own methods change it.
    """

    def __init__(
        self,
        caller: Caller,
        purpose: Purpose,
        allowed_models: AllowedModels,
        in_flight: InFlight,
        ledger: Ledger,
    ) -> None:
        self.caller = caller
        self.purpose = purpose
        self.allowed_models = allowed_models
        self.requester = Requester(caller.person.id, caller.key.background or purpose == "read-ahead")
        self.accounts = accounts_of(caller.key.name, caller.person.id)
        self.admitted_at = time.monotonic()
        # What the work has reserved.
        self.places = 1  # In the queue.
        self.running = 1  # Of the caller's max-parallel.
        self.memory = 0
        self.tokens = 0
        self.calls: Counter[str] = Counter()  # Calls that are running in a model, by the model's kind.
        # How the work went.
        self.charged = False
        self.outcome = ""  # How its answer ended, for the log.
        self.usage: Usage | None = None
        self.error: HearthError | None = None  # Why it was aborted.

        self._in_flight = in_flight
        self._ledger = ledger
        self._closed = False
        # The work is released after close(), once these futures have finished.
        self._held_for: set[asyncio.Future[Any]] = set()
        self._on_release: Callable[[], None] | None = None
        self._on_abort: Callable[[], None] | None = None
        self._progress: Callable[[], dict[str, Any]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._held_for)

    def on_abort(self, stop: Callable[[], None]) -> None:
        self._on_abort = stop

    def show_progress(self, progress: Callable[[], dict[str, Any]]) -> None:
        """For the owner's view. The fields must hold no message text."""
        self._progress = progress

    def progress(self) -> dict[str, Any]:
        return self._progress() if self._progress else {}

    def record_outcome(self, outcome: str, usage: Usage | None = None) -> None:
        self.outcome = outcome
        self.usage = usage or self.usage

    async def call(self, model: Model, operation: Operation[T]) -> T:
        """For work that needs the model for this one call."""
        async with model.lease(self.requester) as client:
            return await self.call_leased(model, client, operation)

    async def call_leased(
        self, model: Model, client: ModelClient, operation: Operation[T], call_id: int | None = None
    ) -> T:
        """Each person may have only a few calls in a model, so that nobody can hold up the others."""
        assert self.purpose != "other", "a route that uses a model must declare its purpose"
        at_once = 1 if self.purpose == "read-ahead" else model.supervisor.kind.calls_at_once

        def may_go() -> bool:
            self.raise_if_aborted()
            running = sum(other.calls[model.kind] for other in self._in_flight if self.waits_for(other))
            return running < at_once

        def done(result: asyncio.Future[T]) -> None:
            self.calls[model.kind] -= 1
            self._in_flight.wake()
            if not result.cancelled():
                result.exception()  # Otherwise asyncio logs the error when the caller has left.

        await self._in_flight.until(may_go)
        result = client.call(operation, call_id)
        self.calls[model.kind] += 1
        result.add_done_callback(done)
        self.hold_until(result)
        if operation.runs_model:
            return await result
        # A prompt thread cannot be stopped, so its call counts against the person even if the caller leaves.
        return await asyncio.shield(result)

    def hurried(self, urgent: bool) -> Requester:
        """For speech that someone is waiting for. A background key is never in a hurry."""
        return replace(self.requester, urgent=urgent and not self.requester.background)

    async def wait_for_turn(self, at_once: int) -> None:
        """Waits until fewer than `at_once` of the person's earlier works of this purpose are in flight."""

        def may_go() -> bool:
            self.raise_if_aborted()
            alike = [
                other
                for other in self._in_flight
                if other.purpose == self.purpose and self.same_person(other)
            ]
            ahead = sum(other.admitted_at < self.admitted_at for other in alike)
            return ahead < at_once

        await self._in_flight.until(may_go)

    def hold_until(self, future: asyncio.Future[Any]) -> None:
        """Keeps the work's reservations until `future` is done, even if the caller has left."""
        self._held_for.add(future)
        future.add_done_callback(self._finished)

    def close(self, on_release: Callable[[], None] | None = None) -> None:
        self._on_release = on_release
        self._closed = True
        self._release_if_done()

    def abort(self, error: HearthError) -> None:
        self.error = error
        if self._on_abort:
            self._on_abort()
        self._in_flight.wake()

    def raise_if_aborted(self) -> None:
        if self.error:
            raise self.error.copy()

    def same_person(self, other: Work) -> bool:
        return other.caller.person.id == self.caller.person.id

    def waits_for(self, other: Work) -> bool:
        """Nobody waits for another person, and nothing else waits for reading ahead."""
        return self.same_person(other) and (other.purpose != "read-ahead" or self.purpose == "read-ahead")

    def limits(self) -> Iterator[tuple[Account, Key | Limits, str]]:
        """The key's limits and then the person's, each with its account and its name for messages."""
        key_account, person_account = self.accounts
        yield key_account, self.caller.key, "This key"
        yield person_account, self.caller.person.rules, self.caller.person.name

    def check_tokens(self) -> None:
        self.raise_if_aborted()
        ledger = self._ledger
        for account, quota, who in self.limits():
            used = ledger.tokens_today(account)
            # Unsent drafts count against more reading ahead, and nothing else.
            if self.purpose == "read-ahead":
                used += ledger.read_ahead_today(account)
            if quota.tokens_per_day and used >= quota.tokens_per_day:
                midnight = datetime.combine(date.today() + timedelta(1), datetime.min.time())
                message = (
                    f"{who} has used today's {quota.tokens_per_day} tokens. The count resets at midnight."
                )
                raise too_many(message, "tokens_per_day", midnight.timestamp() - time.time())

    async def reserve_memory(self, size: int) -> None:
        """While memory is short, waits for this person's earlier work. A small amount never waits."""

        def may_go() -> bool:
            holders = [other for other in self._in_flight if other.memory]
            earlier = (other for other in holders if other.admitted_at < self.admitted_at)
            fits = sum(other.memory for other in holders) + size <= limits.BODIES_BYTES
            return fits or not any(map(self.waits_for, earlier))

        if size > limits.SMALL_BODY_BYTES:
            await self._in_flight.until(may_go)
            self.memory += size

    def shrink_memory_to(self, size: int) -> None:
        """Shrinks the reservation, once the real size is known."""
        if size < self.memory:
            self.memory = size if size > limits.SMALL_BODY_BYTES else 0
            self._in_flight.wake()

    async def reserve_tokens(self, most: int) -> None:
        """Waits while other work could use up the day's tokens, so at most one request can exceed them."""

        def promised(account: Account) -> int:
            others = (
                other for other in self._in_flight if account in other.accounts and self.waits_for(other)
            )
            return self._ledger.tokens_today(account) + sum(other.tokens for other in others)

        def may_go() -> bool:
            self.check_tokens()
            for account, quota, _ in self.limits():
                if quota.tokens_per_day and promised(account) >= quota.tokens_per_day:
                    return False
            return True

        await self._in_flight.until(may_go)
        self.tokens = most

    def shrink_tokens_to(self, most: int) -> None:
        self.tokens = most
        self._in_flight.wake()

    def take_places(self, choices: int) -> int:
        """Returns how many of a request's choices may run at once."""
        free = [
            quota.max_parallel - self._in_flight.running_for(account) + self.running
            for account, quota, _ in self.limits()
            if quota.max_parallel
        ]
        self.places = choices
        self.running = max(1, min([choices, *free]))
        return self.running

    def charge(self, usage: Usage) -> None:
        if self.purpose == "read-ahead":  # The answer that follows is charged for the whole prompt.
            self._ledger.record_read_ahead(self.caller.key, usage.prefill_tokens)
        else:
            self._ledger.record(self.caller.key, usage, requests=int(not self.charged))
        self.charged = True
        self.shrink_tokens_to(0)

    def _finished(self, future: asyncio.Future[Any]) -> None:
        self._held_for.remove(future)
        self._release_if_done()

    def _release_if_done(self) -> None:
        if not self._closed or self._held_for:
            return
        self._in_flight.release(self)
        if self._on_release:
            self._on_release()
        # These callbacks hold the request, which may be large.
        self._on_release = None
        self._on_abort = None
        self._progress = None
