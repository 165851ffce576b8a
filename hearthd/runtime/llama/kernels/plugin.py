"""Loads the kernels into llama.cpp, if they agree with its own."""

import ctypes
import logging
import platform
from itertools import count, takewhile

import llama_cpp
import numpy as np

from hearthd.errors import HearthError
from hearthd.runtime.llama import native
from hearthd.runtime.llama.kernels import build, checks
from hearthd.runtime.llama.kernels.graph import Graph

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
        # The ggml types whose matrix products are ours.
        self.formats = list(takewhile(lambda kind: kind >= 0, map(self._library.hearthd_format, count())))

    def use(self, wanted: bool) -> None:
        """For the whole process. No model may be running."""
        self._library.hearthd_use_kernels(ctypes.c_bool(wanted))

    def check(self) -> None:
        """Compare each kernel with llama.cpp's on a small case. Leaves them in use only if all agree."""
        with Graph() as graph:
            for name, result in checks.cases(graph, self.formats):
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


def repacking_is_needless() -> bool:
    """On x86 our products read weights as they lie in the file, so llama.cpp need not repack them.

    Its layout for AMX is kept, since we have no kernel for those instructions.
    """
    return platform.machine() == "x86_64" and "AMX_INT8" not in native.build_features()


def install() -> str:
    """Use hearthd's kernels if that is possible. Returns the name of the kernels in use."""
    try:
        kernels = Kernels()
        kernels.check()
    except Exception as error:  # They only add speed, so nothing about them may stop a load.
        log.warning("Using %s CPU kernels, which are slower than hearthd's: %s.", STOCK, error)
        return STOCK
    return f"hearthd's {kernels.instruction_set}"
