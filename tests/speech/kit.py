"""Speech that the tests make themselves, with espeak-ng and ffmpeg."""

import io
import re
import subprocess
import tempfile
import wave
from functools import cache
from pathlib import Path

import numpy as np

WHISPER, VOICE = "openai/whisper-base", "rhasspy/piper-voices:en_US-ljspeech-medium"
COMMAND = "turn off the lights in the kitchen"


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def converted(data, suffix, *options, reading=()):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "in")).write_bytes(data)
        command = ["ffmpeg", "-v", "error", *reading, "-i", source, *options, f"{source}.{suffix}"]
        subprocess.run(command, check=True)
        return Path(f"{source}.{suffix}").read_bytes()


def samples_of(data, reading=()):
    return converted(data, "raw", "-f", "s16le", "-ar", "16000", "-ac", "1", reading=reading)


@cache
def said(text, voice="en-us"):
    """Samples at 16 kHz."""
    return samples_of(subprocess.check_output(["espeak-ng", "-s", "140", "-v", voice, "--stdout", text]))


def silence(seconds):
    return bytes(2 * int(16000 * seconds))


def noise(seconds):
    return np.random.default_rng(0).normal(0, 2000, 16000 * seconds).astype("<i2").tobytes()


def wav(samples, rate=16000):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples)
    return file.getvalue()


def post(server, data, headers=None, **fields):
    files = {"file": ("audio.wav", data, "audio/wav")}
    return server.http.post("/v1/audio/transcriptions", files=files, data=fields, headers=headers)


def heard(server, data, **fields):
    return words(post(server, data, **{"language": "en"} | fields).raise_for_status().json()["text"])


def port_of(server, what):
    return int(re.search(rf"{what} is (?:at \S+:|on port )(\d+)", server.log)[1])
