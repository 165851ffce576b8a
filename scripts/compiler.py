"""Run a long native build: check for the tools, show progress, keep the log. Standard library only."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.native import SetupError

INSTALL = {
    "apt-get": (
        "sudo apt-get install",
        {
            "compiler": "build-essential",
            "venv": "python3-venv",
            "cuda": "nvidia-cuda-toolkit",
            "vulkan": "build-essential glslc libvulkan-dev spirv-headers mesa-vulkan-drivers",
        },
    ),
    "dnf": (
        "sudo dnf install",
        {
            "compiler": "gcc-c++",
            "venv": "python3",
            "cuda": "cuda-toolkit",
            "vulkan": "gcc-c++ glslc vulkan-loader-devel spirv-headers-devel mesa-vulkan-drivers",
        },
    ),
    "pacman": (
        "sudo pacman -S",
        {
            "compiler": "base-devel",
            "venv": "python",
            "python3.11": "python",
            "vulkan": "base-devel shaderc vulkan-devel spirv-headers vulkan-driver",
        },
    ),
    "zypper": (
        "sudo zypper install",
        {
            "compiler": "gcc-c++",
            "venv": "python3",
            "python3.11": "python311",
            "cuda": "cuda-toolkit",
            "vulkan": "gcc-c++ shaderc vulkan-devel spirv-headers",
        },
    ),
    "apk": (
        "sudo apk add",
        {
            "compiler": "build-base",
            "venv": "python3",
            "python3.11": "python3",
            "vulkan": "build-base shaderc vulkan-loader-dev spirv-headers",
        },
    ),
    "brew": ("brew install", {"venv": "python", "python3.11": "python@3.11"}),
}
# Ninja prints "[12/91]" and Make prints "[ 13%]".
PROGRESS = re.compile(r"\s*\[\s*(\d+)(?:/(\d+)|%)\]")


def install_command(need: str) -> str:
    if need == "compiler" and os.uname().sysname == "Darwin":
        return "xcode-select --install"
    for manager, (command, packages) in INSTALL.items():
        if shutil.which(manager):
            return f"{command} {packages.get(need, need)}"
    return "your system's package manager"


def missing_compiler() -> str | None:
    """The name of the C or C++ compiler that is missing, if either is."""
    for variable, usual in (("CC", ["cc", "gcc", "clang"]), ("CXX", ["c++", "g++", "clang++"])):
        names = os.environ.get(variable, "").split()[:1] or usual
        if not any(shutil.which(name) for name in names):
            return names[0]
    return None


def require_compiler() -> None:
    if name := missing_compiler():
        raise SetupError(
            f"llama.cpp needs a C and C++ compiler, and {name} was not found. "
            f"Install one with: {install_command('compiler')}"
        )


def job_count() -> int:
    """One job a core, unless memory is short: a job can take a gigabyte."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10**9
    return max(1, min(cores, gigabytes))


class Status:
    """Shows concurrent tasks. A terminal gets one line that changes, and a log gets a line per change."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}
        self._live = sys.stderr.isatty()

    def show(self, part: str, text: str, percent: int | None = None) -> None:
        step = 1 if self._live else 10
        if percent is not None:
            text += f": {percent // step * step}%"
        if self._parts.get(part) != text:
            self._parts[part] = text
            line = " | ".join(self._parts.values())[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}\033[K" if self._live else f"  {text}\n", end="", file=sys.stderr, flush=True)

    def end_line(self) -> None:
        if self._live and self._parts:
            print(file=sys.stderr)


def run_build(
    command: list[str], log: Path, variables: dict[str, str] | None = None, status: Status | None = None
) -> None:
    environment = {"CMAKE_BUILD_PARALLEL_LEVEL": str(job_count()), **os.environ, **(variables or {})}
    status = status or Status()
    shown = 0
    most_steps = 0
    build = subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    with build, log.open("w", buffering=1) as file:
        for line in build.stdout or []:
            file.write(line)
            match = PROGRESS.match(line)
            if not match:
                continue
            steps = int(match[2] or 100)
            most_steps = max(most_steps, steps)
            percent = 100 * int(match[1]) // max(1, steps)
            # A build within the build, such as that of Vulkan's shader compiler, counts its own few steps.
            if percent > shown and 2 * steps > most_steps:
                shown = percent
                status.show("build", "Compiling", percent)
    status.end_line()
    if build.returncode:
        raise SetupError(f"{first_error(log)}\nThe build failed. Its whole log is in {log}")


def first_error(log: Path) -> str:
    """The cause comes first: what follows is each outer tool reporting the same failure."""
    lines = [line[:200] for line in log.read_text().splitlines()]
    errors = [number for number, line in enumerate(lines) if re.search(r"(?i)\berror:|CMake Error", line)]
    return "\n".join(lines[errors[0] :][:8] if errors else lines[-8:])
