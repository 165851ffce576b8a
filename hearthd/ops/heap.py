"""Gives the memory of large requests back to the system when they have ended."""

import asyncio
import ctypes
import gc
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_COLLECT_SECONDS = 1.0
_COLLECT_BYTES = 8 << 20


def prepare() -> None:
    """Call it once, when the server's modules are loaded."""
    # Once glibc has seen a large block freed, it puts the next ones on its heap, which seldom shrinks.
    # Setting the thresholds stops them from moving.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 2 << 20)
    gc.freeze()  # A collection then skips all that start-up made, and holds up no stream.


class Collector:
    """A request that fails or is cancelled leaves a cycle, through its exception's traceback.

    Python counts objects and not bytes, so it would let hundreds of megabytes of cycles wait for minutes.
    """

    def __init__(self) -> None:
        self._uncollected = 0  # The bytes of the requests that have ended since the last collection.

    def collect_soon(self, size: int) -> None:
        loop = asyncio.get_running_loop()
        if not self._uncollected:
            loop.call_later(_COLLECT_SECONDS, self._collect)
        self._uncollected += size
        if self._uncollected > _COLLECT_BYTES:
            loop.call_soon(self._collect)

    def _collect(self) -> None:
        self._uncollected = 0
        gc.collect()
