"""OpenAI's /v1/audio routes, and the page's own. Their code is imported when one is first called."""

import pkgutil
from collections.abc import Callable, Coroutine

from sanic import Blueprint, HTTPResponse

from hearthd.api.context import Request

_Handler = Callable[..., Coroutine[None, None, HTTPResponse | None]]


def blueprint() -> Blueprint:
    routes = Blueprint("audio")
    for method, path, name, work in (
        ("POST", "/v1/audio/transcriptions", "transcriptions:transcribe_file", "audio"),
        ("POST", "/v1/audio/translations", "transcriptions:translate_file", "audio"),
        ("POST", "/v1/audio/speech", "speech:create_speech", "audio"),
        ("GET", "/v1/audio/voices", "speech:list_voices", "other"),
        ("POST", "/voice/load", "page:load", "voice"),
        ("POST", "/voice/transcript", "page:transcript", "voice"),
        ("GET", "/chats/<chat>/speech/<message>", "page:read_aloud", "voice"),
    ):
        for number, each in enumerate(dict.fromkeys([path, path.removeprefix("/v1")])):
            route, streamed = f"{name.partition(':')[2]}_{number}", name.startswith("transcriptions")
            routes.add_route(_later(name), each, [method], name=route, stream=streamed, ctx_work=work)
    return routes


def _later(name: str) -> _Handler:
    async def handler(request: Request, **parts: str) -> HTTPResponse | None:
        real: _Handler = pkgutil.resolve_name(f"hearthd.api.speech.{name}")
        return await real(request, **parts)

    return handler
