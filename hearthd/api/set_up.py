"""/admin/set-up: what is on, what is not, and which models suit this machine."""

import shutil
from typing import Annotated, Any, Literal

from pydantic import AfterValidator
from sanic import HTTPResponse

from hearthd import extras, installed, machine
from hearthd.api.context import Request
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.models import suggest
from hearthd.protocol.plans import RAM
from hearthd.store.people import FIRST_PERSON
from hearthd.threads import in_own_thread
from settings import Port, time_zone_named

_USUAL_HTTPS_PORT = 8443
_QUIET_PATIENCE_SECONDS = 5


class _Changes(Body):
    time_zone: Annotated[str, AfterValidator(time_zone_named)] | None = None
    https_port: Port | None = None
    daily_backups: Literal[True] | None = None
    card_put_away: bool | None = None


async def describe(request: Request) -> HTTPResponse:
    suggested = await _suggested(request)  # First, since the rest may change meanwhile.
    settings = request.settings
    switches = request.app.ctx.switches
    host = request.all_models
    backups = switches.daily_backups
    return json_reply(
        {
            "card_put_away": switches.choices.card_put_away,
            "needs_name": request.caller.person.name == FIRST_PERSON,
            "defaults": {kind: model.name for kind, model in host.defaults.items()},
            "scans": {"on": extras.is_installed("ocr"), "command": extras.install_command("ocr")},
            "speech": {"command": extras.missing_for_speech()},
            "https": {
                "on": switches.has_https,
                "port": switches.https_port or _USUAL_HTTPS_PORT,
                "command": "" if shutil.which("openssl") else "sudo apt install openssl",
                "in_container": installed.is_container(),
            },
            "backups": {
                "on": backups is not None,
                "is_set": settings.backup_dir is not None,
                "problem": backups.problem if backups else "",
            },
            "time_zone": {
                "name": settings.time_zone or switches.choices.time_zone,
                "is_set": settings.time_zone is not None,
            },
            **suggested,
        }
    )


async def change(request: Request) -> HTTPResponse:
    changes = validate(_Changes, read_object(request)).model_dump(exclude_none=True)
    await request.app.ctx.switches.change(request.app, **changes)
    request.app.ctx.tell_pages()
    return json_reply({})


async def _suggested(request: Request) -> dict[str, Any]:
    host = request.all_models
    threads = host.settings.threads or machine.thread_count()
    async with request.app.ctx.timing_cpu:
        speed = await in_own_thread(suggest.known_cpu_speed, threads)
        if not speed:
            await host.wait_for_quiet(_QUIET_PATIENCE_SECONDS)
            speed = await in_own_thread(suggest.cpu_speed, threads)
    memory = host.memory.limits_for(None).by_device[RAM]
    defaults = [model.name for model in host.defaults.values()]
    return {
        "suggestions": suggest.suggestions(speed, memory, host.entries, defaults),
        "was_quiet": speed.was_quiet,
        "has_gpu": bool(machine.gpu_makers()),
    }
