"""Decides whether a caller's work may start."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict, deque
from datetime import datetime

from hearthd import limits
from hearthd.errors import HearthError, busy, signed_out, too_many
from hearthd.hosting.host import ModelHost
from hearthd.ops.heap import Collector
from hearthd.serving.caller import AllowedModels, Caller
from hearthd.serving.work import METERED, InFlight, Purpose, Work
from hearthd.store.key_cache import KeyCache
from hearthd.store.ledger import Account, Ledger
from hearthd.store.rules import NOTHING

_SPENDING = (*METERED, "voice", "read-ahead")
_USING_A_MODEL = (*_SPENDING, "tokenizer")
_MINUTE = 60.0


def rate_limit_wait(recent: deque[float], limit: int) -> float:
    """The seconds until the last minute has fewer than `limit` events. Older events leave `recent`."""
    now = time.monotonic()
    while recent and recent[0] <= now - _MINUTE:
        recent.popleft()
    return recent[-limit] + _MINUTE - now if len(recent) >= limit else 0.0


class Admission:
    def __init__(self, host: ModelHost, key_cache: KeyCache, ledger: Ledger) -> None:
        self.in_flight = InFlight(on_release=self._released)
        self._host = host
        self._key_cache = key_cache
        self._ledger = ledger
        self._recent: defaultdict[Account, deque[float]] = defaultdict(deque)  # When requests were admitted.
        self._collector = Collector()

    def admit(self, caller: Caller, purpose: Purpose) -> Work:
        """Raises unless the caller's rules and limits allow it. The work must be closed."""
        rules = caller.person.rules
        work = Work(caller, purpose, AllowedModels(self._host, caller.person), self.in_flight, self._ledger)
        if purpose in _USING_A_MODEL and not rules.within_hours(datetime.now()):
            message = f"The server's owner has set your hours: {', '.join(rules.hours)}. Come back then."
            if NOTHING in rules.hours:
                message = "The server's owner has given you no hours. Ask them for some."
            raise HearthError(message, status=403, code="outside_hours")
        if purpose in _SPENDING:
            work.check_tokens()
        if purpose in METERED:
            self._check_rate(work)
        self._check_queue(work)
        if purpose in METERED:
            self._count_request(work)
        self.in_flight.add(work)
        return work

    def abort_ended_keys(self) -> None:
        """Aborts the work whose key has been revoked, has expired or is now another person's."""
        for work in self.in_flight:
            if work.error or work.caller.by_address:
                continue
            key = self._key_cache.keys.get(work.caller.key.hash)
            if not key or key.revoked or key.expired or key.person != work.caller.person.id:
                work.abort(self._key_cache.refusal_of(key))
                continue
            # An answer belongs to the server, and outlasts the sign-in that asked for it. A stream does not.
            sign_in = work.caller.sign_in
            if work.purpose == "watch" and sign_in and sign_in.hash not in self._key_cache.sign_ins:
                work.abort(signed_out())

    def _count_request(self, work: Work) -> None:
        for account in work.accounts:
            rate_limit_wait(self._recent[account], 1)  # Called only to drop requests over a minute old.
            self._recent[account].append(work.admitted_at)

    def _released(self, work: Work) -> None:
        if work.memory:
            self._collector.collect_soon(work.memory)
        if work.purpose in METERED and not work.charged:  # A refused request does not count.
            for account in work.accounts:
                with contextlib.suppress(ValueError):
                    self._recent[account].remove(work.admitted_at)

    def _check_queue(self, work: Work) -> None:
        """One person's flood must not shut out another who has nothing in the queue."""
        alike = [other for other in self.in_flight if other.purpose == work.purpose]
        is_full = sum(other.places for other in alike) >= self._places(work.purpose)
        if is_full and any(map(work.same_person, alike)):
            raise busy()

    def _check_rate(self, work: Work) -> None:
        for account, quota, who in work.limits():
            if quota.max_parallel and self.in_flight.running_for(account) >= quota.max_parallel:
                message = f"{who} may run {quota.max_parallel} at once. Wait for a request to end."
                raise too_many(message, "max_parallel", 1)
            if not quota.requests_per_minute:
                continue
            if wait := rate_limit_wait(self._recent[account], quota.requests_per_minute):
                message = f"{who} may make {quota.requests_per_minute} requests a minute. Wait a little."
                raise too_many(message, "requests_per_minute", wait)

    def _places(self, purpose: Purpose) -> float:
        if purpose == "other":
            return math.inf
        if purpose != "answer":
            return limits.SMALL_REQUESTS
        slots = 0
        for supervisor in self._host.supervisors:
            if supervisor.granted and supervisor.kind.generates:
                slots += supervisor.granted.parallel
        return max(1, slots) + self._host.settings.queue
