"""Loads the kernels into llama.cpp, if they agree with its own."""

import ctypes
import logging
from collections.abc import Iterator

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime.llama import native
from hearthd.runtime.llama.kernels import build
from hearthd.runtime.llama.kernels.graph import F16, F32, I32, Q4_K, Q6_K, Q8_0, Graph

log = logging.getLogger(__name__)

STOCK = "llama.cpp's own"

# Of the result's size. The two round their inputs differently, and a misread layout is off by about 1.
_TOLERANCE = 0.03


class Kernels:
    """Raises HearthError if they cannot be built or loaded."""

    def __init__(self) -> None:
        native.start()
        path = self._path = build.library()
        try:
            # Python keeps a library's symbols private, and ours needs llama.cpp's.
            ctypes.CDLL(llama_cpp.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise HearthError(
                f"they could not be loaded: {error}. Delete {path} to build them again"
            ) from error
        self._library.hearthd_instruction_set.restype = ctypes.c_char_p
        self.instruction_set: str = self._library.hearthd_instruction_set().decode()

    def use(self, wanted: bool) -> None:
        """For the whole process. No model may be running."""
        self._library.hearthd_use_kernels(ctypes.c_bool(wanted))

    def check(self) -> None:
        """Compare each kernel with llama.cpp's on a small case. Leaves them in use only if all agree."""
        with Graph() as graph:
            for name, result in _cases(graph):
                self.use(False)
                stock = graph.compute(result, 1)
                self.use(True)
                error = np.abs(graph.compute(result, 1) - stock).max() / np.abs(stock).max()
                # Our attention rounds differently, so no difference means that it was not run.
                if not error < _TOLERANCE or (name == "attention" and error == 0):
                    self.use(False)
                    raise HearthError(
                        f"their {name} disagrees with llama.cpp's. Delete {self._path} to try another CXX"
                    )


def install() -> str:
    """Use hearthd's kernels if that is possible. Returns the name of the kernels in use."""
    try:
        kernels = Kernels()
        kernels.check()
    except Exception as error:  # They only add speed, so nothing about them may stop a load.
        log.warning("Using %s CPU kernels, which are slower than hearthd's: %s.", STOCK, error)
        return STOCK
    return f"hearthd's {kernels.instruction_set}"


def _cases(graph: Graph) -> Iterator[tuple[str, int]]:
    def noise(*shape: int) -> NDArray[np.float32]:
        # Not numpy's random module, which takes megabytes to import.
        return np.sin(np.arange(np.prod(shape)) ** 2 + len(shape)).astype(np.float32).reshape(shape)

    keys, heads = 160, 4
    for rows, kind, cap in ((1, F16, 0.0), (2, Q8_0, 5.0), (20, F16, 0.0)):
        k, v = (graph.tensor(noise(2, keys, 64) * sign, kind) for sign in (2, -1))
        mask = np.where(np.tri(rows, keys, keys - rows - 3), 0, -np.inf)
        q, cells = graph.tensor(noise(heads, rows, 64), F32), graph.tensor(np.arange(keys)[::-1], I32)
        sinks = graph.tensor(noise(heads), F32)
        yield "attention", graph.attention(q, k, v, graph.tensor(mask, F16), cells, sinks, cap)

    activations = graph.tensor(noise(1, 5, 512), F32)
    for name, kind in (("Q8_0", Q8_0), ("Q6_K", Q6_K)):
        yield f"{name} product", graph.product(graph.tensor(noise(32, 512), kind), activations)
    if {"AVX2", "REPACK"} <= set(native.build_features()):
        yield "Q4_K product", graph.product(graph.repacked(noise(32, 512), Q4_K), activations)
