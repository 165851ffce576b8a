"""Installs each app once, in its own virtual environment, and runs it apart from the user's settings."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from hearthd.machine import cache_home

HERE = Path(__file__).parent


def find_python(variable, *versions):
    """Each app runs on only some versions of Python."""
    mine = [sys.executable] if "{}.{}".format(*sys.version_info) in versions else []
    names = [named] if (named := os.environ.get(variable)) else mine + [f"python{v}" for v in versions]
    for path in filter(None, map(shutil.which, names)):
        said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if said.startswith(tuple(f"Python {version}." for version in versions)):
            return path
    first = versions[0]
    pytest.fail(
        f"This app needs Python {' or '.join(versions)}. Put python{first} on PATH "
        f"(`.venv/bin/uv python install {first}` does), or run: make test-apps {variable}=/path/to/python",
        pytrace=False,
    )


def install(app, variable, *versions):
    """Returns the environment's bin folder. It is made again if the list changes or its Python is gone."""
    pins, venv = HERE / f"{app}.txt", cache_home() / "apps" / app
    done, python = venv / "installed.txt", venv / "bin/python"
    if not (python.exists() and done.exists() and done.read_text() == pins.read_text()):
        base = find_python(variable, *versions)
        shutil.rmtree(venv, ignore_errors=True)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--no-project", "--python", base, venv], check=True)
        subprocess.run([*uv, "pip", "install", "--python", python, "--no-deps", "-r", pins], check=True)
        shutil.copy(pins, done)
    return venv / "bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(command, folder, settings=None, **options):
    """The app inherits no variables: the developer's keys, proxies and databases stay out of it."""
    env = {"PATH": os.defpath, "HOME": str(folder), "TMPDIR": str(folder), **(settings or {})}
    with (folder / "app.log").open("w") as log:
        options = {"stdout": log, "stderr": log, "text": True, **options}
        with subprocess.Popen(list(map(str, command)), cwd=folder, env=env, **options) as process:
            try:
                yield process
            finally:
                process.kill()  # Its data is thrown away, so it has nothing to save.
