"""Decides whether a caller's work may start, and keeps account of what it has reserved."""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Any, Literal

from hearthd import limits
from hearthd.errors import HearthError, busy, too_many
from hearthd.hosting.host import ModelHost
from hearthd.hosting.supervisor import Requester
from hearthd.ops.heap import Collector
from hearthd.ops.metrics import Metrics
from hearthd.protocol.updates import Usage
from hearthd.serving.caller import AllowedModels, Caller
from hearthd.serving.documents import DocumentReader
from hearthd.serving.libraries import Libraries
from hearthd.store.key_cache import KeyCache
from hearthd.store.keys import Key
from hearthd.store.ledger import Account, Ledger, accounts_of
from hearthd.store.rules import Limits

# A route declares this as its purpose. "other" needs nothing but memory for its body.
# "audio" is an app's speech, and "voice" the page's, which goes with an answer that is counted already.
Purpose = Literal["answer", "embedding", "audio", "voice", "read-ahead", "tokenizer", "watch", "other"]

_METERED = ("answer", "embedding", "audio")  # What requests-per-minute and max-parallel count.
_SPENDING = (*_METERED, "voice", "read-ahead")
_USING_A_MODEL = (*_SPENDING, "tokenizer")
_MINUTE = 60.0
_WATCH_SECONDS = 0.5


def rate_limit_wait(recent: deque[float], limit: int) -> float:
    """The seconds until the last minute has fewer than `limit` events. It forgets older ones."""
    now = time.monotonic()
    while recent and recent[0] <= now - _MINUTE:
        recent.popleft()
    return recent[-limit] + _MINUTE - now if len(recent) >= limit else 0.0


class Admission:
    def __init__(
        self, host: ModelHost, key_cache: KeyCache, ledger: Ledger, metrics: Metrics, libraries: Libraries
    ) -> None:
        self.libraries = libraries
        self.host = host
        self.ledger = ledger
        self.metrics = metrics
        self.documents = DocumentReader()
        self.in_flight: set[Work] = set()
        self.calls: dict[asyncio.Future[Any], tuple[Work, str]] = {}  # In models, each with its model's kind.
        self._key_cache = key_cache
        self._recent: defaultdict[Account, deque[float]] = defaultdict(deque)
        self._collector = Collector()
        self._freed = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def admit(self, caller: Caller, purpose: Purpose) -> Work:
        """Raises unless the caller's rules and limits allow it. The work must be closed."""
        work, rules = Work(self, caller, purpose), caller.person.rules
        if purpose in _USING_A_MODEL and not rules.within_hours(datetime.now()):
            message = f"The server's owner has set your hours: {', '.join(rules.hours)}. Come back then."
            raise HearthError(message, status=403, code="outside_hours")
        if purpose in _SPENDING:
            work.check_tokens()
        if purpose in _METERED:
            self._check_rate(work)
        alike = [each for each in self.in_flight if each.purpose == purpose]
        # One person's flood must not shut out another who has nothing in the queue.
        if sum(each.slots for each in alike) >= self._slots(purpose) and any(map(work.same_person, alike)):
            raise busy()
        for account in work.accounts if purpose in _METERED else ():
            rate_limit_wait(self._recent[account], 1)
            self._recent[account].append(work.admitted_at)
        self.in_flight.add(work)
        if purpose != "other" and (self._watcher is None or self._watcher.done()):
            self._watcher = asyncio.create_task(self._watch_keys())
        return work

    def release(self, work: Work) -> None:
        self.in_flight.remove(work)
        if work.memory:
            self._collector.collect_soon(work.memory)
        for account in work.accounts if work.purpose in _METERED and not work.charged else ():
            if work.admitted_at in (recent := self._recent[account]):
                recent.remove(work.admitted_at)  # A refused request does not count.
        self.wake()

    def running_for(self, account: Account) -> int:
        return sum(
            each.running for each in self.in_flight if account in each.accounts and each.purpose in _METERED
        )

    async def until(self, condition: Callable[[], bool]) -> None:
        """Every wait for a caller's share is here. Conditions are tried again in the order that they came."""
        while not condition():
            await self._freed.wait()

    def wake(self) -> None:
        self._freed.set()
        self._freed = asyncio.Event()

    def check_keys(self, works: Iterable[Work]) -> None:
        """Aborts those whose key has been revoked, has expired or is now another person's."""
        for work in [each for each in works if not (each.error or each.caller.by_address)]:
            key = self._key_cache.keys.get(work.caller.key.hash)
            if not key or key.revoked or key.expired or key.person != work.caller.person.id:
                work.abort(self._key_cache.refusal_of(key))

    def _check_rate(self, work: Work) -> None:
        for account, own, who in work.limits():
            if own.max_parallel and self.running_for(account) >= own.max_parallel:
                message = f"{who} may run {own.max_parallel} at once. Wait for a request to end."
                raise too_many(message, "max_parallel", 1)
            if own.requests_per_minute and (
                wait := rate_limit_wait(self._recent[account], own.requests_per_minute)
            ):
                message = f"{who} may make {own.requests_per_minute} requests a minute. Wait a little."
                raise too_many(message, "requests_per_minute", wait)

    def _slots(self, purpose: Purpose) -> float:
        if purpose != "answer":
            return math.inf if purpose == "other" else limits.SMALL_REQUESTS
        loaded = [each.granted for each in self.host.supervisors if each.granted and each.kind.generates]
        return max(1, sum(plan.parallel for plan in loaded)) + self.host.settings.queue

    async def _watch_keys(self) -> None:
        """It runs only while there is work."""
        while any(each.purpose != "other" for each in self.in_flight):
            await asyncio.sleep(_WATCH_SECONDS)
            await self._key_cache.refresh()
            self.check_keys(self.in_flight)


