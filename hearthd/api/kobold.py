"""KoboldAI's API, with KoboldCpp's extras."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from typing import Any, Literal

from pydantic import Field
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.answering import answering, chat_model
from hearthd.api.common.conversation import pictures_of, refuse_media
from hearthd.api.common.fields import Controls, Json
from hearthd.api.context import Request
from hearthd.api.services import KoboldHistory
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import Frames, event, json_reply, write_stream
from hearthd.protocol.messages import Tokenize
from hearthd.protocol.updates import Choice
from hearthd.serving.generation import Delta, Generation, Waiting
from hearthd.serving.work import Work

# Kobold Lite picks features by this number. 1.74 brings XTC; 1.88 would leave its placeholders to us.
_KOBOLDCPP_VERSION = "1.74"
_DEFAULT_LENGTH = 512
_LENGTHS = ("max_length", "max_context_length")


class _Keyed(Body):
    genkey: str = ""


class _Generate(Controls, _Keyed):
    prompt: str
    memory: str = ""
    max_context_length: int | None = Field(None, ge=1)
    trim_stop: bool = True
    singleline: bool = False
    n: Literal[1] = 1
    images: list[str] = Field(default_factory=list)
    audio: list[Any] = Field(default_factory=list)

    def kept_stop(self, choice: Choice) -> str:
        return "" if self.trim_stop else choice.stop_string or ""


class _Count(Body):
    prompt: str = Field("", max_length=limits.TOKENIZE_CHARACTERS)
    special: bool = True


def error_body(error: HearthError) -> Json:
    kind = {400: "bad_input", 401: "unauthorized", 503: "service_unavailable"}.get(error.status, error.code)
    # When it streams, SillyTavern shows only `error.message`.
    return {"detail": {"msg": error.message, "type": kind}, "error": {"message": error.message}}


def _history(request: Request) -> KoboldHistory:
    return request.session.kobold[request.caller.key.hash]


def _answers(request: Request) -> list[Work]:
    return [work for work in request.app.ctx.admission.in_flight if work.purpose == "answer"]


@contextlib.asynccontextmanager
async def _generating(request: Request, *, stream: bool) -> AsyncIterator[tuple[_Generate, Generation]]:
    # KoboldCpp takes 0 for "the usual".
    data = {
        name: value for name, value in read_object(request).items() if not (name in _LENGTHS and value == 0)
    }
    body = validate(_Generate, data)
    if body.audio:
        refuse_media("audio")
    generation_request = replace(
        body.to_base_request(data, clamp=True),
        prompt=body.prompt,
        memory=body.memory,
        attachments=tuple(pictures_of(body.images)),
        trim=True,
        max_context=body.max_context_length,
        max_tokens=body.max_tokens or _DEFAULT_LENGTH,
        stop=(*body.stop, "\n") if body.singleline else body.stop,
    )
    history = _history(request)
    async with answering(request, chat_model(request, data), generation_request, stream=stream) as generation:
        history.running[generation] = body.genkey
        try:
            yield body, generation
        finally:
            del history.running[generation]
        history.finished += 1
        history.last_usage = generation.usage
        history.last_choice = generation.choices[0]


def _ending(generation: Generation) -> Json:
    usage = generation.usage
    return {
        "finish_reason": generation.choices[0].finish,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
    }


async def generate_whole(request: Request) -> HTTPResponse:
    async with _generating(request, stream=False) as (body, generation):
        [choice] = await generation.collect()
        return json_reply(
            {"results": [{"text": choice.text + body.kept_stop(choice), **_ending(generation)}]}
        )


def _message(token: str = "", **fields: object) -> bytes:
    """Kobold Lite needs the event's name and a token in every message, even in a heartbeat."""
    return event({"token": token, "finish_reason": None, **fields}, "message")


async def generate_stream(request: Request) -> None:
    async def frames(body: _Generate, generation: Generation) -> Frames:
        async for update in generation.updates():
            if isinstance(update, Waiting):
                yield _message(**asdict(update))
            elif isinstance(update, Delta):
                yield _message(update.text)
            elif stop := body.kept_stop(update):
                yield _message(stop)
        yield _message(**_ending(generation))

    async with _generating(request, stream=True) as (body, generation):
        await write_stream(
            request,
            frames(body, generation),
            lambda error: _message(finish_reason="error", **error_body(error)),
        )


def _meant(request: Request) -> list[Generation]:
    """The generations that `genkey` names. With no genkey, none if the caller has several answers running."""
    genkey = validate(_Keyed, read_object(request) if request.body.strip() else {}).genkey
    running = _history(request).running
    if not genkey and sum(other.caller.key == request.caller.key for other in _answers(request)) > 1:
        return []
    return [generation for generation, key in running.items() if key == genkey]


async def check(request: Request) -> HTTPResponse:
    meant = _meant(request)
    return json_reply({"results": [{"text": meant[-1].choices[0].text if meant else ""}]})


async def abort(request: Request) -> HTTPResponse:
    meant = _meant(request)
    for generation in meant:
        generation.cancel()
    outcome = "true" if meant else "false"
    return json_reply({"success": outcome, "done": outcome})


async def token_count(request: Request) -> HTTPResponse:
    data = read_object(request)
    body = validate(_Count, data)
    ids = await request.work.call(
        chat_model(request, data), Tokenize(body.prompt, special=True, framed=body.special)
    )
    return json_reply({"value": len(ids), "ids": ids})


async def performance(request: Request) -> HTTPResponse:
    chat_model(request, {})  # A 503 while it loads.
    history = _history(request)
    active = _answers(request)
    usage = history.last_usage
    choice = history.last_choice
    return json_reply(
        {
            "last_process": round(1000 * usage.prompt_seconds / max(usage.prefill_tokens, 1), 3),
            "last_eval": round(1000 * usage.answer_seconds / max(usage.completion_tokens, 1), 3),
            "last_input_count": usage.prompt_tokens,
            "last_token_count": usage.completion_tokens,
            "stop_reason": _stop_reason(choice),
            "total_gens": history.finished,
            "queue": sum(bool(work.progress().get("queue_position")) for work in active),
            "idle": int(not active),
            "uptime": round(time.time() - request.all_models.loaded_at, 1),
        }
    )


def _stop_reason(choice: Choice) -> int:
    """In KoboldCpp's numbers."""
    if choice.finish is None:
        return -1
    if choice.finish == "length":
        return 0
    return 2 if choice.stop_string else 1


async def model(request: Request) -> HTTPResponse:
    return json_reply({"result": chat_model(request, {}).name})


async def max_length(request: Request) -> HTTPResponse:
    return json_reply({"value": min(request.settings.max_tokens or _DEFAULT_LENGTH, _DEFAULT_LENGTH)})


async def context_length(request: Request) -> HTTPResponse:
    return json_reply({"value": chat_model(request, {}).context})


async def api_version(request: Request) -> HTTPResponse:
    return json_reply({"result": "1.2.5"})


async def extra_version(request: Request) -> HTTPResponse:
    named = request.all_models.named(request.args.get("model", ""))
    models = [named] if named else request.all_models.defaults.values()
    sees = any(model.info.sees for model in models)
    return json_reply(
        {"result": "KoboldCpp", "version": _KOBOLDCPP_VERSION, "protected": True, "vision": sees}
    )


async def preloaded_story(request: Request) -> HTTPResponse:
    return json_reply({})
