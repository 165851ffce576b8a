"""The gate: who is calling, and whether their limits allow it."""

import asyncio
import logging
import math
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, timedelta

from hearthd.api.routes import is_public
from hearthd.errors import HearthError
from hearthd.http.context import Caller, Request
from hearthd.http.transport import receive_body
from hearthd.http.trust import Trust
from hearthd.protocol.updates import Usage
from hearthd.store.keys import Key, KeyStore, hash_key
from hearthd.store.ledger import Ledger

log = logging.getLogger("hearthd.auth")

_FRESH_SECONDS = 1.0
_PATIENCE_SECONDS = 0.25
_MINUTE = 60.0
_WRONG_KEYS_PER_MINUTE = 10
_ADDRESSES_WATCHED = 4096


def _too_many(message: str, code: str, seconds: float) -> HearthError:
    return HearthError(message, status=429, code=code, retry_after=max(1, math.ceil(seconds)))


def _wait_for_place(recent: deque[float], limit: int) -> float:
    """Counts an event if the last minute has room for it. If not, returns the seconds until it has."""
    now = time.monotonic()
    while recent and recent[0] <= now - _MINUTE:
        recent.popleft()
    if len(recent) >= limit:
        return recent[-limit] + _MINUTE - now
    recent.append(now)
    return 0.0


class Limits:
    """Each key's own limits. They apply to requests that make the model work."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._recent: defaultdict[str, deque[float]] = defaultdict(deque)
        self._active: Counter[str] = Counter()

    def admit(self, key: Key) -> Callable[[Usage | None], None]:
        name = key.name
        if key.tokens_per_day and self._ledger.tokens_today(name) >= key.tokens_per_day:
            midnight = datetime.combine(date.today() + timedelta(1), datetime.min.time())
            message = f"This key has used its {key.tokens_per_day} tokens for today. It resets at midnight."
            raise _too_many(message, "tokens_per_day", midnight.timestamp() - time.time())
        if key.max_parallel and self._active[name] >= key.max_parallel:
            message = f"This key may run {key.max_parallel} at once. Wait for a request to end."
            raise _too_many(message, "max_parallel", 1)
        if key.requests_per_minute and (wait := _wait_for_place(self._recent[name], key.requests_per_minute)):
            message = f"This key may make {key.requests_per_minute} requests a minute. Wait a little."
            raise _too_many(message, "requests_per_minute", wait)
        self._active[name] += 1

        def settle(usage: Usage | None) -> None:
            self._active[name] -= 1
            if usage:
                self._ledger.record(name, usage)
            elif self._recent[name]:
                self._recent[name].pop()

        return settle


class Gate:
    def __init__(self, store: KeyStore, ledger: Ledger, api_key: str | None, trust: Trust) -> None:
        self._store = store
        self._limits = Limits(ledger)
        self._trust = trust
        # Brackets cannot be in a stored key's name.
        self._fixed = [Key("(api-key)", hash_key(api_key))] if api_key else []
        self._keys = self._read_keys()
        self._read_at = -math.inf  # The first start adds its key after this.
        self._reading: asyncio.Task[None] | None = None
        self._wrong: OrderedDict[str, deque[float]] = OrderedDict()

    async def check(self, request: Request) -> None:
        """Runs before routing, where ordinary middleware would run after the body had been read."""
        if is_public(request):
            if request.stream and request.stream.request_body:
                request.stream.request_max_size = 1024  # Nobody without a key may fill memory.
        else:
            await self._refresh()
            key = self._identify(request)
            request.ctx.caller = Caller(
                key.name, key.hash, key.background, key.admin, lambda: self._limits.admit(key)
            )
        await receive_body(request)

    def _identify(self, request: Request) -> Key:
        offered = _offered_keys(request)
        # Looking up hashes leaks nothing about a key through timing.
        known = [key for secret in offered if (key := self._keys.get(hash_key(secret)))]
        if valid := [key for key in known if not key.expired and not key.revoked]:
            return valid[0]
        if known:
            what = "was revoked" if known[0].revoked else "has expired"
            raise self._refusal(request, f"This API key {what}. Ask the server's owner for a new one.")
        note = ""
        if self._trust.covers(request):
            objection = self._trust.objection(request)
            if objection is None:
                return Key(f"({request.ip})", f"address {request.ip}", admin=self._trust.admin)
            note = f" The request is not trusted by its address, because {objection}."
        if offered:
            raise self._refusal(request, f"The API key is wrong. The owner makes keys with `key add`.{note}")
        message = f"An API key is needed. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.{note}"
        raise HearthError(message, status=401, code="missing_api_key")

    def _refusal(self, request: Request, message: str) -> HearthError:
        """Only wrong keys are throttled: a valid one from the same address still gets in."""
        recent = self._wrong.setdefault(request.ip, deque())
        self._wrong.move_to_end(request.ip)
        if len(self._wrong) > _ADDRESSES_WATCHED:
            self._wrong.popitem(last=False)
        if wait := _wait_for_place(recent, _WRONG_KEYS_PER_MINUTE):
            return _too_many(
                f"Too many wrong API keys from this address. {message}", "too_many_wrong_keys", wait
            )
        return HearthError(message, status=401, code="invalid_api_key")

    async def _refresh(self) -> None:
        """The `key` commands run in another process. Reading on demand, not on a timer, keeps idling free."""
        if self._reading is None and time.monotonic() - self._read_at > _FRESH_SECONDS:
            self._reading = asyncio.create_task(self._reread())
        if self._reading:
            # A writer on a slow disk can hold the file for seconds. The keys in hand will do until then.
            await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS)

    async def _reread(self) -> None:
        self._read_at = time.monotonic()
        try:
            self._keys = await asyncio.to_thread(self._read_keys)
        except HearthError as error:
            log.warning("Keeping the keys as they were: %s", error)
        finally:
            self._reading = None

    def _read_keys(self) -> dict[str, Key]:
        return {key.hash: key for key in [*self._fixed, *self._store.all_keys()]}


def _offered_keys(request: Request) -> list[str]:
    """Some clients send a placeholder in one header and the real key in the other."""
    scheme, _, bearer = request.headers.get("authorization", "").strip().partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return [secret.strip() for secret in offered if secret.strip()]
