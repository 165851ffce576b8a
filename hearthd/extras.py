"""The parts that are installed only when they are wanted: speech and OCR."""

import os
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from hearthd import installed
from hearthd.errors import HearthError

Extra = Literal["voice", "ocr"]

_MODULES = {
    "voice": (
        "ctranslate2",
        "onnxruntime",
        "tokenizers",
        "pymicro_vad",
        "python_multipart",
        "babel",
        "unicode_rbnf",
    ),
    "ocr": ("rapidocr", "onnxruntime"),
}
_PROGRAMS = {"transcription": ("ffmpeg",), "speech": ("ffmpeg", "espeak-ng")}


def is_installed(extra: Extra) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def require_for(kind: str) -> None:
    """Does nothing for a kind of model that needs no extra."""
    steps = []
    if kind in _PROGRAMS and not is_installed("voice"):
        steps.append(f"Add its packages with `{install_command('voice')}`.")
    if missing := missing_programs(kind):
        steps.append(f"Install {' and '.join(missing)}, as with `sudo apt install {' '.join(missing)}`.")
    if steps:
        raise HearthError(
            "Speech needs the voice extra.", owner_fix=" ".join(steps), code="voice_extra_missing"
        )


def missing_for_speech() -> str:
    """One command that installs all that speech lacks. It is empty if nothing is lacking."""
    programs = missing_programs("speech")
    if installed.is_container():
        return "" if is_installed("voice") and not programs else install_command("voice")
    steps = [shlex.join(["sudo", "apt", "install", *programs])] if programs else []
    if not is_installed("voice"):
        steps.append(install_command("voice"))
    return " && ".join(steps)


def missing_programs(kind: str) -> list[str]:
    return [name for name in _PROGRAMS.get(kind, ()) if not shutil.which(name)]


def install_command(extra: Extra) -> str:
    """For this kind of install."""
    code = Path(__file__).resolve().parents[1]
    if os.environ.get("INVOKED_AS") == "sudo hearthd":
        return f"sudo hearthd install --{extra}"
    if installed.is_container():
        wanted = [name for name in ("voice", "ocr") if name == extra or is_installed(name)]
        arguments = " ".join(f"--build-arg {name.upper()}=1" for name in wanted)
        return f"docker compose build {arguments} && docker compose up --detach"
    if Path(sys.prefix).resolve() == (code / ".venv").resolve():
        return shlex.join(["make", "-C", str(code), extra])
    name = f"requirements-{extra}.txt"
    requirements = str(next(code.glob(f"hearthd_app/{name}"), code / name))
    if "UV" in os.environ:
        return shlex.join(["uv", "run", "--with-requirements", requirements, "hearthd.py"])
    return shlex.join([sys.executable, "-m", "pip", "install", "-r", requirements])
