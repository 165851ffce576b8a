"""What speech needs beyond the base install."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from hearthd.errors import HearthError

_MODULES = ("ctranslate2", "onnxruntime", "tokenizers", "pymicro_vad", "python_multipart")
_PROGRAMS = {"transcription": ("ffmpeg",), "speech": ("ffmpeg", "espeak-ng")}


def require(kind: str) -> None:
    """Does nothing for a kind that needs no extra."""
    steps = []
    if kind in _PROGRAMS and not all(map(find_spec, _MODULES)):
        steps.append(f"Add its packages with `{_command()}`.")
    missing = [name for name in _PROGRAMS.get(kind, ()) if not shutil.which(name)]
    if missing:
        steps.append(f"Install {' and '.join(missing)}, as with `sudo apt install {' '.join(missing)}`.")
    if steps:
        raise HearthError(
            "Speech needs the voice extra.", owner_fix=" ".join(steps), code="voice_extra_missing"
        )


def _command() -> str:
    code = Path(__file__).resolve().parents[2]
    if os.environ.get("INVOKED_AS") == "sudo hearthd":
        return "sudo hearthd install --voice"
    if os.environ.get("INVOKED_AS", "").startswith("docker"):
        return "docker compose build --build-arg VOICE=1"
    if Path(sys.prefix).resolve() == (code / ".venv").resolve():
        return "make voice"
    requirements = next(code.glob("hearthd_app/requirements-voice.txt"), code / "requirements-voice.txt")
    if "UV" in os.environ:
        return f"uv run --with-requirements {requirements} hearthd.py"
    return f"{sys.executable} -m pip install -r {requirements}"
