"""/me: who is signed in, their settings, and the keys of their devices."""

import asyncio
import time
from datetime import datetime
from typing import Any

from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.context import Request
from hearthd.api.invitations import Invitation, describe_key, invitation, key_named, keys_of, way_back
from hearthd.errors import HearthError
from hearthd.http.body import read_object, validate
from hearthd.http.stream import json_reply
from hearthd.serving.chats.prompt import takes_own_prompt
from hearthd.serving.chats.storage import stored_chats
from hearthd.store.keys import KeyStore
from hearthd.store.people import SHARED, PeopleStore, Preferences
from hearthd.store.rules import Limits


async def describe(request: Request) -> HTTPResponse:
    caller = request.caller
    rules = caller.person.rules
    if caller.locked:
        return json_reply({"id": caller.person.id, "name": caller.person.name, "locked": True})
    saved = await asyncio.to_thread(PeopleStore(request.app.ctx.database).preferences, caller.person.id)
    ledger = request.app.ctx.ledger
    left = [
        max(0, quota.tokens_per_day - ledger.tokens_today(account)) / quota.tokens_per_day
        for account, quota, _ in request.work.limits()
        if quota.tokens_per_day
    ]
    people = [] if caller.by_address else request.app.ctx.key_cache.people.values()
    used = 0
    if not caller.by_address:
        used = await asyncio.to_thread(stored_chats(request.app.ctx.database, caller).used)
    return json_reply(
        {
            "id": caller.person.id,
            "name": caller.person.name,
            "key": None if caller.by_address else caller.key.name,
            "admin": caller.key.admin and not caller.by_address,
            "is_setting_up": caller.key.admin and not request.app.ctx.switches.choices.card_put_away,
            "last_admin": _way_back_of_last_admin(request),
            "keys": [describe_key(request, key) for key in keys_of(request, caller.person.id)],
            "preferences": Preferences.model_validate(saved).model_dump(),
            "fixed_system_prompt": not _has_own_prompt(request),
            "storage": {"used": used, "limit": 0 if caller.by_address else rules.storage},
            "url": request.app.ctx.url,
            "https_port": request.app.ctx.switches.https_port,
            "pin": bool(caller.person.pin),
            "hours": rules.hours,
            "within_hours": rules.within_hours(datetime.now()),
            "left_today": min(left, default=None),
            "libraries": [
                {"id": library.id, "name": library.name}
                for library in request.app.ctx.libraries.open_to(caller)
            ],
            "web_search": request.app.ctx.sources.may_search_web(caller),
            "utc_offset": time.localtime().tm_gmtoff,
            "others": [
                {"id": person.id, "name": person.name}
                for person in people
                if person.id not in (caller.person.id, SHARED)
            ],
        }
    )


def _way_back_of_last_admin(request: Request) -> str | None:
    """If no other key opens the owner's view, the command that would make one."""
    caller = request.caller
    key_cache = request.app.ctx.key_cache
    if caller.by_address or not caller.key.admin:
        return None
    for key in key_cache.keys.values():
        works = not key.revoked and not key.expired and key_cache.is_claimed(key)
        if works and key.admin and key.hash != caller.key.hash:
            return None
    return way_back(request, caller.person, admin=True)


def _has_own_prompt(request: Request) -> bool:
    """Whether About you is given to any model that the person may use."""
    person = request.caller.person
    models = [model for model in request.allowed_models.in_order() if model.kind == "chat"]
    if not models:
        return not person.rules.system_prompt
    return any(takes_own_prompt(person, model) for model in models)


async def change_preferences(request: Request) -> HTTPResponse:
    """Here null is a value: it leaves the choice to the server."""
    request.caller.require_key()
    changes = validate(Preferences, read_object(request, nulls=True)).model_dump(exclude_unset=True)
    saved = await asyncio.to_thread(
        PeopleStore(request.app.ctx.database).change_preferences, request.caller.person.id, changes
    )
    request.session.chats.announce("me")
    return json_reply(Preferences.model_validate(saved).model_dump())


async def add_device(request: Request) -> HTTPResponse:
    """The new key can do just what this one can."""
    request.caller.require_key()
    key = request.caller.key
    person = request.caller.person
    body = validate(Invitation, read_object(request))
    if any(getattr(key, name) for name in Limits.model_fields):
        message = (
            "This key has limits of its own, which a second key would escape. Ask the server's owner to set "
            "them on you instead, or for another key."
        )
        raise HearthError(message, status=403, code="key_has_limits")
    if len(keys_of(request, person.id)) >= limits.KEYS_A_PERSON:
        raise HearthError(f"You have {limits.KEYS_A_PERSON} keys already. Remove one first.", status=409)
    inherited: dict[str, Any] = {
        "admin": key.admin,
        "background": key.background,
        "expires": key.expires,
        "maker": key.hash,
        "api_key": key.api_key if key.created else key.hash,
    }
    store = KeyStore(request.app.ctx.database)
    new = await request.app.ctx.key_cache.change(
        store.add, body.name.strip(), person, numbered=True, link_only=body.link_only, **inherited
    )
    return json_reply(await invitation(request, body, new))


async def revoke_device(request: Request, name: str) -> HTTPResponse:
    key = key_named(keys_of(request, request.caller.person.id), name)
    if key.admin and not request.caller.key.admin:
        raise HearthError(
            "That is an admin's key, and only another can revoke it.", status=403, code="admin_only"
        )
    await request.app.ctx.key_cache.change(KeyStore(request.app.ctx.database).revoke, key.name)
    return json_reply({})
