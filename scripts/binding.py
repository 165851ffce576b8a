"""Builds llama-cpp-python for this machine, and installs it. Standard library only."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hearthd import machine
from hearthd.runtime.llama.libraries import CPU_ONLY
from scripts import compiler, gpu, native, zig
from scripts.environment import install, installed
from scripts.native import ROOT, DownloadError, SetupError, digest, say

if TYPE_CHECKING:
    Meanwhile = Callable[[compiler.Status], contextlib.AbstractContextManager[None]]

TRIM = ROOT / "scripts" / "trim.cmake"
FLAGS = "-DMTMD_VIDEO=OFF -DGGML_RPC=ON"


def wheel_folder(cmake_args: str, zig_cpu: str = "") -> Path:
    """pip's own wheel cache ignores CMAKE_ARGS, so it would hand a CPU build to someone asking for CUDA."""
    recipe = [line for line in TRIM.read_text().splitlines() if not line.startswith("#")]
    features = machine.cpu_features() if zig_cpu in ("", "native") else []
    system = (sys.platform, platform.machine(), platform.libc_ver(), features)
    key = digest(recipe, FLAGS, cmake_args.split(), system, *([zig.VERSION, zig_cpu] if zig_cpu else []))
    return native.build_home() / f"wheel-{native.version()}-{key}"


def build_wheel(python: Path, cmake_args: str, zig_cpu: str = "", meanwhile: Meanwhile | None = None) -> Path:
    """With `zig_cpu`, Zig compiles it for that CPU."""
    folder = wheel_folder(cmake_args, zig_cpu)
    if not any(folder.glob("*.whl")):
        if not zig_cpu:
            compiler.require_compiler()
        variables = zig.toolchain(python, zig_cpu) if zig_cpu else {}
        if gpu.back_end(cmake_args):
            say("Compiling llama.cpp for the GPU, once. It takes 10 to 60 minutes on two cores.")
        else:
            say("Compiling llama.cpp, once. It takes 5 to 15 minutes on two cores.")
        # The user's flags come last, so that they win.
        includes = shlex.join([f"-DCMAKE_PROJECT_llama_cpp_INCLUDE={TRIM}", gpu.OLD_VULKAN_HEADERS])
        ours = f"{includes} {FLAGS}"
        variables["CMAKE_ARGS"] = f"{ours} {variables.get('CMAKE_ARGS', '')} {cmake_args}".strip()
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # Not from source_tree(): the build writes its libraries into the tree that it is given.
            archive = native.download_archive(Path(scratch), str(python))
            options = ["--verbose", "--no-deps", "--no-cache-dir", "--wheel-dir", scratch]
            command = [str(python), "-m", "pip", "wheel", *options, str(archive)]
            status = compiler.Status()
            with meanwhile(status) if meanwhile else contextlib.nullcontext():
                compiler.run_build(command, folder / "build.log", variables, status)
            wheel = next(Path(scratch).glob("*.whl"))
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


def can_use_zig() -> bool:
    """Zig is used on Linux when there is no compiler and the user has named none."""
    named = os.environ.get("CC") or os.environ.get("CXX")
    return sys.platform == "linux" and bool(compiler.missing_compiler()) and not named


def wanted_flags(state: dict[str, str]) -> str:
    """The user's CMAKE_ARGS are remembered, even empty ones.

    Until there are any, or with "auto", set-up chooses.
    """
    given = os.environ.get("CMAKE_ARGS", state.get("chosen", state.get("cmake_args") or "auto"))
    state["chosen"] = given
    if given != "auto":
        return given
    choice = gpu.choose()
    if choice.note:
        say(choice.note)
    return choice.cmake_args


def update_binding(python: Path, state: dict[str, str], meanwhile: Meanwhile | None = None) -> None:
    present = installed(python, "llama_cpp_python")
    if present and state.get("wheel", "portable") == "portable" and "CMAKE_ARGS" not in os.environ:
        if present == native.version():
            return  # The user installed it, with flags that we cannot know.
        say(
            f"Replacing llama-cpp-python {present} with a build for this machine. CMAKE_ARGS chooses its "
            "flags."
        )
    after = dict(state)
    cmake_args = wanted_flags(after)
    cpu_args = gpu.without_gpu(cmake_args)
    # A GPU build can take an hour to fail, so it is repeated only on request or with another recipe.
    recipe = wheel_folder(cmake_args).name
    if "CMAKE_ARGS" not in os.environ and state.get("failed") == recipe:
        say(gpu.after_failure(cmake_args))
        cmake_args = cpu_args
    # A build that exists serves, whichever compiler made it.
    fitting = (wheel_folder(cmake_args).name, wheel_folder(cmake_args, "native").name)
    if present != native.version() or state.get("wheel") not in fitting:
        say(f"Installing llama-cpp-python {native.version()} with CMAKE_ARGS={shlex.quote(cmake_args)}")
        cpu_wheel = build_for_cpu(python, cpu_args, meanwhile)
        wheel = cpu_wheel
        if cmake_args != cpu_args:
            try:
                wheel = build_wheel(python, cmake_args, meanwhile=meanwhile)
                after.pop("failed", None)
            except DownloadError:
                raise  # The next try may well succeed.
            except SetupError as error:
                say(f"{error}\n{gpu.after_failure(cmake_args)}")
                after["failed"] = recipe
                cmake_args = cpu_args
        install_binding(python, wheel, cpu_only=None if wheel == cpu_wheel else cpu_wheel)
        after["wheel"] = wheel.parent.name
    state.clear()
    state.update(after, cmake_args=cmake_args)


def build_for_cpu(python: Path, cmake_args: str, meanwhile: Meanwhile | None) -> Path:
    is_built = any(wheel_folder(cmake_args).glob("*.whl"))
    zig_cpu = "native" if can_use_zig() and not cmake_args and not is_built else ""
    return build_wheel(python, cmake_args, zig_cpu, meanwhile)


def install_binding(python: Path, wheel: Path, cpu_only: Path | None = None) -> None:
    """The libraries of the wheel `cpu_only` serve when a GPU build cannot load, as without a driver."""
    install(python, "--no-deps", "--force-reinstall", wheel)
    folder = python.parents[1] / CPU_ONLY
    shutil.rmtree(folder, ignore_errors=True)
    if cpu_only:
        folder.mkdir(parents=True)
        with zipfile.ZipFile(cpu_only) as archive:
            for library in zipfile.Path(archive, "llama_cpp/lib/").iterdir():
                (folder / library.name).write_bytes(library.read_bytes())
    link_copies(python.parents[1])


def link_copies(venv: Path) -> None:
    """A wheel cannot hold links, so it brings each library six times: under three names, in two folders."""
    folders = ("lib/python*/site-packages/llama_cpp/lib", "lib/python*/site-packages/lib", CPU_ONLY)
    libraries = [library for folder in folders for library in venv.glob(f"{folder}/lib*")]
    originals: dict[bytes, Path] = {}
    for library in filter(Path.is_file, libraries):
        with library.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        original = originals.setdefault(content, library)
        if not library.samefile(original):
            link = library.with_name(f".{library.name}")
            with contextlib.suppress(OSError):  # Some file systems have no hard links. The copy then stays.
                link.hardlink_to(original)
                link.replace(library)
