"""Speech that the tests make themselves, with Piper and ffmpeg."""

import io
import json
import os
import re
import subprocess
import tempfile
import wave
from functools import cache
from pathlib import Path

import numpy as np

from hearthd.machine import cache_home
from hearthd.models.bundle import read_bundle, write_bundle
from hearthd.models.find import find_model
from hearthd.models.header import read_metadata
from hearthd.models.kinds import PIPER
from hearthd.protocol.speech import Speak

WHISPER, VOICE = "openai/whisper-base", "rhasspy/piper-voices:en_US-ljspeech-medium"
VOICE_KEYS = ("general.name", "general.languages")
COMMAND = "the weather is warm today"


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def converted(data, suffix, *options):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "in")).write_bytes(data)
        command = ["ffmpeg", "-v", "error", "-i", source, *options, f"{source}.{suffix}"]
        subprocess.run(command, check=True)
        return Path(f"{source}.{suffix}").read_bytes()


def samples_of(data):
    return converted(data, "raw", "-f", "s16le", "-ar", "16000", "-ac", "1")


def fetched(name):
    return find_model(name, cache_dir=cache_home(), state_dir=Path(os.devnull), progress=lambda *_: None).path


@cache
def steady_voice():
    """The voice's files. With no noise, it says a text the same way each time, so Whisper hears the same."""
    files = read_bundle(fetched(VOICE))
    config = json.loads(files["voice.json"])
    config["inference"] |= {"noise_scale": 0, "noise_w": 0}
    return files | {"voice.json": json.dumps(config).encode()}


def write_steady_voice(folder):
    for name, data in steady_voice().items():
        (folder / name).write_bytes(data)
    original = fetched(VOICE)
    metadata = {key: value for key, value in read_metadata(original).items() if key in VOICE_KEYS}
    write_bundle(folder / original.name, PIPER, metadata, [folder / name for name in steady_voice()])
    return folder / original.name


@cache
def said(text):
    """Samples at 16 kHz."""
    from hearthd.runtime.speech.piper import Piper

    samples = Piper(steady_voice(), 1).run(Speak(f"{text}.", "", 0.9, True), lambda: True, shared=False)
    return samples_of(wav(samples, 24000))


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
