"""A portable build: llama.cpp and the kernels in one zip file, for machines that should not compile them.

Standard library only.
"""

from __future__ import annotations

import json
import platform
import zipfile
from dataclasses import dataclass
from pathlib import Path

from hearthd import machine
from scripts import native
from scripts.native import SetupError

VERSION = 1
KERNELS = "kernels.so"
_INDEX = "index.json"
_X86_OPTIONS = ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")


@dataclass(frozen=True)
class Level:
    machine: str
    cpu: str  # In Zig's words.
    features: tuple[str, ...]  # As Linux names them.
    options: tuple[str, ...] = ()  # As llama.cpp names them.

    @property
    def cmake_args(self) -> str:
        switches = (f"-DGGML_{name}={'ON' if name in self.options else 'OFF'}" for name in _X86_OPTIONS)
        return " ".join(["-DGGML_NATIVE=OFF", *(switches if self.machine == "x86_64" else ())])


# The first for each machine is its default.
LEVELS = {
    "x86-64-v3": Level("x86_64", "x86_64_v3", ("avx2", "fma", "f16c", "bmi2"), _X86_OPTIONS),
    "x86-64-v2": Level("x86_64", "x86_64_v2", ("sse4_2",), _X86_OPTIONS[:1]),
    "armv8.2": Level("aarch64", "cortex_a76", ("asimddp", "asimdhp")),
    "armv8": Level("aarch64", "generic", ("asimd",)),
}


def levels_here() -> list[str]:
    return [name for name, level in LEVELS.items() if level.machine == platform.machine()]


def pack(target: Path, level: str, wheel: Path, kernels: Path | None, kernel_sources: str) -> None:
    index = {"version": VERSION, "level": level, "binding": native.version(), "wheel": wheel.name}
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index | {"kernel_sources": kernel_sources}))
        archive.write(wheel, wheel.name)
        if kernels:
            archive.write(kernels, KERNELS, zipfile.ZIP_DEFLATED)


def unpack(file: Path, folder: Path) -> tuple[Path, str]:
    """Returns the wheel, and which sources the kernels beside it were built from."""
    try:
        with zipfile.ZipFile(file) as archive:
            index = json.loads(archive.read(_INDEX))
            if (index["version"], index["binding"]) != (VERSION, native.version()):
                raise SetupError(f"{file} is for another version of hearthd. Make it again with `make dist`.")
            level = LEVELS[index["level"]]
            present = " ".join(machine.cpu_features()).split()
            if level.machine != platform.machine() or not set(level.features) <= set(present):
                raise SetupError(
                    f"{file} is for {index['level']} CPUs, and this is not one. Make another on a "
                    f'machine of this kind with `make dist ARGS="--portable {levels_here()[-1]}"`, '
                    "or leave it out."
                )
            archive.extractall(folder)
            return folder / Path(index["wheel"]).name, str(index["kernel_sources"])
    except (OSError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise SetupError(
            f"{file} is not a portable build that `make dist` made, or is damaged: {error}"
        ) from error
