"""Reads and writes audio formats with the program ffmpeg, which is GPL and so is never imported."""

import asyncio
import contextlib
import re
import struct
import wave
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import SpooledTemporaryFile
from types import MappingProxyType
from typing import IO, Any

from hearthd import extras, limits
from hearthd.errors import HearthError, disk_full
from hearthd.protocol.speech import HEARING_RATE, SAMPLE_BYTES, SPEAKING_RATE

BYTES_A_SECOND = HEARING_RATE * SAMPLE_BYTES

# Each format's content type, and ffmpeg's options for it.
FORMATS = MappingProxyType(
    {
        "mp3": ("audio/mpeg", "-b:a 64k -f mp3"),
        "opus": ("audio/ogg", "-c:a libopus -b:a 32k -page_duration 100000 -f ogg"),
        "aac": ("audio/aac", "-b:a 64k -f adts"),
        "flac": ("audio/flac", "-f flac"),
        "wav": ("audio/wav", "-bitexact -f wav"),
        "pcm": ("audio/pcm", ""),
    }
)
# A playlist could name other files on the server, so only containers that hold their own sound are read.
_CONTAINERS = "wav,w64,mp3,ogg,flac,mov,matroska,aac,amr,caf,aiff,asf,mpeg,mpegts,avi"
_STATED_LENGTH = re.compile(rb"  Duration: (\d+):(\d+):(\d+)")
# The mid channel is the sum of left and right, and the side channel is their difference.
_MID = 0
_SIDE = 1
_MID_AND_SIDE = (
    f"aformat=channel_layouts=stereo:sample_rates={HEARING_RATE},"
    "pan=stereo|c0=0.5*c0+0.5*c1|c1=0.5*c0-0.5*c1,"
    "astats=measure_overall=none:measure_perchannel=RMS_level"
)
_LEVEL = re.compile(rb"\] RMS level dB: (-inf|-?\d+\.\d+)")
_CANCELLED_DECIBELS = 6
_REPORT_BYTES = 4096
_SPOOLED_BYTES = 1 << 20  # Enough that a spoken command never reaches the disk.


def scratch_file(folder: Path) -> IO[bytes]:
    """The file has no name, so not even a crash leaves it behind."""
    return SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(folder))


@dataclass(frozen=True)
class Recording:
    """Samples as Whisper takes them, somewhere in a file."""

    file: IO[bytes]
    offset: int
    size: int

    @property
    def seconds(self) -> float:
        return self.size / BYTES_A_SECOND

    def read(self, start: int, seconds: int) -> bytes:
        self.file.seek(self.offset + start)
        return self.file.read(min(seconds * BYTES_A_SECOND, self.size - start))


@contextlib.asynccontextmanager
async def decoded(file: IO[bytes], folder: Path, most_seconds: int) -> AsyncIterator[Recording]:
    """Tells the format from the bytes, since apps label files wrongly."""
    with scratch_file(folder) as samples:
        recording = _as_it_is(file) or await _convert(file, samples, most_seconds)
        if recording.seconds > most_seconds:
            raise _too_long(most_seconds)
        yield recording


def _as_it_is(file: IO[bytes]) -> Recording | None:
    """Home Assistant and the page send what Whisper takes. Starting ffmpeg would add a tenth of a second."""
    end = file.seek(0, 2)
    file.seek(0)
    with (
        contextlib.suppress(wave.Error, EOFError, RuntimeError, struct.error),
        wave.open(file, "rb") as sound,
    ):
        if sound.getparams()[:3] == (1, SAMPLE_BYTES, HEARING_RATE):
            present = (end - file.tell()) // SAMPLE_BYTES  # A streamed file's header has no true length.
            return Recording(file, file.tell(), min(sound.getnframes() or present, present) * SAMPLE_BYTES)
    return None


