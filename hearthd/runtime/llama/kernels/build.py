"""Compiles the kernels for this CPU, once. Standard library only, so that set-up can run it quickly."""

import argparse
import hashlib
import os
import platform
import shlex
import shutil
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
# For an image that may run anywhere: each build's flags, and what it needs in Linux's words. Best first.
_AVX2 = "avx2 fma f16c bmi2"
_TARGETS = {
    "avx512": ("-march=cascadelake", f"{_AVX2} avx512f avx512bw avx512dq avx512vl avx512cd avx512_vnni"),
    "avxvnni": ("-march=haswell -mavxvnni", f"{_AVX2} avx_vnni"),
    "avx2": ("-march=haswell", _AVX2),
    "neon": ("-march=armv8.2-a+dotprod+fp16", "asimddp asimdhp"),
}


def library() -> Path:
    """The compiled kernels: set-up's copy in the Python environment, or else one in the cache."""
    present = set(" ".join(machine.cpu_features()).split())
    names = [_file_name()]
    if not _own_flags():
        for target, (_, needs) in _TARGETS.items():
            if present >= set(needs.split()):
                names.append(_portable_name(target))
    for name in names:
        path = _installed_folder() / name
        if os.access(path, os.R_OK):
            return path
    return _build(machine.cache_home() / "kernels")


def _portable_name(target: str) -> str:
    return f"for-{target}-{sources_digest()[:16]}.so"


def _installed_folder() -> Path:
    return Path(sys.prefix, "lib", "hearthd")


def _file_name() -> str:
    """The name changes with the sources and the CPU: another CPU's build could hold illegal instructions."""
    installed = version("llama_cpp_python")
    if installed != BINDING_VERSION:
        raise HearthError(
            f"they need llama-cpp-python {BINDING_VERSION}, and this is {installed}. Install that version"
        )
    recipe = (sources_digest(), platform.machine(), machine.cpu_features(), _own_flags())
    return f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"


def _own_flags() -> list[str]:
    """Extra compiler flags. The benchmark uses them to leave out instructions that the CPU has."""
    return shlex.split(os.environ.get("KERNEL_CXXFLAGS", ""))


def sources_digest() -> str:
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    return hashlib.sha256(repr((sources, FLAGS, _LINK)).encode()).hexdigest()


def compile_to(target: Path, compiler: list[str], *flags: str) -> None:
    # llama.cpp's symbols are found when the library is loaded.
    late = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    command = [*compiler, *FLAGS, *_LINK, *flags, *late, str(SOURCES / "plugin.cpp"), "-o", str(target)]
    result = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS)
    if result.returncode:
        lines = result.stderr.splitlines() or [f"status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise HearthError(f"{compiler[0]} could not compile them: {cause}")


def _build(folder: Path, prebuilt: Path | None = None) -> Path:
    target = folder / _file_name()
    if os.access(target, os.R_OK):
        return target
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            unfinished = Path(scratch, target.name)
            if prebuilt:
                shutil.copyfile(prebuilt, unfinished)
            else:
                this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
                compile_to(unfinished, compiler, this_cpu, *_own_flags())
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())  # Loading a library that a power cut has shortened ends the process.
            unfinished.replace(target)
    except (OSError, subprocess.TimeoutExpired) as error:
        no_compiler = getattr(error, "filename", None) == compiler[0]
        fix = "Install a C++ compiler, or name one in CXX" if no_compiler else f"Check {folder}"
        raise HearthError(f"they could not be built: {error}. {fix}") from error
    return target


def build_for_any_cpu() -> None:
    for name, (flags, _) in _TARGETS.items():
        if (name == "neon") == (platform.machine() == "aarch64"):
            compile_to(_installed_folder() / _portable_name(name), ["c++"], *flags.split())
    (_installed_folder() / _file_name()).unlink(missing_ok=True)


def main() -> None:
    """Put the kernels in the Python environment. Set-up runs this."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--prebuilt", nargs=2, default=("", ""), metavar=("FILE", "SOURCES"))
    parser.add_argument("--only-prebuilt", action="store_true", help="fail quietly if they must be compiled")
    args = parser.parse_args()
    file, sources = args.prebuilt
    prebuilt = Path(file) if sources == sources_digest() and Path(file).exists() else None
    try:
        if args.only_prebuilt and not prebuilt and not (_installed_folder() / _file_name()).exists():
            sys.exit(1)
        built = _build(_installed_folder(), prebuilt)
    except HearthError as problem:
        sys.exit(f"hearthd's CPU kernels are not available, so it will be slower: {problem}.")
    for older in set(built.parent.glob("kernels-*.so")) - {built}:
        older.unlink()


if __name__ == "__main__":
    main()
