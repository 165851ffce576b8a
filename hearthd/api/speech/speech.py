"""POST /v1/audio/speech, and the list of voices."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterable
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.answering import error_body
from hearthd.api.context import Request
from hearthd.api.speech.names import chosen_voice
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import Frames, comment, event, json_reply, write_stream
from hearthd.serving.speech.codecs import FORMATS, encoded
from hearthd.serving.speech.speaking import Delivery, all_at_once, speak, tokens_for


def _id(voice: Any) -> Any:
    return voice.get("id") if isinstance(voice, dict) else voice


class _Speech(Body):
    model: object = None
    input: str = Field(max_length=limits.SPEECH_CHARACTERS)
    voice: Annotated[str, BeforeValidator(_id)] = ""
    instructions: str = ""
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"


async def create_speech(request: Request) -> None:
    body = validate(_Speech, read_object(request))
    if not body.input.strip():
        raise HearthError("input is empty. Send some text.", param="input")
    if body.instructions.strip():
        message = "This server's voices take no instructions. Leave them out: voice and speed can be chosen."
        raise HearthError(message, param="instructions")
    model = chosen_voice(request.work, body.voice, body.model)
    speech = speak(request.work, model, all_at_once(body.input), Delivery(body.voice, body.speed))

    def cut_off(_: HearthError) -> bytes:
        cast(asyncio.Transport, request.transport).abort()  # Audio has no way to say that it is incomplete.
        return b""

    async with contextlib.aclosing(encoded(speech, body.response_format)) as chunks:
        first = await anext(chunks, b"")  # A failure this early can still set the HTTP status.

        async def audio() -> Frames:
            yield first
            async for chunk in chunks:
                yield chunk

        if body.stream_format == "audio":
            content_type, _ = FORMATS[body.response_format]
            await write_stream(request, audio(), cut_off, content_type)
        else:
            await write_events(request, audio(), tokens_for(body.input))


async def write_events(request: Request, audio: AsyncIterable[bytes], tokens: int = 0) -> None:
    async def frames() -> Frames:
        async for chunk in audio:
            delta = {"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()}
            yield event(delta) if chunk else comment("waiting")
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        yield event({"type": "speech.audio.done", "usage": usage})

    await write_stream(request, frames(), lambda error: event(error_body(error)))


async def list_voices(request: Request) -> HTTPResponse:
    """OpenAI has no such route. Open WebUI asks for it, to fill its list."""
    names = [model.name for model in await request.allowed_models.listing() if model.kind == "speech"]
    return json_reply({"voices": [{"id": name, "name": name} for name in names]})
