"""A virtual environment: making it, and installing packages in it. Standard library only."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from pathlib import Path

from scripts import compiler
from scripts.native import SetupError, say


def installed(python: Path, package: str) -> str | None:
    if not python.exists():
        return None
    code = f"from importlib.metadata import version; print(version({package!r}))"
    result = subprocess.run([python, "-c", code], capture_output=True, text=True)
    return result.stdout.strip() or None


def install(python: Path, *arguments: str | Path) -> None:
    options = ["--quiet", "--disable-pip-version-check"]
    if subprocess.run([python, "-m", "pip", "install", *options, *arguments]).returncode:
        raise SetupError("pip could not install the packages: see its message above.")


def create_venv(venv: Path) -> None:
    if importlib.util.find_spec("ensurepip") is None:
        command = compiler.install_command("venv")
        raise SetupError(f"This Python cannot make virtual environments. Add that with: {command}")
    say(f"Making {venv}")
    # venv keeps links that exist, even when the Python that they point to has been removed.
    for link in venv.glob("bin/python*"):
        if not link.exists():
            link.unlink()
    if subprocess.run([sys.executable, "-m", "venv", venv]).returncode:
        raise SetupError(f"Could not make {venv}: see the message above.")
