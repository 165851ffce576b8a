"""Loads the kernels into llama.cpp, if they agree with its own."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from itertools import count, takewhile

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime.llama import native
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.kernels import build, checks
from hearthd.runtime.llama.kernels.graph import Graph

log = logging.getLogger(__name__)

STOCK = "llama.cpp's own"

# A share of the result's largest value. Our kernels and llama.cpp's round their inputs differently, and a
# misread layout is off by about 1.
_TOLERANCE = 0.03
# For each class of memory, the methods that give its parts. The names are mangled, as the library has them.
_PARTS_OF_MEMORY = {
    "19llama_kv_cache_iswa": ("8get_base", "7get_swa"),
    "19llama_memory_hybrid": ("12get_mem_attn",),
    "24llama_memory_hybrid_iswa": ("12get_mem_attn",),
}


class Kernels:
    """hearthd's compiled kernels. The constructor raises HearthError if they cannot be built or loaded."""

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
        self.name = f"hearthd's {self.instruction_set}"
        # The ggml types whose matrix products are ours.
        self.formats = list(takewhile(lambda kind: kind >= 0, map(self._library.hearthd_format, count())))

    def use(self, wanted: bool) -> None:
        """Switch the kernels on or off for the whole process. No model may be running."""
        self._library.hearthd_use_kernels(ctypes.c_bool(wanted))

    def order_keys(self, context: Context) -> None:
        """Has attention take the context's keys by position, so that their cells make no difference."""
        for pool in _pools(context.memory):
            self._library.hearthd_order_keys(ctypes.c_void_p(pool))

    def coarse_bytes(self, rows: int, columns: int) -> int:
        self._library.hearthd_coarse_bytes.restype = ctypes.c_size_t
        return int(self._library.hearthd_coarse_bytes(rows, columns))

    def encode(self, shortlist: ctypes.Structure, first_row: int, rows: NDArray[np.float32]) -> None:
        self._library.hearthd_encode(
            ctypes.byref(shortlist), first_row, len(rows), ctypes.c_void_p(rows.ctypes.data)
        )

    def attach(self, matrix: int, shortlist: ctypes.Structure) -> None:
        """The shortlist must live as long as the matrix is used."""
        self._library.hearthd_attach(ctypes.c_void_p(matrix), ctypes.byref(shortlist))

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


def _pools(memory: int) -> Iterator[int]:
    """The KV caches inside one of llama.cpp's memory objects."""
    kind = _class_name(memory)
    if kind == "14llama_kv_cache":
        yield memory
    for method in _PARTS_OF_MEMORY.get(kind, ()):
        part = native.ggml(f"_ZNK{kind}{method}Ev", ctypes.c_void_p, ctypes.c_void_p)(memory)
        yield from _pools(part)


def _class_name(instance: int) -> str:
    """A C++ object's class name: the second word of its type_info, whose address precedes its vtable."""
    word = ctypes.sizeof(ctypes.c_void_p)
    functions = ctypes.c_size_t.from_address(instance).value
    type_info = ctypes.c_size_t.from_address(functions - word).value
    return (ctypes.c_char_p.from_address(type_info + word).value or b"").decode()


def repacking_is_needless() -> bool:
    """On x86 our products read weights as they lie in the file, so llama.cpp need not repack them.

    Its layout for AMX is kept, since we have no kernel for those instructions.
    """
    return platform.machine() == "x86_64" and "AMX_INT8" not in native.build_features()


def install() -> Kernels | None:
    """Use hearthd's kernels if that is possible."""
    try:
        kernels = Kernels()
        kernels.check()
    except Exception as error:  # They only add speed, so nothing about them may stop a load.
        log.warning("Using %s CPU kernels, which are slower than hearthd's: %s.", STOCK, error)
        return None
    return kernels