async def _convert(file: IO[bytes], samples: IO[bytes], most_seconds: int) -> Recording:
    report = await _decode(file, samples, most_seconds, _MID)
    levels = [float(level) for level in _LEVEL.findall(report)]
    if len(levels) == 2 and levels[_SIDE] > levels[_MID] + _CANCELLED_DECIBELS:
        # One channel is inverted, as with a miswired microphone, so the voice cancels out in their sum.
        samples.seek(0)
        samples.truncate()
        await _decode(file, samples, most_seconds, _SIDE)
    return Recording(samples, 0, samples.seek(0, 2))


async def _decode(file: IO[bytes], samples: IO[bytes], most_seconds: int, channel: int) -> bytes:
    """Writes the mid or the side channel. Returns the end of ffmpeg's report, which has both their levels."""
    reading = f"-protocol_whitelist file -format_whitelist {_CONTAINERS} -i /dev/stdin -vn"
    filters = f"{_MID_AND_SIDE},pan=mono|c0=c{channel}"
    writing = f"-t {most_seconds + 1} -af {filters} -f s16le -timelimit {limits.AUDIO_DECODER_SECONDS}"
    ending = b""
    file.seek(0)
    async with _ffmpeg(
        "transcription", f"{reading} {writing}", stdin=file, stdout=samples, stderr=PIPE
    ) as process:
        assert process.stderr
        length_checked = False
        while report := await process.stderr.read(1 << 16):
            ending = (ending + report)[-_REPORT_BYTES:]
            stated = _STATED_LENGTH.search(report)
            if stated and not length_checked:
                length_checked = True
                hours, minutes, seconds = map(int, stated.groups())
                # Twice the limit is allowed here, because ffmpeg guesses some files' lengths.
                if 3600 * hours + 60 * minutes + seconds > 2 * most_seconds:
                    raise _too_long(most_seconds)
            if b"No space left" in report:
                raise disk_full()
        status = await process.wait()
    if status or not samples.seek(0, 2):
        message = "That file is damaged, or holds no sound. Send WAV, MP3, M4A, Ogg, WebM or FLAC."
        raise HearthError(message, code="invalid_audio", param="file")
    return ending


async def encoded(speech: AsyncGenerator[bytes, None], name: str) -> AsyncGenerator[bytes, None]:
    """The speech in one of FORMATS, encoded as it arrives."""
    async with contextlib.aclosing(speech):
        if name == "pcm":
            async for audio in speech:
                yield audio
            return
        reading = f"-probesize 32 -analyzeduration 0 -f s16le -ar {SPEAKING_RATE} -ac 1 -i pipe:0"
        _, writing = FORMATS[name]
        options = f"{reading} {writing} -flush_packets 1"
        async with _ffmpeg("speech", options, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:
            assert process.stdin and process.stdout
            feeding = asyncio.create_task(_feed(speech, process))
            try:
                while data := await process.stdout.read(1 << 16):
                    yield data
                await feeding
            finally:
                feeding.cancel()
                await asyncio.gather(feeding, return_exceptions=True)
            if await process.wait():
                raise HearthError(f"This server's ffmpeg cannot write {name}. Ask for wav.", status=500)


async def _feed(speech: AsyncIterator[bytes], process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    try:
        async for audio in speech:
            process.stdin.write(audio)
            await process.stdin.drain()
        process.stdin.close()
    except ConnectionError:
        pass  # ffmpeg has ended, and `encoded` checks its exit status.
    except Exception:
        process.kill()  # Or ffmpeg would write a header, and the error would be too late for an HTTP status.
        raise


@contextlib.asynccontextmanager
async def _ffmpeg(kind: str, options: str, **streams: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    command = f"ffmpeg -nostdin -hide_banner -nostats -threads 1 {options} pipe:1".split()
    try:
        process = await asyncio.create_subprocess_exec(*command, **streams)
    except FileNotFoundError:
        extras.require_for(kind)
        raise
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        if process.stdin:
            process.stdin.close()
        for pipe in filter(None, (process.stdout, process.stderr)):
            await pipe.read()  # asyncio never sees a full pipe close.


def _too_long(most_seconds: int) -> HearthError:
    message = f"A recording may last {most_seconds // 60} minutes. Send it in parts."
    return HearthError(message, status=413, code="audio_too_long", param="file")
