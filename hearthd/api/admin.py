"""/admin: the owner's view. The gate lets only admins' keys in here. Nothing here reads a chat."""

import asyncio
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sanic import HTTPResponse

from hearthd import installed, machine
from hearthd.api.common.answering import name_in
from hearthd.api.context import Request
from hearthd.api.invitations import Invitation, describe_key, invitation, key_named, keys_of, way_back
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.http.body import read_object, validate
from hearthd.http.stream import json_reply
from hearthd.models import catalog_edit
from hearthd.models.fetch import downloads
from hearthd.models.find import store_in
from hearthd.store.keys import Key, KeyStore
from hearthd.store.names import check_name, folded
from hearthd.store.people import PeopleStore, Person, check_removable
from hearthd.store.rules import NOTHING, KeyRules, PersonRules
from hearthd.store.usage import read_usage, totals
from hearthd.threads import in_own_thread

_USAGE_DAYS = 30
_MEMORY_STEP = 64 << 20


class _NewKey(Invitation):
    person: str = ""  # An id. Without one, the key is a new person's.
    admin: bool = False


async def people(request: Request) -> HTTPResponse:
    key_cache = request.app.ctx.key_cache
    database = request.app.ctx.database
    store = PeopleStore(database)
    storage, private, last_backup = await asyncio.to_thread(
        lambda: (store.storage(), store.with_private_text(), database.backups.latest())
    )
    listed = []
    for person in key_cache.people.values():
        chats, size = storage.get(person.id, (0, 0))
        listed.append(
            {
                "id": person.id,
                "name": person.name,
                "rules": dict(person.rules),
                "keys": [describe_key(request, key) for key in keys_of(request, person.id)],
                "chats": chats,
                "bytes": size,
                "pin": bool(person.pin),
                "may_add_key": _may_add_key(request, person, private),
                "way_back": way_back(request, person),
            }
        )
    daily = request.app.ctx.switches.daily_backups
    backup = {
        "made": last_backup and last_backup.made,
        "daily": daily is not None,
        "problem": daily.problem if daily else "",
    }
    settings = request.settings
    server = {"trusts_a_network": bool(settings.trust_network), "searches_the_web": bool(settings.search_url)}
    own_key = request.caller.key.name
    undo_expiry = installed.command(settings, "key", "set", own_key, "--expires", "never")
    return json_reply({"people": listed, "backup": backup, "undo_expiry": undo_expiry, **server})


async def change_person(request: Request, person: str) -> HTTPResponse:
    data = read_object(request, nulls=True)
    name = data.pop("name", None)
    rules = validate(PersonRules, data).model_dump(exclude_unset=True)
    if rules.get("models"):
        rules["models"] = [
            model if model == NOTHING else _model(request, model).name for model in rules["models"]
        ]
    store = PeopleStore(request.app.ctx.database)
    return await _changed(
        request, store.change, _person(request, person), rules, None if name is None else str(name).strip()
    )


async def remove_person(request: Request, person: str) -> HTTPResponse:
    removed = _person(request, person)
    if removed.id == request.caller.person.id:
        raise HearthError("You cannot remove yourself here. On the server, `person remove` can.", status=409)
    check_removable(removed, api_key_is_set=bool(request.settings.api_key))
    return await _changed(request, PeopleStore(request.app.ctx.database).remove, removed)


async def remove_pin(request: Request, person: str) -> HTTPResponse:
    return await _changed(
        request, PeopleStore(request.app.ctx.database).set_pin, _person(request, person), ""
    )


async def add_key(request: Request) -> HTTPResponse:
    body = validate(_NewKey, read_object(request))
    database = request.app.ctx.database
    key_cache = request.app.ctx.key_cache
    person = _person(request, body.person) if body.person else None
    name = body.name.strip()
    if person:
        private = await asyncio.to_thread(PeopleStore(database).with_private_text)
        if not _may_add_key(request, person, private):
            message = (
                f"A key for {person.name} would open their chats and settings, so an admin cannot make one "
                "here. They can add a device themselves, in Settings. If they have lost every key, run "
                f"this on the server: {way_back(request, person)}"
            )
            raise HearthError(message, status=403, code="private_chats")
    if not person and any(folded(other.name) == folded(name) for other in key_cache.people.values()):
        message = f"There is already a person named {name}. Pick another name."
        raise HearthError(message, status=409, param="name")
    check_name(name, "key" if person else "person")
    fields: dict[str, Any] = {"admin": body.admin, "maker": request.caller.key.hash}
    store = KeyStore(database)
    is_anothers = person and person.id != request.caller.person.id
    unopened = keys_of(request, person.id) if person and is_anothers else []
    new = await key_cache.change(store.add, name, person, numbered=True, link_only=body.link_only, **fields)
    for key in unopened:  # Or the admin could keep one link, and hand over the other.
        await key_cache.change(store.revoke, key.name)
    return json_reply(await invitation(request, body, new))


