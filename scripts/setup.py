"""Bring .venv up to date: `python3 -m scripts.setup [--dev]`. Standard library only.

Old Pythons must be able to import this file, so that they reach the message that says they are too old.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from hearthd import machine
from scripts import compiler, native
from scripts.native import ROOT, SetupError

TRIM = ROOT / "scripts" / "trim.cmake"
FLAGS = "-DMTMD_VIDEO=OFF -DGGML_RPC=ON"


def say(text: str) -> None:
    print(text, file=sys.stderr)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def wheel_folder(cmake_args: str) -> Path:
    """pip's own wheel cache ignores CMAKE_ARGS, so it would hand a CPU build to someone asking for CUDA."""
    recipe = [line for line in TRIM.read_text().splitlines() if not line.startswith("#")]
    system = (sys.platform, platform.machine(), platform.libc_ver(), machine.cpu_features())
    key = digest(recipe, FLAGS, cmake_args.split(), system)
    return native.build_home() / f"wheel-{native.version()}-{key}"


def build_wheel(python: Path, cmake_args: str) -> Path:
    folder = wheel_folder(cmake_args)
    if not any(folder.glob("*.whl")):
        compiler.require_compiler()
        say("Compiling llama.cpp, once. It takes 3 to 5 minutes on two cores; a GPU build takes longer.")
        # The user's flags come last, so that they win.
        flags = f"-DCMAKE_PROJECT_llama_cpp_INCLUDE={shlex.quote(str(TRIM))} {FLAGS} {cmake_args}"
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # Not from source_tree(): the build writes its libraries into the tree that it is given.
            archive = native.download_archive(Path(scratch), str(python))
            options = ["--verbose", "--no-deps", "--no-cache-dir", "--wheel-dir", scratch]
            command = [str(python), "-m", "pip", "wheel", *options, str(archive)]
            compiler.run_build(command, folder / "build.log", {"CMAKE_ARGS": flags.strip()})
            wheel = next(Path(scratch).glob("*.whl"))
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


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


def update_binding(python: Path, state: dict[str, str]) -> None:
    """An unset CMAKE_ARGS means "as before", so that a plain `make run` keeps a GPU build."""
    present = installed(python, "llama_cpp_python")
    if present and "wheel" not in state and "CMAKE_ARGS" not in os.environ:
        if present == native.version():
            return  # The user installed it, with flags that we cannot know.
        say(f"Replacing llama-cpp-python {present} with a CPU build. For a GPU build, set CMAKE_ARGS.")
    cmake_args = os.environ.get("CMAKE_ARGS", state.get("cmake_args", ""))
    wanted = wheel_folder(cmake_args).name
    if present == native.version() and state.get("wheel") == wanted:
        return
    say(f"Installing llama-cpp-python {native.version()} with CMAKE_ARGS={shlex.quote(cmake_args)}")
    install(python, "--no-deps", "--force-reinstall", build_wheel(python, cmake_args))
    state.update(cmake_args=cmake_args, wheel=wanted)


def build_kernels(python: Path, code: Path) -> None:
    """Takes seconds, and only after a change. If it fails it says why, and hearthd runs without them."""
    subprocess.run([python, "-B", "-m", "hearthd.runtime.llama.kernels.build"], cwd=code)


def update(venv: Path, requirements: list[Path]) -> None:
    python, record = venv / "bin" / "python", venv / "hearthd-setup.json"
    state: dict[str, str] = json.loads(record.read_text()) if record.exists() else {}
    if not installed(python, "pip"):
        create_venv(venv)
        state = {"cmake_args": state.get("cmake_args", "")}
    try:
        # The binding goes first. Otherwise pip would compile its own, untrimmed.
        update_binding(python, state)
        for file in requirements:
            name, key = os.path.relpath(file, venv.parent), digest(file.read_text())
            if state.get(name) != key:
                say(f"Installing the packages in {name}. It takes about a minute.")
                install(python, "-r", file)
                state[name] = key
        build_kernels(python, requirements[0].parent)
    finally:
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(state))
        draft.replace(record)


def main() -> None:
    parser = argparse.ArgumentParser(description="Bring .venv up to date.")
    parser.add_argument("--dev", action="store_true", help="add the tools for tests and benchmarks")
    dev = [ROOT / "tests" / "requirements.txt"] if parser.parse_args().dev else []
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit(
            f"hearthd needs Python 3.11 or newer, and this is {platform.python_version()}. Install it with: "
            f"{compiler.install_command('python3.11')}\nThen run: make run PYTHON=python3.11"
        )
    try:
        update(ROOT / ".venv", [ROOT / "requirements.txt", *dev])
    except (SetupError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
