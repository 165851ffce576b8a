"""Lets the processes of several models take turns on the CPU.

llama.cpp's threads spin while they wait for each other, so two models at once slow both many times over.
"""

import fcntl
import time

# Two bytes of a shared file serve as locks, which the kernel releases if their holder dies. A waiter holds
# the gate, so that whoever gives the CPU up cannot take it straight back.
_GATE, _CPU = 0, 1


class CpuTurns:
    """Use it with `with`. Without a file there is nobody to share with, and it does nothing."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._taken_at = 0.0
        self._held_seconds = 0.0  # In earlier turns, since `give_way` last looked.

    def __enter__(self) -> None:
        self._lock(fcntl.LOCK_EX, _GATE)
        self._lock(fcntl.LOCK_EX, _CPU)
        self._lock(fcntl.LOCK_UN, _GATE)
        self._taken_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._held_seconds += time.monotonic() - self._taken_at
        self._lock(fcntl.LOCK_UN, _CPU)

    def give_way(self, after_seconds: float, rest: float) -> None:
        """If this turn has been long and another process waits, stand aside for `rest` times as long."""
        held = self._held_seconds + time.monotonic() - self._taken_at
        if held < after_seconds:
            return
        if self._someone_waits():
            self.__exit__()
            time.sleep(rest * min(held, 1.0))
            self.__enter__()
        self._held_seconds, self._taken_at = 0.0, time.monotonic()

    def _someone_waits(self) -> bool:
        try:
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, _GATE)
        except (BlockingIOError, PermissionError):
            return True
        self._lock(fcntl.LOCK_UN, _GATE)
        return False

    def _lock(self, operation: int, byte: int) -> None:
        if self._descriptor is not None:
            fcntl.lockf(self._descriptor, operation, 1, byte)
