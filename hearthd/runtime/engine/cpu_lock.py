"""Lets the processes of several models share the CPU, in time slices.

llama.cpp's threads spin while they wait for each other, so two models at once slow both many times over.
This is deficit round robin: a step that overruns its slice is paid for by skipping slices.
"""

import fcntl
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from hearthd.protocol.stats import Stats

# Two bytes of a shared file serve as locks, which the kernel releases if their holder dies. A waiter holds
# the gate, so that whoever gives the CPU up cannot take it straight back.
_GATE = 0
_CPU = 1
_ROUND_SECONDS = 0.16  # All the slices together. Each change of model has a small cost.
_SHARE_WHEN_ALONE = 0.1  # A lone model checks for a waiter after this share of a round.
_MOST_DEBT_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # After this wait the holder may be frozen, and is ignored until it unlocks.


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError


class CpuLock:
    """For the main thread only. Without a descriptor the model is not on the CPU, and the lock does nothing.

    `leave_cores` is called at the end of a slice while another model is busy.
    """

    def __init__(self, descriptor: int | None, stats: Stats, leave_cores: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._stats = stats
        self._leave_cores = leave_cores
        self._last_wait_ended = True
        self._slice_ends: float | None = None  # None between slices.
        self._debt = 0.0

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self) -> None:
        """Returns when this model has the CPU. Call it before each step."""
        if self._slice_ends is None:
            self._acquire()
        while self._slice_ends is not None and time.monotonic() >= self._slice_ends:
            if self._last_wait_ended and not self._is_awaited():
                self._slice_ends = time.monotonic() + self._slice_seconds()
            else:
                self.release()
                self._acquire()

    def is_wanted_elsewhere(self) -> bool:
        """Whether another model has the CPU, or is waiting for it."""
        if self._descriptor is None:
            return False
        if self._slice_ends is not None:
            return self._is_awaited()
        free = self._lock(_CPU, wait=False)
        self._unlock(_CPU)
        return not free

    def forgive_debt(self) -> None:
        """For urgent work, which must not wait because earlier work ran over."""
        self._debt = 0.0

    def release(self) -> None:
        if self._slice_ends is not None:
            if self._stats.cpu_share:
                self._leave_cores()
            self._debt = min(_MOST_DEBT_SECONDS, max(0.0, time.monotonic() - self._slice_ends))
            self._slice_ends = None
            self._unlock(_CPU)

    def _slice_seconds(self) -> float:
        share = self._stats.cpu_share or _SHARE_WHEN_ALONE
        return _ROUND_SECONDS * share

    def _acquire(self) -> None:
        if self._descriptor is None:
            return
        wait = self._last_wait_ended  # After a timeout, do not wait for the same holder again.
        self._last_wait_ended = self._lock(_GATE, wait=wait) and self._lock(_CPU, wait=wait)
        self._unlock(_GATE)
        owed = self._debt if self._stats.cpu_share and self._last_wait_ended else 0.0
        self._slice_ends = time.monotonic() + self._slice_seconds() - owed

    def _is_awaited(self) -> bool:
        free = self._lock(_GATE, wait=False)
        self._unlock(_GATE)
        return not free

    def _lock(self, byte: int, *, wait: bool) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            return True
        except (BlockingIOError, PermissionError):
            if not wait:
                return False
        # Polling would take time from the model that runs, and a blocking lock has no timeout of its own.
        signal.signal(signal.SIGALRM, _give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE_SECONDS)
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, byte)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except TimeoutError:
            return False
        finally:
            self._stats.record_progress()  # Waiting for the CPU must not be taken for a hang.
        return True

    def _unlock(self, byte: int) -> None:
        assert self._descriptor is not None
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)
