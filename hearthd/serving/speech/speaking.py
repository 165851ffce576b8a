"""Text to speech, a clause at a time, while the text is still being written."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass

from hearthd.hosting.model import Model
from hearthd.protocol.speech import SAMPLE_BYTES, SPEAKING_RATE, Speak
from hearthd.protocol.updates import Usage
from hearthd.serving.speech.clauses import ClauseSplitter
from hearthd.serving.work import Work

_CHARACTERS_A_TOKEN = 4  # What speaking counts as, in usage and against a day's tokens.
_URGENT_SECONDS = 5  # With less than this left to play, the listener may soon hear a gap.
_RUNNING_OUT_SECONDS = 0.5  # With less left to play, speech does not wait for the end of a clause.
_MOST_AHEAD_SECONDS = 20


@dataclass(frozen=True)
class Delivery:
    speaker: str = ""
    speed: float = 1.0
    paced: bool = False  # Stay only a little ahead of the listener, who may stop the speech.


def tokens_for(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_A_TOKEN)


def voice_for(work: Work, language: str) -> Model:
    """The default voice, unless only another voice speaks that language."""
    voices = [model for model in work.allowed_models.in_order() if model.kind == "speech"]
    for voice in voices:
        if language and language_of(voice).split("-")[0] == language.lower():
            return voice
    return work.allowed_models.choose("", "speech")


def language_of(voice: Model) -> str:
    return str(voice.info.metadata.get("general.languages", [""])[0]).replace("_", "-")


async def all_at_once(text: str) -> AsyncGenerator[str, None]:
    yield text + "\n"  # The line break shows that the last clause is whole.


async def speak(
    work: Work, model: Model, texts: AsyncIterable[str], delivery: Delivery
) -> AsyncGenerator[bytes, None]:
    """A text that completes no clause gives empty audio, which can serve as a heartbeat."""
    if not language_of(model):  # It is unknown until the voice has been inspected or loaded.
        await model.load(work.hurried(True))
    splitter = ClauseSplitter(language_of(model).partition("-")[0])
    plays_until = 0.0
    work.show_progress(lambda: {"model": model.name})

    async def clauses() -> AsyncGenerator[str, None]:
        async for text in texts:
            for clause in splitter.add(text):
                yield clause
            is_running_out = plays_until - time.monotonic() < _RUNNING_OUT_SECONDS
            yield splitter.take_phrase() if is_running_out else ""
        for clause in splitter.add("\n"):
            yield clause

    async for clause in clauses():
        while clause and delivery.paced and plays_until - time.monotonic() > _MOST_AHEAD_SECONDS:
            await asyncio.sleep(1)
            yield b""
        if not clause:
            yield b""
            continue
        work.check_tokens()
        requester = work.hurried(plays_until - time.monotonic() < _URGENT_SECONDS)
        async with model.lease(requester) as client:
            operation = Speak(clause, delivery.speaker, delivery.speed, requester.urgent)
            audio = await work.call_leased(model, client, operation)
        work.charge(Usage(prefill_tokens=tokens_for(clause)))
        plays_until = max(plays_until, time.monotonic()) + len(audio) / SAMPLE_BYTES / SPEAKING_RATE
        yield audio
