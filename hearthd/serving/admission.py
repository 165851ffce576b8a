"""Decides whether a request may start. Every request with a caller comes here once, before its body is read.

It gets a ticket, which holds all that the request has reserved: a place, memory, and tokens of the day's
allowance. What it really used is charged as its work ends, and the rest is freed with the ticket.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, timedelta
from typing import Any, Literal

from hearthd import limits
from hearthd.errors import HearthError, busy, key_ended
from hearthd.hosting.host import ModelHost
from hearthd.ops.heap import Collector
from hearthd.protocol.updates import Usage
from hearthd.serving.caller import Caller
from hearthd.store.directory import Directory
from hearthd.store.keys import Key
from hearthd.store.ledger import Account, Ledger, accounts_of
from hearthd.store.rules import Limits

# What a route does, as its `ctx_work` declares. "other" needs nothing but memory for its body.
Work = Literal["answer", "embedding", "read-ahead", "tokenizer", "watch", "other"]

_METERED = ("answer", "embedding")  # What requests-per-minute and max-parallel count.
_SPENDING = (*_METERED, "read-ahead")
_USING_A_MODEL = (*_SPENDING, "tokenizer")
_MINUTE = 60.0
_WATCH_SECONDS = 0.5


def too_many(message: str, code: str, seconds: float) -> HearthError:
    return HearthError(message, status=429, code=code, retry_after=max(1, math.ceil(seconds)))


def wait_for_place(recent: deque[float], limit: int) -> float:
    """The seconds until the last minute has room for another event."""
    now = time.monotonic()
    while recent and recent[0] <= now - _MINUTE:
        recent.popleft()
    return recent[-limit] + _MINUTE - now if len(recent) >= limit else 0.0


class Admission:
    def __init__(self, models: ModelHost, directory: Directory, ledger: Ledger) -> None:
        self.ledger = ledger
        self.tickets: set[Ticket] = set()
        self.recent: defaultdict[Account, deque[float]] = defaultdict(deque)
        self.collector = Collector()
        self._models = models
        self._directory = directory
        self._freed = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def admit(self, caller: Caller, work: Work) -> Ticket:
        ticket, rules = Ticket(self, caller, work), caller.person.rules
        if work in _USING_A_MODEL and not rules.within_hours(datetime.now()):
            message = f"The server's owner has set your hours: {', '.join(rules.hours)}. Come back then."
            raise HearthError(message, status=403, code="outside_hours")
        if work in _SPENDING:
            ticket.check_tokens()
        if work in _METERED:
            self._check_rate(ticket)
        alike = [each for each in self.tickets if each.work == work]
        # One person's flood must not shut out another who has nothing in the queue.
        if sum(each.places for each in alike) >= self._places(work) and any(
            each.caller.owner == caller.owner for each in alike
        ):
            raise busy()
        for account, _, _ in ticket.limits() if work in _METERED else ():
            self.recent[account].append(ticket.admitted_at)
            wait_for_place(self.recent[account], 1)  # Forgets the old ones.
        self.tickets.add(ticket)
        if work != "other" and (self._watcher is None or self._watcher.done()):
            self._watcher = asyncio.create_task(self._watch_keys())
        return ticket

    def holders(self, account: Account) -> list[Ticket]:
        return [each for each in self.tickets if account in each.accounts and each.work in _SPENDING]

    def places_held(self, account: Account) -> int:
        return sum(each.running for each in self.holders(account) if each.work in _METERED)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._freed.wait()

    def wake(self) -> None:
        self._freed.set()
        self._freed = asyncio.Event()

    def _check_rate(self, ticket: Ticket) -> None:
        for account, own, who in ticket.limits():
            if own.max_parallel and self.places_held(account) >= own.max_parallel:
                raise too_many(
                    f"{who} may run {own.max_parallel} at once. Wait for a request to end.", "max_parallel", 1
                )
            if own.requests_per_minute and (
                wait := wait_for_place(self.recent[account], own.requests_per_minute)
            ):
                message = f"{who} may make {own.requests_per_minute} requests a minute. Wait a little."
                raise too_many(message, "requests_per_minute", wait)

    def _places(self, work: Work) -> float:
        if work == "answer":
            loaded = [
                each
                for each in self._models.roster.resources.models
                if each.has_memory and each.spec.file.kind == "chat"
            ]
            return (
                max(1, sum(each.plan.parallel for each in loaded if each.plan)) + self._models.settings.queue
            )
        return math.inf if work == "other" else limits.SMALL_REQUESTS

    def check_keys(self, tickets: Iterable[Ticket]) -> None:
        """Ends those whose key has been revoked, has expired or is now another person's."""
        for ticket in [each for each in tickets if not (each.error or each.caller.by_address)]:
            key = self._directory.keys.get(ticket.caller.key.hash)
            if not key or key.revoked or key.expired or key.person != ticket.caller.owner:
                ticket.end(key_ended(expired=bool(key and key.expired and not key.revoked)))

    async def _watch_keys(self) -> None:
        """It runs only while there is work."""
        while any(each.work != "other" for each in self.tickets):
            await asyncio.sleep(_WATCH_SECONDS)
            await self._directory.refresh()
            self.check_keys(self.tickets)


