"""A recording to text. It goes to the model a window at a time, so others' calls come in between."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator
from dataclasses import replace
from pathlib import Path
from typing import IO

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import Document, Page
from hearthd.protocol.speech import WINDOW_SECONDS, Transcribe, Transcript, TranscriptionOptions
from hearthd.protocol.updates import Usage
from hearthd.serving.speech.codecs import BYTES_A_SECOND, Recording, decoded, scratch_file
from hearthd.serving.work import Work

_TOKENS_A_SECOND = 10  # What listening counts as, in usage and against a day's tokens.
_WHISPERS_CODES = {"auto": "", "nb": "no", "jv": "jw", "iw": "he", "fil": "tl"}


async def transcribe(
    work: Work, model: Model, recording: Recording, options: TranscriptionOptions, *, charged: bool = True
) -> AsyncGenerator[Transcript, None]:
    """The language that is heard first holds for the rest."""
    requester = work.hurried(recording.seconds <= WINDOW_SECONDS)
    done = 0
    work.show_progress(lambda: {"model": model.name, "prompt_done": done, "prompt_total": recording.size})
    while done < recording.size:
        work.check_tokens()
        audio = await asyncio.to_thread(recording.read, done, WINDOW_SECONDS)
        async with model.lease(requester) as client:
            options = _checked(options, model)
            last = done + len(audio) == recording.size
            operation = Transcribe(audio, done / BYTES_A_SECOND, last, options, requester.urgent)
            transcript = await work.call_leased(model, client, operation)
        done += transcript.size
        options = replace(options, language=transcript.language)
        if charged:
            listened = math.ceil(_TOKENS_A_SECOND * transcript.size / BYTES_A_SECOND)
            written = sum(len(segment.tokens) for segment in transcript.segments)
            work.charge(Usage(prefill_tokens=listened, completion_tokens=written))
        yield transcript


async def text_of(
    work: Work,
    model: Model,
    file: IO[bytes],
    scratch_folder: Path,
    language: str,
    most_seconds: int,
    *,
    charged: bool = True,
) -> str:
    async with decoded(file, scratch_folder, most_seconds) as recording:
        parts = transcribe(work, model, recording, TranscriptionOptions(language), charged=charged)
        return "".join([segment.text async for part in parts for segment in part.segments]).strip()


async def read_voice_note(work: Work, data: bytes, scratch_folder: Path) -> Document:
    """The transcription is not charged, since its text is charged as a part of the prompt."""
    try:
        model = work.allowed_models.choose("", "transcription")
        with scratch_file(scratch_folder) as file:
            await asyncio.to_thread(file.write, data)
            text = await text_of(work, model, file, scratch_folder, "", limits.AUDIO_SECONDS, charged=False)
    except HearthError as error:
        if error.status not in (400, 403, 413):
            raise
        cause = error.fields.get("cause", error.message).rstrip(".")
        return Document(problem=f"is a recording that cannot be read. {cause}", owner_fix=error.owner_fix)
    return Document((Page(text or "[No speech was heard.]"),))


def _checked(options: TranscriptionOptions, model: Model) -> TranscriptionOptions:
    """The options with Whisper's code for the language. Apps send en-US, en_GB and EN."""
    code = re.split("[-_]", options.language.strip().lower())[0]
    code = _WHISPERS_CODES.get(code, code)
    known = model.info.metadata["general.languages"]
    if code and code not in known:
        message = (
            f"{model.name} does not know that language. Give one of these codes: {' '.join(sorted(known))}."
        )
        raise HearthError(message, code="unsupported_language", param="language")
    if options.translate and (known == ["en"] or "turbo" in model.entry.source.lower()):
        raise HearthError(
            f"{model.name} was not trained to translate. Use openai/whisper-small.", param="model"
        )
    return replace(options, language=code)
