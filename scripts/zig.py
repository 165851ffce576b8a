"""A C and C++ compiler from PyPI, for machines that have none and for portable builds.

Standard library only.
"""

from __future__ import annotations

import platform
import shlex
import subprocess
import sys
from pathlib import Path

from scripts import native
from scripts.native import SetupError

VERSION = "0.16.0"
# Zig links its own C++ library in, and can target a C library older than this machine's.
_GLIBC = "2.28"


def toolchain(python: Path, cpu: str = "native") -> dict[str, str]:
    """The variables that make CMake and the kernels' build use Zig. `python` must have pip."""
    home = native.build_home() / f"zig-{VERSION}"
    program = home / "ziglang" / "zig"
    if not program.exists():
        print("Fetching a C++ compiler from PyPI (ziglang, about 100 MB).", file=sys.stderr)
        options = [
            "--quiet",
            "--disable-pip-version-check",
            "--no-compile",
            "--upgrade",
            "--target",
            str(home),
        ]
        if subprocess.run([python, "-m", "pip", "install", *options, f"ziglang=={VERSION}"]).returncode:
            raise SetupError("pip could not fetch the compiler: see its message above.")
    libc = f"gnu.{_GLIBC}" if platform.libc_ver()[0] == "glibc" else "musl"
    target = f"{platform.machine()}-linux-{libc}"
    # Zig keeps debugging symbols unless told not to, and those of its C++ library unless it strips.
    # They would be most of the build.
    compiling = f"-target {target} -mcpu={cpu} -g0 -s -w"
    tools = {"cc": f"cc {compiling}", "c++": f"c++ {compiling}", "ar": "ar", "ranlib": "ranlib"}
    folder = home / cpu
    folder.mkdir(parents=True, exist_ok=True)
    for name, words in tools.items():  # CMake wants each tool as one program.
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(program))} {words} "$@"\n')
        (folder / name).chmod(0o755)
    archivers = " ".join(
        f"-DCMAKE_{name.upper()}={shlex.quote(str(folder / name))}" for name in ("ar", "ranlib")
    )
    return {
        "CC": str(folder / "cc"),
        "CXX": str(folder / "c++"),
        "CMAKE_ARGS": f"{archivers} -DGGML_OPENMP=OFF -DGGML_CCACHE=OFF -DCMAKE_LINK_DEPENDS_USE_LINKER=OFF",
        "SKBUILD_INSTALL_STRIP": "false",  # There may be no strip either.
        "ZIG_GLOBAL_CACHE_DIR": str(home / "cache"),
        "ZIG_LOCAL_CACHE_DIR": str(home / "cache"),
    }
