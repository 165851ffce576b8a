"""The page's speech. It goes with a chat, so it counts as tokens but not as further requests."""

import asyncio
import contextlib

from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.context import Request
from hearthd.api.speech.speech import write_events
from hearthd.http.stream import json_reply
from hearthd.serving.speech.codecs import scratch_file
from hearthd.serving.speech.speaking import Delivery, speak, voice_for
from hearthd.serving.speech.transcription import text_of


async def load(request: Request) -> HTTPResponse:
    """The microphone has opened, and the models can load while the person talks."""
    work = request.work
    models = [work.allowed_models.choose("", "transcription")]
    if "speaking" in request.args:
        models.append(voice_for(work, request.args.get("language", "")))
    await asyncio.gather(*(model.load(work.requester) for model in models))
    return json_reply({})


async def transcript(request: Request) -> HTTPResponse:
    """The body is one utterance."""
    model = request.allowed_models.choose("", "transcription")
    language = request.args.get("language", "")
    folder = request.settings.state_dir
    with scratch_file(folder) as file:
        await asyncio.to_thread(file.write, request.body)
        text = await text_of(request.work, model, file, folder, language, limits.UTTERANCE_SECONDS)
        return json_reply({"text": text})


async def read_aloud(request: Request, chat: str, message: str) -> None:
    """An answer that is still being written is followed to its end."""
    work = request.work
    chats = request.session.chats
    model = voice_for(work, request.args.get("language", ""))
    async with (
        contextlib.aclosing(chats.follow_text(chats.open(work, chat), message)) as texts,
        contextlib.aclosing(speak(work, model, texts, Delivery(paced=True))) as speech,
    ):
        await write_events(request, speech)
