"""The gate: who is calling, and whether they may come in."""

import time
from collections import deque

from cachetools import LRUCache

from hearthd import limits
from hearthd.api.context import Request
from hearthd.api.routes import is_public
from hearthd.errors import HearthError, signed_out, too_many
from hearthd.http.receiving import body_size, receive_body, vouch_for
from hearthd.http.trust import Trust
from hearthd.serving.admission import Admission, rate_limit_wait
from hearthd.serving.caller import Caller, trusted_caller
from hearthd.serving.pins import is_unlocked
from hearthd.serving.work import Purpose
from hearthd.store.key_cache import KeyCache
from hearthd.store.keys import hash_key
from hearthd.store.sign_ins import SIGN_IN_PREFIX

_WRONG_KEYS_PER_MINUTE = 10
_ADDRESSES_WATCHED = 4096
_PUBLIC_BODY_BYTES = 1024  # Nobody without a key may fill memory.
_PAGE_ROUTES = ("chats", "me", "admin", "libraries", "voice")
_OPEN_WHILE_LOCKED = (
    ("GET", "/me"),
    ("POST", "/me/unlock"),
    ("POST", "/me/browser-key"),
    ("POST", "/me/invitation"),
)


class Gate:
    def __init__(self, key_cache: KeyCache, admission: Admission, trust: Trust) -> None:
        self._key_cache = key_cache
        self._admission = admission
        self._trust = trust
        self._wrong = LRUCache[str, deque[float]](_ADDRESSES_WATCHED)  # When each address sent wrong keys.

    async def check(self, request: Request) -> None:
        """Runs before routing, where ordinary middleware would run after the body had been read."""
        if is_public(request):
            if request.stream and request.stream.request_body:
                request.stream.request_max_size = _PUBLIC_BODY_BYTES
            await receive_body(request)
            return
        await self._key_cache.refresh()
        caller = self._identify(request)
        request.ctx.key_name = caller.key.name
        vouch_for(request)
        if caller.locked and (request.method, request.path) not in _OPEN_WHILE_LOCKED:
            raise HearthError("Enter your PIN first.", status=403, code="pin_needed")
        if request.path.startswith("/admin/") and (caller.by_address or not caller.key.admin):
            message = "This needs an admin's key. The owner makes one with `key add NAME --admin`."
            raise HearthError(message, status=403, code="admin_only")
        work = self._admission.admit(caller, _purpose_of(request))
        request.begin(work)
        if work.purpose in ("audio", "voice"):
            await work.wait_for_turn(limits.RECORDINGS_A_PERSON)
        reads_own_body = hasattr(request.route and request.route.handler, "is_stream")
        if not reads_own_body:
            size = body_size(request)
            await work.reserve_memory(size if size <= limits.BODY_BYTES else 0)
            await receive_body(request)
        work.shrink_memory_to(len(request.body))
        await self._key_cache.refresh()  # A body may take a minute, in which its key may be revoked.
        work.raise_if_aborted()

    def _identify(self, request: Request) -> Caller:
        offered = request.offered_keys
        known = {}
        for secret in offered:
            if key := self._key_cache.find(secret):
                known[key] = secret
        for key, secret in known.items():
            if not key.expired and not key.revoked:
                person = self._key_cache.person_of(key)
                # A PIN guards browsers. An app sends the real key, and never calls the page's routes.
                is_stand_in = hash_key(secret) != key.hash
                needs_pin = is_stand_in or _is_page_route(request)
                locked = needs_pin and not is_unlocked(person, key, request.headers.get("x-unlock", ""))
                return Caller(key, person, locked=locked, sign_in=self._key_cache.find_sign_in(secret))
        if known:
            raise self._throttled(request, self._key_cache.refusal_of(next(iter(known))))
        note = ""
        if self._trust.covers(request.ip):
            objection = self._trust.objection(request)
            if objection is None:
                return trusted_caller(self._key_cache, request.ip, admin=self._trust.admin)
            note = f" The request is not trusted by its address, because {objection}."
        if any(secret.startswith(SIGN_IN_PREFIX) for secret in offered):
            raise self._throttled(request, signed_out())
        if offered:
            message = f"The API key is wrong. The owner makes keys with `key add`.{note}"
            raise self._throttled(request, HearthError(message, status=401, code="invalid_api_key"))
        message = f"An API key is needed. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.{note}"
        raise HearthError(message, status=401, code="missing_api_key")

    def _throttled(self, request: Request, refusal: HearthError) -> HearthError:
        """Only wrong keys are throttled: a valid one from the same address still gets in."""
        recent = self._wrong.setdefault(request.ip, deque())
        if wait := rate_limit_wait(recent, _WRONG_KEYS_PER_MINUTE):
            message = f"Too many wrong API keys from this address. {refusal.message}"
            throttled = too_many(message, "too_many_wrong_keys", wait)
            throttled.fields = refusal.fields
            return throttled
        recent.append(time.monotonic())
        return refusal


def _purpose_of(request: Request) -> Purpose:
    """A request that no route takes is refused here, before its body is read."""
    route, _, _ = request.app.router.get(request.path, request.method, None)
    request.route = route
    purpose: Purpose = getattr(route.ctx, "purpose", "other")
    return purpose


def _is_page_route(request: Request) -> bool:
    return request.path.lstrip("/").partition("/")[0] in _PAGE_ROUTES
