"""The Wyoming protocol, for Home Assistant. It has no keys, so only trusted addresses are served.

An event is a line of JSON, which may announce more JSON and a payload after it.
"""

import asyncio
import contextlib
import logging
import socket
import time
import wave
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import Field

from hearthd import __version__, limits
from hearthd.api.services import Services
from hearthd.api.speech.names import chosen, chosen_voice
from hearthd.errors import HearthError, for_the_user
from hearthd.hosting.model import Model
from hearthd.http.body import Body, parse_json, validate
from hearthd.protocol.speech import SAMPLE_BYTES, SPEAKING_RATE
from hearthd.serving.caller import trusted_caller
from hearthd.serving.speech.codecs import scratch_file
from hearthd.serving.speech.speaking import Delivery, all_at_once, language_of, speak, voice_for
from hearthd.serving.speech.transcription import text_of
from hearthd.serving.work import Purpose, Work

log = logging.getLogger("hearthd.requests")

_JSON_BYTES = 128 << 10
_PAYLOAD_BYTES = 1 << 20
_CONNECTIONS = 64
_SILENT_SECONDS = 300  # A streamed answer may wait this long for a model's next words.
_CHUNK_BYTES = 8192
_GONE = (ConnectionError, asyncio.IncompleteReadError, TimeoutError)
_SPOKEN = {"rate": SPEAKING_RATE, "width": SAMPLE_BYTES, "channels": 1}


class _Header(Body):
    type: str
    data: dict[str, Any] = Field(default_factory=dict)
    data_length: int = Field(0, ge=0, le=_JSON_BYTES)
    payload_length: int = Field(0, ge=0, le=_PAYLOAD_BYTES)


class _Choice(Body):
    name: str = ""
    language: str = ""
    speaker: str = ""


class _Format(Body):
    rate: int = Field(ge=4000, le=192_000)
    width: int = Field(ge=1, le=4)
    channels: int = Field(ge=1, le=8)


class _Text(Body):
    text: str = Field("", max_length=limits.SPEECH_CHARACTERS)
    voice: _Choice = Field(default_factory=_Choice)


@dataclass(frozen=True)
class _Event:
    type: str
    data: dict[str, Any]
    payload: bytes


class WyomingServer:
    def __init__(self, ctx: Services, sock: socket.socket) -> None:
        self._ctx = ctx
        self._socket = sock
        self._server: asyncio.Server | None = None
        self._open: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._accept, sock=self._socket, limit=_JSON_BYTES)

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = (writer.get_extra_info("peername") or [""])[0]
        if not self._ctx.trust.covers(address):
            log.info("%s wyoming refused: the address is not in --trust-network", address)
            writer.close()
        elif len(self._open) >= _CONNECTIONS:
            log.warning("%s wyoming refused: %d connections are open", address, _CONNECTIONS)
            writer.close()
        else:
            task = asyncio.create_task(_Connection(self._ctx, address, reader, writer).serve())
            self._open.add(task)
            task.add_done_callback(self._open.discard)