class Ticket:
    def __init__(self, admission: Admission, caller: Caller, work: Work) -> None:
        self._admission = admission
        self._holds = 1
        self._charged = False
        self.caller = caller
        self.work = work
        self.accounts = accounts_of(caller.key.name, caller.owner)
        self.admitted_at = time.monotonic()
        self.places = self.running = 1  # In the queue, and of the caller's max-parallel.
        self.memory = self.tokens = 0
        self.error: HearthError | None = None  # Why its work must end.
        self.on_end: Callable[[], None] = lambda: None
        self.describe: Callable[[], dict[str, Any]] = dict  # For the owner's view. No message text.

    def limits(self) -> Iterator[tuple[Account, Key | Limits, str]]:
        yield self.accounts[0], self.caller.key, "This key"
        yield self.accounts[1], self.caller.person.rules, self.caller.person.name

    def raise_if_ended(self) -> None:
        if self.error:
            raise self.error.copy()

    def check_tokens(self) -> None:
        self.raise_if_ended()
        ledger = self._admission.ledger
        for account, own, who in self.limits():
            used = ledger.tokens_today(account)
            if self.work == "read-ahead":  # It is bounded too, but never costs anyone their answer.
                used += ledger.read_ahead_today(account)
            if own.tokens_per_day and used >= own.tokens_per_day:
                midnight = datetime.combine(date.today() + timedelta(1), datetime.min.time())
                message = f"{who} has used today's {own.tokens_per_day} tokens. The count resets at midnight."
                raise too_many(message, "tokens_per_day", midnight.timestamp() - time.time())

    async def reserve_memory(self, size: int) -> None:
        """While memory is short, waits for this person's earlier requests. A small one never waits."""

        def has_room() -> bool:
            holders = [each for each in self._admission.tickets if each.memory]
            earlier = (each for each in holders if each.admitted_at < self.admitted_at)
            fits = sum(each.memory for each in holders) + size <= limits.BODIES_BYTES
            return fits or all(each.caller.owner != self.caller.owner for each in earlier)

        if size > limits.SMALL_BODY_BYTES:
            await self._admission.until(has_room)
            self.memory += size

    def keep_memory(self, size: int) -> None:
        """Once a body's real size is known."""
        if size < self.memory:
            self.memory = size if size > limits.SMALL_BODY_BYTES else 0
            self._admission.wake()

    async def reserve_tokens(self, most: int) -> None:
        """Waits while the caller's other work could still use up the day's tokens.

        So one request goes over.
        """

        def has_room() -> bool:
            self.check_tokens()
            return all(
                self._admission.ledger.tokens_today(account)
                + sum(each.tokens for each in self._admission.holders(account))
                < own.tokens_per_day
                for account, own, _ in self.limits()
                if own.tokens_per_day
            )

        await self._admission.until(has_room)
        self.tokens = most

    def keep_tokens(self, most: int) -> None:
        self.tokens = most
        self._admission.wake()

    def take_places(self, choices: int) -> int:
        """Returns how many of a request's choices may run at once."""
        free = [
            own.max_parallel - self._admission.places_held(account) + self.running
            for account, own, _ in self.limits()
            if own.max_parallel
        ]
        self.places, self.running = choices, max(1, min([choices, *free]))
        return self.running

    def charge(self, usage: Usage) -> None:
        if self.work == "read-ahead":  # The answer that follows is charged for the whole prompt.
            self._admission.ledger.record_read_ahead(self.caller.key, usage.prefill_tokens)
        else:
            self._admission.ledger.record(self.caller.key, usage, requests=int(not self._charged))
        self._charged = True
        self.keep_tokens(0)

    def end(self, error: HearthError) -> None:
        self.error = error
        self.on_end()
        self._admission.wake()

    def hold(self) -> None:
        """For work that may outlast the request. Each hold needs a release."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if self._holds:
            return
        self._admission.tickets.discard(self)
        if self.memory:
            self._admission.collector.collect_soon()
        self.on_end, self.describe = lambda: None, dict  # They hold the request, and so its body.
        for account in self.accounts if self.work in _METERED and not self._charged else ():
            if self.admitted_at in (recent := self._admission.recent[account]):
                recent.remove(self.admitted_at)  # A refused request does not count.
        self._admission.wake()
