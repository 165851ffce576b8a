"""Bring .venv up to date: `python3 -m scripts.setup [--dev]`. Standard library only.

Old Pythons must be able to import this file, so that they reach the message that says they are too old.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hearthd import machine
from hearthd.runtime.llama.libraries import CPU_ONLY
from scripts import compiler, gpu, native, portable, programs, zig
from scripts.native import ROOT, DownloadError, SetupError

EXTRAS = {"voice": "speech", "ocr": "the reading of scans and photos"}

if TYPE_CHECKING:
    Meanwhile = Callable[[compiler.Status], contextlib.AbstractContextManager[None]]

TRIM = ROOT / "scripts" / "trim.cmake"
FLAGS = "-DMTMD_VIDEO=OFF -DGGML_RPC=ON"


def say(text: str) -> None:
    print(text, file=sys.stderr)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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
    installed = threading.Event()

    def relay() -> None:
        for line in process.stdout or ():
            installed.set()
            stage, _, percent = line.rstrip("\n").partition("\t")
            status.show("fetch", stage or "Looking for the model", int(percent) if percent else None)
        installed.set()

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield
    finally:
        installed.wait()  # pip must not be cut short. A download resumes, and the page then shows it.
        process.terminate()
        process.wait()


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