class Work:
    """One thing that a caller has asked for. It holds a slot in the queue, memory and tokens."""

    def __init__(self, admission: Admission, caller: Caller, purpose: Purpose) -> None:
        self._unfinished: set[object] = {self}  # Itself until it is closed, and what it must outlast.
        self._on_release: Callable[[], None] = lambda: None
        self.admission = admission
        self.caller = caller
        self.purpose = purpose
        self.models = AllowedModels(admission.host, caller.person)
        self.requester = Requester(caller.person.id, caller.key.background or purpose == "read-ahead")
        self.accounts = accounts_of(caller.key.name, caller.person.id)
        self.admitted_at = time.monotonic()
        self.slots = self.running = 1  # In the queue, and of the caller's max-parallel.
        self.memory = self.tokens = 0
        self.charged = False
        self.outcome = ""  # How its answer ended, for the log.
        self.usage: Usage | None = None
        self.error: HearthError | None = None  # Why it was aborted.
        self.on_abort: Callable[[], None] = lambda: None
        self.describe: Callable[[], dict[str, Any]] = dict  # For the owner's view. No message text.

    @property
    def busy(self) -> bool:
        return bool(self._unfinished - {self})

    @property
    def may_search_web(self) -> bool:
        return bool(self.admission.host.settings.search_url) and self.caller.person.rules.web_search

    def hurried(self, urgent: bool) -> Requester:
        """For speech that someone is waiting for. A background key is never in a hurry."""
        return replace(self.requester, urgent=urgent and not self.requester.background)

    async def wait_for_turn(self, at_once: int) -> None:
        """Among the person's own work of this purpose."""

        def may_go() -> bool:
            self.raise_if_aborted()
            alike = (each for each in self.admission.in_flight if each.purpose == self.purpose)
            return (
                sum(self.same_person(each) and each.admitted_at < self.admitted_at for each in alike)
                < at_once
            )

        await self.admission.until(may_go)

    def outlast(self, future: asyncio.Future[Any]) -> None:
        """Its reservations hold until this is done, even if the caller has left."""
        self._unfinished.add(future)
        future.add_done_callback(self._finished)

    def close(self, on_release: Callable[[], None] = lambda: None) -> None:
        self._on_release = on_release
        self._finished(self)

    def abort(self, error: HearthError) -> None:
        self.error = error
        self.on_abort()
        self.admission.wake()

    def raise_if_aborted(self) -> None:
        if self.error:
            raise self.error.copy()

    def same_person(self, other: Work) -> bool:
        return other.caller.person.id == self.caller.person.id

    def waits_for(self, other: Work) -> bool:
        """Nobody waits for another person, and nothing else waits for reading ahead."""
        return self.same_person(other) and (other.purpose != "read-ahead" or self.purpose == "read-ahead")

    def limits(self) -> Iterator[tuple[Account, Key | Limits, str]]:
        yield self.accounts[0], self.caller.key, "This key"
        yield self.accounts[1], self.caller.person.rules, self.caller.person.name

    def check_tokens(self) -> None:
        self.raise_if_aborted()
        ledger = self.admission.ledger
        for account, own, who in self.limits():
            used = ledger.tokens_today(account)
            # Unsent drafts count against more reading ahead, and nothing else.
            if self.purpose == "read-ahead":
                used += ledger.read_ahead_today(account)
            if own.tokens_per_day and used >= own.tokens_per_day:
                midnight = datetime.combine(date.today() + timedelta(1), datetime.min.time())
                message = f"{who} has used today's {own.tokens_per_day} tokens. The count resets at midnight."
                raise too_many(message, "tokens_per_day", midnight.timestamp() - time.time())

    async def reserve_memory(self, size: int) -> None:
        """While memory is short, waits for this person's earlier work. A small amount never waits."""

        def may_go() -> bool:
            holders = [each for each in self.admission.in_flight if each.memory]
            earlier = (each for each in holders if each.admitted_at < self.admitted_at)
            fits = sum(each.memory for each in holders) + size <= limits.BODIES_BYTES
            return fits or not any(map(self.waits_for, earlier))

        if size > limits.SMALL_BODY_BYTES:
            await self.admission.until(may_go)
            self.memory += size

    def keep_memory(self, size: int) -> None:
        """Once the real size is known."""
        if size < self.memory:
            self.memory = size if size > limits.SMALL_BODY_BYTES else 0
            self.admission.wake()

    async def reserve_tokens(self, most: int) -> None:
        """Waits while other work could use up the day's tokens, so at most one request can exceed them."""

        def promised(account: Account) -> int:
            others = (
                each for each in self.admission.in_flight if account in each.accounts and self.waits_for(each)
            )
            return self.admission.ledger.tokens_today(account) + sum(each.tokens for each in others)

        def may_go() -> bool:
            self.check_tokens()
            return all(
                promised(account) < own.tokens_per_day
                for account, own, _ in self.limits()
                if own.tokens_per_day
            )

        await self.admission.until(may_go)
        self.tokens = most

    def keep_tokens(self, most: int) -> None:
        self.tokens = most
        self.admission.wake()

    def take_slots(self, choices: int) -> int:
        """Returns how many of a request's choices may run at once."""
        free = [
            own.max_parallel - self.admission.running_for(account) + self.running
            for account, own, _ in self.limits()
            if own.max_parallel
        ]
        self.slots, self.running = choices, max(1, min([choices, *free]))
        return self.running

    def charge(self, usage: Usage) -> None:
        if self.purpose == "read-ahead":  # The answer that follows is charged for the whole prompt.
            self.admission.ledger.record_read_ahead(self.caller.key, usage.prefill_tokens)
        else:
            self.admission.ledger.record(self.caller.key, usage, requests=int(not self.charged))
        self.charged = True
        self.keep_tokens(0)

    def _finished(self, part: object) -> None:
        self._unfinished.remove(part)
        if not self._unfinished:
            self.admission.release(self)
            self._on_release()
            self.on_abort = self._on_release = lambda: None  # These hold the request, which may be large.
            self.describe = dict
