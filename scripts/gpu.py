"""Chooses llama.cpp's build for this machine's GPU, by the toolkits that are here. Standard library only."""

from __future__ import annotations

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from hearthd import machine
from scripts import compiler


@dataclass(frozen=True)
class Choice:
    cmake_args: str = ""
    note: str = ""  # For the user, at every set-up.


def choose(root: Path = Path("/")) -> Choice:
    makers = machine.gpu_makers(root)
    if not makers:
        return Choice()
    # The vendors' installers leave their tools off PATH, and so does sudo.
    path = os.pathsep.join(
        [
            os.environ.get("PATH", ""),
            *(str(root / each) for each in ("usr/local/cuda/bin", "opt/cuda/bin", "opt/rocm/bin")),
        ]
    )
    if "NVIDIA" in makers and (nvcc := shutil.which("nvcc", path=path)):
        return Choice(f"-DGGML_CUDA=ON -DCMAKE_CUDA_COMPILER={shlex.quote(nvcc)}")
    if "AMD" in makers and shutil.which("hipconfig", path=path):
        return Choice("-DGGML_HIP=ON")
    if shutil.which("glslc", path=path) and (root / "usr/include/vulkan/vulkan.h").exists():
        return Choice("-DGGML_VULKAN=ON")
    maker = "NVIDIA" if "NVIDIA" in makers else min(makers)
    command = compiler.install_command("cuda" if maker == "NVIDIA" else "vulkan")
    return Choice(
        note=f"This machine has an {maker} GPU, but not the toolkit to build for it, so hearthd will use "
        f"only the CPU. To use the GPU, run this and then set up again:\n  {command}"
    )