async def change_key(request: Request, name: str) -> HTTPResponse:
    rules = validate(KeyRules, read_object(request, nulls=True)).model_dump(exclude_unset=True)
    key = _key(request, name, locks_out=rules.get("admin") is False)
    return await _changed(request, KeyStore(request.app.ctx.database).change, key.name, rules)


async def revoke_key(request: Request, name: str) -> HTTPResponse:
    key = _key(request, name, locks_out=True)
    return await _changed(request, KeyStore(request.app.ctx.database).revoke, key.name)


async def usage(request: Request) -> HTTPResponse:
    names = await asyncio.to_thread(PeopleStore(request.app.ctx.database).names)
    stored = await asyncio.to_thread(read_usage, request.app.ctx.database, _USAGE_DAYS)
    rows = totals(stored, lambda row: {"day": row.day, "person": names.get(row.person, row.name)})
    return json_reply({"today": time.strftime("%Y-%m-%d"), "days": _USAGE_DAYS, "usage": rows})


async def models(request: Request) -> HTTPResponse:
    memory = request.all_models.memory
    # Limits are rounded down: free memory moves all the time, and the view is redrawn when a figure changes.
    limits = {}
    for device, limit in memory.limits_for(None).by_device.items():
        rounded = limit - limit % _MEMORY_STEP
        limits[device] = rounded or limit
    notices = {
        entry.name: request.app.ctx.libraries.notices_for(entry) for entry in request.all_models.entries
    }
    store = store_in(machine.cache_home())
    unfinished = await in_own_thread(downloads.unfinished_bytes, store, _served_files(request))
    return json_reply(
        {
            "models": [row | {"notices": notices[row["name"]]} for row in request.all_models.rows()],
            "used": memory.used,
            "limits": limits,
            "unfinished": unfinished,
        }
    )


async def load(request: Request) -> HTTPResponse:
    await _model(request, name_in(read_object(request))).load(request.work.requester)
    return json_reply({})


async def unload(request: Request) -> HTTPResponse:
    model = _model(request, name_in(read_object(request)))
    await model.unload()
    if model.state == "ready":
        raise HearthError(f"{model.name} is in use. Try again when its answers have ended.", status=409)
    return json_reply({})


async def discard_downloads(request: Request) -> HTTPResponse:
    await in_own_thread(downloads.discard_unfinished, store_in(machine.cache_home()), _served_files(request))
    return json_reply({})


def _served_files(request: Request) -> set[Path]:
    return {path for entry in request.all_models.entries for path in entry.paths}


async def make_default(request: Request) -> HTTPResponse:
    model = _model(request, name_in(read_object(request)))
    if model.problem:
        raise HearthError(f"{model.name} cannot be run. {model.problem}", status=409)
    await asyncio.to_thread(catalog_edit.set_default, request.settings.state_dir, model.entry)
    await request.app.ctx.lifecycle.refresh()
    return json_reply({})


async def work(request: Request) -> HTTPResponse:
    in_flight = sorted(request.app.ctx.admission.in_flight, key=lambda work: work.admitted_at)
    listed = []
    for work in in_flight:
        if details := work.progress():
            listed.append(
                {
                    "person": work.caller.person.name,
                    "key": work.caller.key.name,
                    "work": work.purpose,
                    "seconds": round(time.monotonic() - work.admitted_at),
                    **details,
                }
            )
    return json_reply({"work": listed})


def _may_add_key(request: Request, person: Person, private: set[str]) -> bool:
    """An admin may not make a key that would open another person's text, stored already or yet to come."""
    key_cache = request.app.ctx.key_cache
    keys = [key for key in key_cache.keys.values() if key.person == person.id and not key.revoked]
    in_use = person.id in private or any(map(key_cache.is_claimed, keys))
    return person.id == request.caller.person.id or not in_use


def _person(request: Request, identity: str) -> Person:
    if person := request.app.ctx.key_cache.people.get(unquote(identity)):
        return person
    raise HearthError("There is no such person. They may have been removed.", status=404, code="not_found")


def _key(request: Request, name: str, *, locks_out: bool) -> Key:
    keys = [key for person in request.app.ctx.key_cache.people for key in keys_of(request, person)]
    key = key_named(keys, name)
    if locks_out and key.hash == request.caller.key.hash:
        raise HearthError("That is the key that you are using. Do this from another admin's key.", status=409)
    return key


def _model(request: Request, name: str) -> Model:
    if model := request.all_models.find(name):
        return model
    raise request.all_models.not_found(name)


async def _changed(request: Request, change: Any, *arguments: Any) -> HTTPResponse:
    await request.app.ctx.key_cache.change(change, *arguments)
    return json_reply({})
