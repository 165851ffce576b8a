"""Compiles the kernels for this CPU, once. Standard library only, so that set-up can run it quickly."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from hearthd import machine
from hearthd.errors import HearthError

BINDING_VERSION = "0.3.38"  # The one whose private structures tensor.h and plugin.cpp mirror.
SOURCES = Path(__file__).parent
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-Wall", "-Wextra")

_LINK = ("-shared", "-fPIC", "-fvisibility=hidden")
_PATIENCE_SECONDS = 300


def library() -> Path:
    """The compiled kernels: set-up's copy in the Python environment, or else one in the cache."""
    installed = _installed_folder() / _file_name()
    return installed if os.access(installed, os.R_OK) else _build(machine.cache_home() / "kernels")


def _installed_folder() -> Path:
    return Path(sys.prefix, "lib", "hearthd")


def _file_name() -> str:
    """Changes with the sources, and with the CPU: a build for another could hold illegal instructions."""
    if (found := version("llama_cpp_python")) != BINDING_VERSION:
        raise HearthError(
            f"they need llama-cpp-python {BINDING_VERSION}, and this is {found}. Install that version"
        )
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    recipe = (sources, FLAGS, _LINK, platform.machine(), machine.cpu_features())
    return f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"


def _build(folder: Path) -> Path:
    target = folder / _file_name()
    if os.access(target, os.R_OK):
        return target
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    # llama.cpp's symbols are found when the library is loaded.
    late = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, target.name)
            command = [*compiler, *FLAGS, *_LINK, native, *late, SOURCES / "plugin.cpp", "-o", draft]
            result = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS)
            if result.returncode:
                lines = result.stderr.splitlines() or [f"status {result.returncode}"]
                cause = next((line for line in lines if "error" in line), lines[-1])
                raise HearthError(f"{compiler[0]} could not compile them: {cause}")
            with draft.open("rb") as file:
                os.fsync(file.fileno())  # Loading a library that a power cut has shortened ends the process.
            draft.replace(target)
    except (OSError, subprocess.TimeoutExpired) as error:
        no_compiler = getattr(error, "filename", None) == compiler[0]
        fix = "Install a C++ compiler, or name one in CXX" if no_compiler else f"Check {folder}"
        raise HearthError(f"they could not be built: {error}. {fix}") from error
    return target


if __name__ == "__main__":
    try:
        built = _build(_installed_folder())
    except HearthError as problem:
        sys.exit(f"hearthd's CPU kernels are not available, so it will be slower: {problem}.")
    for older in set(built.parent.glob("kernels-*.so")) - {built}:
        older.unlink()
