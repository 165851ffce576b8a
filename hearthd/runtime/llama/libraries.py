"""Chooses among the builds of llama.cpp that set-up has installed. Standard library only."""

import ctypes
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from hearthd import machine

log = logging.getLogger("hearthd.llama")

# Both are relative to the Python environment.
CPU_ONLY = "lib/hearthd/cpu-only"  # Beside a build for a GPU.
# In the image for Arm. Each folder is named after the CPU features that its library needs, joined by "+".
CPU_BACK_ENDS = "lib/hearthd/cpu-back-ends"


def choose(prefix: Path = Path(sys.prefix)) -> None:
    back_end = fastest_back_end(prefix / CPU_BACK_ENDS)
    if back_end:
        # The loader takes a library that is already loaded over any other of the same name.
        ctypes.CDLL(str(_installed("libggml-base.so")))
        ctypes.CDLL(str(back_end / "libggml-cpu.so"))
    cpu_only = prefix / CPU_ONLY
    if not cpu_only.is_dir():
        return
    try:
        ctypes.CDLL(str(_installed("libllama.so")))
    except OSError as error:
        log.warning(
            "Using only the CPU, because the GPU's libraries did not load (%s). "
            "Install its driver and toolkit, and restart hearthd.",
            error,
        )
        os.environ.update(LLAMA_CPP_LIB_PATH=str(cpu_only), MTMD_CPP_LIB=str(cpu_only))


def fastest_back_end(folder: Path) -> Path | None:
    """The one that uses the most of this CPU's features, and none that it lacks."""
    if not folder.is_dir():
        return None
    present = set(" ".join(machine.cpu_features()).split())
    usable = [each for each in folder.iterdir() if present >= set(each.name.split("+"))]
    return max(usable, key=lambda each: each.name.count("+"), default=None)


def _installed(name: str) -> Path:
    package = find_spec("llama_cpp")
    assert package and package.origin
    return Path(package.origin).with_name("lib") / name