class _Connection:
    def __init__(
        self, ctx: Services, address: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._ctx = ctx
        self._address = address
        self._reader = reader
        self._writer = writer

    async def serve(self) -> None:
        with contextlib.closing(self._writer), contextlib.suppress(*_GONE):
            try:
                await self._answer_events()
            except _GONE:
                self._writer.transport.abort()
            except Exception as failure:
                error = for_the_user(failure)
                log.info("%s wyoming error=%s", self._address, error.code)
                await self._send("error", {"text": error.message, "code": error.code})
                await self._discard_the_rest()

    async def _answer_events(self) -> None:
        choice = _Choice()
        while True:
            event = await self._receive()
            match event:
                case _Event("describe"):
                    await self._send("info", await self._describe())
                case _Event("ping"):
                    await self._send("pong", event.data)
                case _Event("transcribe"):
                    choice = validate(_Choice, event.data)
                case _Event("audio-start" | "audio-chunk"):
                    await self._send("transcript", {"text": await self._transcribe(choice, event)})
                    choice = _Choice()
                case _Event("synthesize"):
                    asked = validate(_Text, event.data)
                    await self._speak(asked.voice, all_at_once(asked.text))
                case _Event("synthesize-start"):
                    await self._speak(validate(_Text, event.data).voice, self._streamed_text())
                    await self._send("synthesize-stopped", {})

    async def _describe(self) -> dict[str, Any]:
        def about(name: str, **details: object) -> dict[str, Any]:
            maker = {"name": "hearthd", "url": self._ctx.url}
            facts = {"name": name, "description": name, "version": __version__, "installed": True}
            return facts | {"attribution": maker} | details

        def languages(model: Model) -> list[str]:
            return list(model.info.metadata.get("general.languages", []))

        with self._work("other") as work:
            models = await work.allowed_models.listing()
        listeners = [
            about(model.name, languages=languages(model)) for model in models if model.kind == "transcription"
        ]
        voices = [
            about(model.name, languages=[language_of(model)]) for model in models if model.kind == "speech"
        ]
        return {
            "asr": [about("hearthd", models=listeners)] if listeners else [],
            "tts": [about("hearthd", voices=voices, supports_synthesize_streaming=True)] if voices else [],
        }

    async def _transcribe(self, choice: _Choice, event: _Event) -> str:
        audio = validate(_Format, event.data)
        bytes_a_second = audio.rate * audio.width * audio.channels
        most_bytes = min(limits.BODY_BYTES, limits.UTTERANCE_SECONDS * bytes_a_second)
        with self._work("audio") as work, scratch_file(self._ctx.settings.state_dir) as file:
            model = chosen(work, choice.name, "transcription")
            # These load while the person talks. The voice is likely to be wanted for the answer.
            wanted = [model]
            with contextlib.suppress(HearthError):
                wanted.append(voice_for(work, choice.language[:2]))
            loading = asyncio.gather(*(each.load(work.requester) for each in wanted), return_exceptions=True)
            try:
                with wave.open(file, "wb") as sound:
                    sound.setparams((audio.channels, audio.width, audio.rate, 0, "NONE", ""))
                    while event.type != "audio-stop":
                        if file.tell() > most_bytes:
                            raise HearthError("That is too long for a command.", code="audio_too_long")
                        sound.writeframesraw(event.payload)
                        event = await self._receive()
                return await text_of(
                    work, model, file, self._ctx.settings.state_dir, choice.language, limits.UTTERANCE_SECONDS
                )
            finally:
                loading.cancel()
                await asyncio.gather(loading, return_exceptions=True)

    async def _streamed_text(self) -> AsyncGenerator[str, None]:
        """The client also sends the whole text, for servers that cannot stream. That event is ignored."""
        length = 0
        while True:
            event = await self._receive()
            if event.type == "synthesize-stop":
                return
            if event.type == "synthesize-chunk":
                text = validate(_Text, event.data).text
                length += len(text)
                if length > limits.SPEECH_CHARACTERS:
                    raise HearthError(f"Speech may have {limits.SPEECH_CHARACTERS:,} characters.")
                yield text

    async def _speak(self, voice: _Choice, texts: AsyncIterable[str]) -> None:
        with self._work("audio") as work:
            model = chosen_voice(work, voice.name) if voice.name else voice_for(work, voice.language[:2])
            await self._send("audio-start", _SPOKEN)
            async for audio in speak(work, model, texts, Delivery(voice.speaker)):
                for start in range(0, len(audio), _CHUNK_BYTES):
                    await self._send("audio-chunk", _SPOKEN, audio[start : start + _CHUNK_BYTES])
            await self._send("audio-stop", {})

    @contextlib.contextmanager
    def _work(self, purpose: Purpose) -> Iterator[Work]:
        caller = trusted_caller(self._ctx.key_cache, self._address)
        started = time.monotonic()
        work = self._ctx.admission.admit(caller, purpose)
        try:
            yield work
        finally:
            if work.charged:
                log.info(
                    "%s wyoming %s %.2fs", self._address, work.progress()["model"], time.monotonic() - started
                )
            work.close()

    async def _receive(self) -> _Event:
        async with asyncio.timeout(_SILENT_SECONDS):
            try:
                line = await self._reader.readuntil()
            except asyncio.LimitOverrunError:
                raise HearthError(f"An event's line may have {_JSON_BYTES:,} bytes.") from None
            header = validate(_Header, parse_json(line, "An event"))
            more = await self._reader.readexactly(header.data_length)
            payload = await self._reader.readexactly(header.payload_length)
        data: dict[str, Any] = {}
        if more:
            data = validate(_Header, {"type": "", "data": parse_json(more, "An event's data")}).data
        return _Event(header.type, header.data | data, payload)

    async def _send(self, kind: str, data: dict[str, Any], payload: bytes = b"") -> None:
        if self._writer.is_closing():
            raise ConnectionError
        more = orjson.dumps(data)
        header = {"type": kind, "data_length": len(more), "payload_length": len(payload)}
        self._writer.write(orjson.dumps(header) + b"\n" + more + payload)
        async with asyncio.timeout(limits.SEND_SECONDS):
            await self._writer.drain()

    async def _discard_the_rest(self) -> None:
        """Closing with unread audio would reset the connection, and the error would never be seen."""
        self._writer.write_eof()
        async with asyncio.timeout(limits.HEADER_SECONDS):
            while await self._reader.read(_PAYLOAD_BYTES):
                pass
