"""Chooses llama.cpp's build for this machine's GPU, by the toolkits that are here. Standard library only."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from hearthd import machine
from scripts import compiler

# For every build of llama.cpp. It does nothing unless Vulkan is on and its headers are old.
OLD_VULKAN_HEADERS = f"-DCMAKE_PROJECT_ggml_INCLUDE={Path(__file__).resolve().with_name('vulkan.cmake')}"

_OLDEST_CUDA = (11, 7)  # Earlier ones cannot compile C++17 with a current GCC's library.
_OLDEST_ROCM = (6, 3)
_SPIRV_HEADERS = [
    f"{top}/{middle}/SPIRV-Headers" for top in ("usr", "usr/local") for middle in ("*/cmake", "lib/*/cmake")
]
_SWITCH = re.compile(r"GGML_(CUDA|HIP|VULKAN|SYCL)(?::BOOL)?=(?:ON|1|TRUE|YES)\b", re.IGNORECASE)
_GPU_FLAG = re.compile(r"-D\w*(CUDA|HIP|VULKAN|SYCL|GPU_TARGETS)", re.IGNORECASE)


@dataclass(frozen=True)
class Choice:
    cmake_args: str = ""
    note: str = ""  # For the user, at every set-up.


def choose(root: Path = Path("/")) -> Choice:
    makers = machine.gpu_makers(root)
    if not makers:
        return Choice()
    # The vendors' installers leave their tools off PATH, and so does sudo.
    vendor_folders = [str(root / folder) for folder in ("usr/local/cuda/bin", "opt/cuda/bin", "opt/rocm/bin")]
    path = os.pathsep.join([os.environ.get("PATH", ""), *vendor_folders])
    skipped: list[str] = []

    def chosen(name: str, cmake_args: str) -> Choice:
        return Choice(cmake_args, " ".join([*skipped, f"Building for {name}."]) if skipped else "")

    nvcc = _newest("nvcc", path) if "NVIDIA" in makers else None
    if nvcc:
        version, file = nvcc
        if version >= _OLDEST_CUDA:
            return chosen("CUDA", f"-DGGML_CUDA=ON -DCMAKE_CUDA_COMPILER={shlex.quote(file)}")
        skipped.append("{} is older than CUDA {}.{}.".format(file, *_OLDEST_CUDA))
    hip = _newest("hipconfig", path) if "AMD" in makers else None
    if hip:
        version, _ = hip
        if version >= _OLDEST_ROCM:
            return chosen("ROCm", "-DGGML_HIP=ON")
        skipped.append("This ROCm is older than {}.{}.".format(*_OLDEST_ROCM))
    if shutil.which("glslc", path=path) and (root / "usr/include/vulkan/vulkan.h").exists():
        if any(any(root.glob(pattern)) for pattern in _SPIRV_HEADERS):
            return chosen("Vulkan", "-DGGML_VULKAN=ON")
        skipped.append("Vulkan lacks SPIRV-Headers.")
    maker = "NVIDIA" if "NVIDIA" in makers else min(makers)
    command = compiler.install_command("cuda" if maker == "NVIDIA" and not skipped else "vulkan")
    note = (
        f"This machine has an {maker} GPU, but not the toolkit to build for it, so hearthd will use "
        f"only the CPU. To use the GPU, run this and then set up again:\n  {command}"
    )
    return Choice(note=" ".join([*skipped, note]))


def back_end(cmake_args: str) -> str:
    """The GPU back end that these flags turn on, such as "cuda". It is empty for a build for the CPU."""
    match = _SWITCH.search(cmake_args)
    return match[1].lower() if match else ""


def without_gpu(cmake_args: str) -> str:
    if not back_end(cmake_args):
        return cmake_args
    flags = shlex.split(re.sub(r"(?<!\S)-D\s+", "-D", cmake_args))  # CMake also takes `-D NAME=VALUE`.
    return shlex.join(flag for flag in flags if not _GPU_FLAG.match(flag))


def after_failure(cmake_args: str) -> str:
    toolkit = back_end(cmake_args)
    if toolkit in ("cuda", "vulkan"):
        fix = f"Install the whole toolkit with `{compiler.install_command(toolkit)}`"
    else:
        fix = "Install the whole toolkit from the GPU's maker"
    return (
        "The build for the GPU failed, so hearthd will use only the CPU. "
        f"{fix}, and then set up again with CMAKE_ARGS={shlex.quote(cmake_args)}"
    )


def _newest(program: str, path: str) -> tuple[tuple[int, ...], str] | None:
    """The newest version of a program, and its file. A distribution's old copy is often first on PATH."""
    installs = []
    for file in filter(None, (shutil.which(program, path=folder) for folder in path.split(os.pathsep))):
        with contextlib.suppress(OSError):
            output = subprocess.run([file, "--version"], capture_output=True, text=True).stdout
            if match := re.search(r"(?:^|release )(\d+)\.(\d+)", output):
                installs.append((tuple(map(int, match.groups())), file))
    return max(installs, key=lambda install: install[0], default=None)
