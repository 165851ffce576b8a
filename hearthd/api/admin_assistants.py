"""/admin/assistants: makes and changes a model's second name, with a system prompt or libraries."""

import asyncio
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field
from sanic import HTTPResponse

from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.models import assistants, catalog_edit
from hearthd.models.catalog import Entry, normal
from hearthd.models.options import read_options
from hearthd.protocol.requests import Effort
from hearthd.store.names import folded
from hearthd.store.people import PeopleStore
from hearthd.threads import in_own_thread


class _Assistant(Body):
    name: str
    was: str = ""  # The present name of one that gets another name or another model.
    model: str = ""
    prompt: str = Field(max_length=20_000)
    libraries: list[str] | None = Field(None, max_length=100)
    reasoning_effort: Effort | Literal[""] | None = None  # An empty string unsets the option.

    def options(self) -> tuple[dict[str, Any], list[str]]:
        """Those to set, and those to unset."""
        given = {
            "system_prompt": self.prompt.strip() and self.prompt,
            "libraries": self.libraries,
            "reasoning_effort": self.reasoning_effort,
        }
        changes = {option: value for option, value in given.items() if value}
        unset = [option for option, value in given.items() if not value and value is not None]
        return changes, unset


async def save(request: Request) -> HTTPResponse:
    """With `model` and without `was`, it makes a new one."""
    body = validate(_Assistant, read_object(request))
    if not (body.prompt.strip() or body.libraries):
        raise HearthError("Say what it should do, or give it a library.", param="prompt")
    if body.model and not body.was:
        await _add(request, body)
    else:
        await _change(request, body)
    await request.app.ctx.lifecycle.refresh()
    return json_reply({})


async def _add(request: Request, body: _Assistant) -> None:
    changes, unset = body.options()
    name = _free_name(request, body.name)
    base = _chat_entry(request, body.model)
    inherited = {option: value for option, value in base.options.given.items() if option not in unset}
    ids = base.library_ids | _picked_libraries(request, body.libraries or [])
    entry = replace(base, options=read_options(inherited, "{}"), library_ids=ids)
    others = request.all_models.entries
    await in_own_thread(catalog_edit.add_assistant, request.settings.state_dir, name, entry, changes, others)


async def _change(request: Request, body: _Assistant) -> None:
    changes, unset = body.options()
    database = request.app.ctx.database
    state_dir = request.settings.state_dir
    entry = _chat_entry(request, body.was or body.name)
    base = _chat_entry(request, body.model) if body.model else entry
    name = entry.name
    if body.was and body.name.strip() != entry.name:
        name = _free_name(request, body.name, own=entry)
    if name != entry.name or base.file.path != entry.file.path:
        await in_own_thread(
            catalog_edit.move_assistant, state_dir, entry, name, base, request.all_models.entries
        )
        await _rename_for_people(request, entry.name, name)
    added = [library for library in body.libraries or () if library not in entry.options.libraries]
    await asyncio.to_thread(assistants.bind_libraries, database, name, _picked_libraries(request, added))
    await asyncio.to_thread(catalog_edit.set_options, state_dir, name, changes, unset)


async def _rename_for_people(request: Request, old: str, new: str) -> None:
    """In their rules and settings. A child who may use only this assistant would be left with none."""
    key_cache = request.app.ctx.key_cache
    store = PeopleStore(request.app.ctx.database)
    for person in list(key_cache.people.values()):
        models = [new if normal(model) == normal(old) else model for model in person.rules.models]
        if models != list(person.rules.models):
            await key_cache.change(store.change, person, {"models": models})
        preferences = await asyncio.to_thread(store.preferences, person.id)
        if preferences.get("model") == old:
            await asyncio.to_thread(store.change_preferences, person.id, {"model": new})


def _free_name(request: Request, name: str, own: Entry | None = None) -> str:
    name = name.strip()
    taken = request.all_models.find(name)
    if taken and not (own and taken.name == own.name):
        raise HearthError(f"There is already one named {name}. Pick another name.", status=409, param="name")
    return name


def _chat_entry(request: Request, name: str) -> Entry:
    model = request.all_models.find(name.strip())
    if not model:
        raise request.all_models.not_found(name)
    if not model.supervisor.kind.generates:
        raise HearthError(f"{model.name} does not chat. Pick another.", param="model")
    return model.entry


def _picked_libraries(request: Request, names: list[str]) -> dict[str, str]:
    """The ids of the libraries that the admin sees under these names."""
    visible = request.app.ctx.libraries.open_to(request.caller)
    ids = {}
    for name in names:
        if library := assistants.best_named(name, visible, [request.caller.person.id]):
            ids[folded(name)] = library.id
    return ids
