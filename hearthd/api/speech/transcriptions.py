"""POST /v1/audio/transcriptions and /translations."""

import math
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field
from sanic import HTTPResponse

from hearthd import extras, limits
from hearthd.api.common.answering import error_body
from hearthd.api.context import Request
from hearthd.api.speech.names import chosen
from hearthd.errors import HearthError
from hearthd.http.body import Body, validate
from hearthd.http.stream import Frames, comment, event, json_reply, write_stream
from hearthd.protocol.speech import Segment, Transcript, TranscriptionOptions
from hearthd.serving.speech.codecs import decoded, scratch_file
from hearthd.serving.speech.transcription import transcribe

_LISTS = ("timestamp_granularities", "keywords", "languages", "include")


class _Form(Body):
    model: str = ""
    language: str = ""
    languages: list[str] = Field(default_factory=list)  # The recording may be in any of these.
    prompt: str = ""
    keywords: list[str] = Field(default_factory=list)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    include: list[str] = Field(default_factory=list)
    stream: bool = False

    def to_options(self, *, translate: bool) -> TranscriptionOptions:
        if self.include:
            raise HearthError(
                "include is not supported. verbose_json has each segment's logprob.", param="include"
            )
        if self.stream and self.response_format not in ("json", "text"):
            raise HearthError("A stream has only text. Leave out stream or response_format.", param="stream")
        wants_words = "word" in self.timestamp_granularities
        if wants_words and self.response_format != "verbose_json":
            message = "Only verbose_json has the times of words. Set response_format to that."
            raise HearthError(message, param="timestamp_granularities")
        language = self.language or (self.languages[0] if len(self.languages) == 1 else "")
        prompt = f"{', '.join(self.keywords)}. {self.prompt}" if self.keywords else self.prompt
        timestamps: Literal["none", "segment", "word"]
        if wants_words:
            timestamps = "word"
        elif self.response_format in ("json", "text"):
            timestamps = "none"
        else:
            timestamps = "segment"
        return TranscriptionOptions(language, translate, prompt, self.temperature, timestamps)


async def transcribe_file(request: Request) -> HTTPResponse | None:
    return await _answer(request, translate=False)


async def translate_file(request: Request) -> HTTPResponse | None:
    return await _answer(request, translate=True)


async def _answer(request: Request, *, translate: bool) -> HTTPResponse | None:
    request.all_models.choose("", "transcription")  # Without a model, refuse before a long upload.
    extras.require_for("transcription")
    from hearthd.http.forms import read_form

    folder = request.settings.state_dir
    with scratch_file(folder) as file:
        fields = await read_form(request, file)
        given = {name: values if name in _LISTS else values[-1] for name, values in fields.items()}
        form = validate(_Form, given)
        model = chosen(request.work, form.model, "transcription")
        options = form.to_options(translate=translate)
        async with decoded(file, folder, limits.AUDIO_SECONDS) as recording:
            windows = transcribe(request.work, model, recording, options)
            first = await anext(windows, Transcript(0, ""))  # A failure this early can still set the status.
            if form.stream:
                await write_stream(request, _events(first, windows), lambda error: event(error_body(error)))
                return None
            transcripts = [first, *[transcript async for transcript in windows]]
    return _reply(transcripts, form.response_format, options, recording.seconds)


async def _events(first: Transcript, others: AsyncIterator[Transcript]) -> Frames:
    text = ""
    transcript: Transcript | None = first
    while transcript:
        for segment in transcript.segments:
            delta = segment.text if text else segment.text.lstrip()
            text += delta
            yield event({"type": "transcript.text.delta", "delta": delta})
        if not transcript.segments:
            yield comment("listening")
        transcript = await anext(others, None)
    yield event({"type": "transcript.text.done", "text": text})


def _reply(
    heard: list[Transcript], shape: str, options: TranscriptionOptions, seconds: float
) -> HTTPResponse:
    segments = [segment for transcript in heard for segment in transcript.segments]
    text = "".join(segment.text for segment in segments).strip()
    if shape in ("text", "srt", "vtt"):
        text = f"{text}\n" if shape == "text" else _subtitles(segments, shape)
        return HTTPResponse(text, content_type="text/plain; charset=utf-8")
    reply: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    if shape == "verbose_json":
        reply |= {
            "task": "translate" if options.translate else "transcribe",
            "language": heard[-1].language,
            "duration": round(seconds, 2),
            "segments": [
                {"id": index, "seek": 0, **asdict(segment)} for index, segment in enumerate(segments)
            ],
        }
    if options.timestamps == "word":
        reply["words"] = [word for transcript in heard for word in transcript.words]
    return json_reply(reply)


def _subtitles(segments: list[Segment], shape: str) -> str:
    def moment(seconds: float) -> str:
        minutes, thousandths = divmod(round(1000 * seconds), 60_000)
        written = f"{minutes // 60:02}:{minutes % 60:02}:{thousandths / 1000:06.3f}"
        return written.replace(".", ",") if shape == "srt" else written

    blocks = ["WEBVTT\n\n"] if shape == "vtt" else []
    for number, segment in enumerate(segments, 1):
        text = segment.text.strip().replace("-->", "->")
        blocks.append(f"{number}\n{moment(segment.start)} --> {moment(segment.end)}\n{text}\n\n")
    return "".join(blocks)
