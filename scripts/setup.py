"""Bring .venv up to date: `python3 -m scripts.setup [--dev]`. Standard library only.

Old Pythons must be able to import this file, so that they reach the message that says they are too old.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from hearthd import machine
from scripts import compiler, native, portable, programs, zig
from scripts.binding import can_use_zig, install_binding, update_binding
from scripts.environment import create_venv, install, installed
from scripts.native import ROOT, SetupError, digest, say

EXTRAS = {"voice": "speech", "ocr": "the reading of scans and photos"}


@contextlib.contextmanager
def fetching(
    python: Path, requirements: list[Path], arguments: list[str], status: compiler.Status
) -> Iterator[None]:
    """Installs all but the binding, and then downloads models. What fails or is cut short is done later."""
    lines = (line for file in requirements for line in file.read_text().splitlines())
    wanted = [line for line in lines if line[:1].isalpha() and not line.startswith("llama-cpp-python")]
    code = "import sys; from hearthd.cli.fetch import main; main(sys.argv[1:])"
    install_packages = shlex.join([str(python), "-m", "pip", "install", "--quiet", *wanted])
    fetch_models = shlex.join([str(python), "-c", code, *arguments])
    # The empty line from `echo` tells `relay` that pip has finished.
    script = f"{install_packages} >/dev/null && echo && exec {fetch_models}"
    status.show("fetch", "Installing packages")
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        script, shell=True, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, text=True
    )
    pip_is_done = threading.Event()

    def relay() -> None:
        for line in process.stdout or ():
            pip_is_done.set()
            stage, _, percent = line.rstrip("\n").partition("\t")
            status.show("fetch", stage or "Looking for the model", int(percent) if percent else None)
        pip_is_done.set()

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield
    finally:
        pip_is_done.wait()  # pip must not be cut short. A download resumes, and the page then shows it.
        process.terminate()
        process.wait()


def build_kernels(python: Path, code: Path, *prebuilt: str) -> None:
    """Takes seconds, and only after a change. If it fails it says why, and hearthd runs without them."""
    command = [str(python), "-B", "-m", "hearthd.runtime.llama.kernels.build"]
    variables = {}
    if can_use_zig():
        if subprocess.run([*command, "--only-prebuilt", *prebuilt], cwd=code).returncode == 0:
            return
        try:
            variables = zig.toolchain(python)
        except SetupError as error:
            say(f"{error} hearthd will run without its fast kernels.")
            return
    subprocess.run([*command, *prebuilt], cwd=code, env={**os.environ, **variables})


def update(
    venv: Path,
    requirements: list[Path],
    portable_file: Path | None = None,
    *,
    extras: Collection[str] = (),
    serving: list[str] | None = None,
) -> str:
    """Returns the CMAKE_ARGS of the build that is installed, as far as they are known.

    `serving` holds the arguments of a server that starts next, whose models are fetched during a build.
    """
    python = venv / "bin" / "python"
    record = venv / "hearthd-setup.json"
    state: dict[str, str] = json.loads(record.read_text()) if record.exists() else {}
    if not installed(python, "pip"):
        create_venv(venv)
        state = {name: state[name] for name in ("cmake_args", "chosen", *EXTRAS) if name in state}
    for extra in EXTRAS:
        if extra in extras or extra in state:
            state[extra] = "wanted"
            requirements = [*requirements, requirements[0].with_stem(f"requirements-{extra}")]
    scratch = Path(tempfile.mkdtemp())
    try:
        # The binding goes first. Otherwise pip would compile its own, untrimmed.
        prebuilt: tuple[str, ...] = ()
        if portable_file:
            wheel, sources = portable.unpack(portable_file, scratch)
            say(f"Installing llama-cpp-python {native.version()} from {portable_file}")
            if machine.gpu_makers():
                say(
                    "This machine has a GPU, which a portable build does not use. CMAKE_ARGS=auto "
                    "builds for it."
                )
            install_binding(python, wheel)
            state.update(wheel="portable", cmake_args="")
            prebuilt = "--prebuilt", str(scratch / portable.KERNELS), sources
        else:
            meanwhile = None if serving is None else partial(fetching, python, requirements, serving)
            update_binding(python, state, meanwhile)
        for file in requirements:
            name = os.path.relpath(file, venv.parent)
            key = digest(file.read_text())
            if state.get(name) != key:
                say(f"Installing the packages in {name}. It takes about a minute.")
                install(python, "-r", file)
                state[name] = key
        build_kernels(python, requirements[0].parent, *prebuilt)
    finally:
        shutil.rmtree(scratch)
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(state))
        draft.replace(record)
    return state.get("cmake_args", "")


def add_extra_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(extras=[])
    for extra, purpose in EXTRAS.items():
        text = f"add {purpose}, now and at every later set-up"
        parser.add_argument(f"--{extra}", dest="extras", action="append_const", const=extra, help=text)


def install_programs(venv: Path, *, compiles: bool, speaks: bool) -> None:
    packages = programs.missing(programs.SPEECH) if speaks else []
    if not installed(venv / "bin" / "python", "pip"):
        packages += programs.for_venv()
        # Zig would do without root, but GCC's build reads prompts faster.
        if compiles and compiler.missing_compiler() and (packages or programs.may_install()):
            packages += programs.missing(programs.COMPILER)
    programs.install(packages)


def main() -> None:
    parser = argparse.ArgumentParser(description="Bring .venv up to date.")
    parser.add_argument("--dev", action="store_true", help="add the tools for tests and benchmarks")
    add_extra_flags(parser)
    parser.add_argument("--portable", type=Path, metavar="FILE", help="install this portable build")
    parser.add_argument(
        "--serving", nargs=argparse.REMAINDER, help="fetch these flags' models during a build"
    )
    args = parser.parse_args()
    dev = [ROOT / "tests" / "requirements.txt"] if args.dev else []
    programs.require_current_python()
    try:
        install_programs(ROOT / ".venv", compiles=not args.portable, speaks="voice" in args.extras)
        update(
            ROOT / ".venv",
            [ROOT / "requirements.txt", *dev],
            args.portable,
            extras=EXTRAS if args.dev else args.extras,
            serving=args.serving,
        )
    except (SetupError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
