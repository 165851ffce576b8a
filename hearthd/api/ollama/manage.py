"""Ollama's routes that change which models there are."""

import contextlib
import hashlib

from pydantic import AliasChoices, Field
from sanic import HTTPResponse

from hearthd.api.common.answering import name_in
from hearthd.api.common.fields import Json
from hearthd.api.context import Request
from hearthd.errors import HearthError, unavailable
from hearthd.hosting.pull import Pull
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import NDJSON, Frames, json_reply, line, write_stream
from hearthd.models import catalog_edit, other_stores, removal
from hearthd.models.catalog import hub_repository, normal
from hearthd.protocol.messages import Loading
from hearthd.threads import in_own_thread

_SUCCESS = line({"status": "success"})
_NOT_CREATED = ("files", "adapters", "template", "messages", "quantize", "modelfile", "renderer", "parser")


async def pull(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    name = name_in(data)
    # Many apps pull their model at every start, to be sure of it. That needs no admin.
    model = None if name.startswith(("/", ".", "~")) else request.allowed_models.find(name)
    if model and model.entry.setting and model.problem:
        raise unavailable(f"{model.name} cannot be run. {model.problem}", "model_unavailable", 60)
    if model:
        await model.supervisor.check_file()
    is_here = model is not None and not model.supervisor.watch.missing
    is_damaged = model and model.problem and model.problem.code == "damaged_model"
    mendable = model and is_damaged and hub_repository(model.entry.source)
    if is_here and not mendable:
        return HTTPResponse(_SUCCESS, content_type=NDJSON)
    request.caller.require_admin()
    save_as = str(data.get("save_as") or "")
    progress = Pull(request.app.ctx.lifecycle, name, model if mendable else None, save_as).run()

    async def frames() -> Frames:
        async with contextlib.aclosing(progress):
            async for loading in progress:
                yield line(_progress(loading))
        yield _SUCCESS

    if data.get("stream") is False:
        async with contextlib.aclosing(frames()) as all_frames:
            async for _ in all_frames:
                pass
        return json_reply({"status": "success"})
    await write_stream(
        request, frames(), lambda error: line({"error": error.message, "code": error.code}), NDJSON
    )
    return None


def _progress(loading: Loading) -> Json:
    """Ollama's command draws a bar for each digest."""
    if not loading.size:
        return {"status": loading.stage}
    digest = hashlib.sha256(f"{loading.stage} {loading.size}".encode()).hexdigest()
    completed = round(loading.size * (loading.fraction or 0))
    return {
        "status": loading.stage,
        "digest": f"sha256:{digest}",
        "total": loading.size,
        "completed": completed,
    }


async def delete(request: Request) -> HTTPResponse:
    request.caller.require_admin()
    models = request.all_models
    name = name_in(read_object(request))
    model = models.find(name)
    by_source = [entry for entry in models.entries if normal(entry.source) == normal(name)]
    # A source that several names share does not say which is meant.
    if not model or (normal(model.name) != normal(name) and len(by_source) != 1):
        raise models.not_found(name)
    await in_own_thread(removal.remove, models.settings, model.entry, models.entries)
    await request.app.ctx.lifecycle.refresh()
    return json_reply({"status": "success"})


class _Create(Body):
    base: str = Field("", validation_alias=AliasChoices("from", "source"))
    system: str = ""
    parameters: Json = Field(default_factory=dict)
    stream: bool = True


async def create(request: Request) -> HTTPResponse:
    """Serves create and copy. Both give weights that are here a second name, with options of its own."""
    request.caller.require_admin()
    data = read_object(request)
    body = validate(_Create, data)
    options, unknown = other_stores.options_from(body.parameters)
    unknown = [*unknown, *(name for name in _NOT_CREATED if data.get(name))]
    if unknown:
        raise HearthError(
            f"hearthd cannot take {', '.join(unknown)} from a Modelfile. Keep FROM a model that is here, "
            "SYSTEM and PARAMETER, or use `python app.py model add` on the server."
        )
    host = request.all_models
    base = host.find(body.base)
    if not base:
        raise host.not_found(body.base)
    if body.system:
        options["system_prompt"] = body.system
    name = str(data.get("destination") or name_in(data))
    if "ctx" in options:  # The two names share a process, which must still fit.
        entry = catalog_edit.with_options(base.entry, options, "{}")
        await in_own_thread(catalog_edit.verify, entry, host.settings, host.memory.limits_for(None))
    await in_own_thread(
        catalog_edit.add_assistant, host.settings.state_dir, name, base.entry, options, host.entries
    )
    await request.app.ctx.lifecycle.refresh()
    return HTTPResponse(_SUCCESS, content_type=NDJSON if body.stream else "application/json")


async def refuse(request: Request, digest: str = "") -> HTTPResponse:
    raise HearthError(
        "hearthd does not take or push model files. On the server, use `python app.py model add`."
    )
