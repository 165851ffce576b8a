"""Lets the processes of several models take turns on the CPU.

llama.cpp's threads spin while they wait for each other, so two models at once slow both many times over.
"""

import fcntl
import time

# Two bytes of a shared file serve as locks, which the kernel releases if their holder dies. A waiter holds
# the gate, so that whoever gives the CPU up cannot take it straight back.
_GATE, _CPU = 0, 1
_POLL_SECONDS = 0.001  # A blocking lock has no timeout.
_PATIENCE_SECONDS = 3.0  # After this the holder may be frozen, so it is ignored until it lets go.
_LONGEST_REST = 1.0


class CpuTurns:
    """Use it with `with`. Without a file there is nobody to share with, and it does nothing."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._last_turn_came = True
        self._taken_at = 0.0
        self._held_seconds = 0.0  # Time in earlier turns that `give_way` has not yet rested for.

    def __enter__(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS * self._last_turn_came
        self._last_turn_came = self._lock(_GATE, deadline) and self._lock(_CPU, deadline)
        self._unlock(_GATE)
        self._taken_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._held_seconds += time.monotonic() - self._taken_at
        self._unlock(_CPU)

    def give_way(self, after_seconds: float, rest: float) -> None:
        """If this turn has been long and another process waits, stand aside for `rest` times as long."""
        held = self._held_seconds + time.monotonic() - self._taken_at
        if held < after_seconds:
            return
        if self._lock(_GATE, 0.0):
            self._unlock(_GATE)
        elif self._last_turn_came:
            self.__exit__()
            time.sleep(min(rest * held, _LONGEST_REST))
            self.__enter__()
        self._held_seconds, self._taken_at = 0.0, time.monotonic()

    def _lock(self, byte: int, deadline: float) -> bool:
        while self._descriptor is not None:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                break
            except (BlockingIOError, PermissionError):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def _unlock(self, byte: int) -> None:
        if self._descriptor is not None:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)
