"""The engine thread. It alone touches the model; everyone else sends it messages."""

import contextlib
import logging
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from hearthd.errors import HearthError, internal_error, unavailable
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.scheduler import Scheduler

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUIET_SECONDS = 0.25


@dataclass(frozen=True)
class _Cancel:
    job: Job


@dataclass(frozen=True)
class _Chore:
    work: Callable[[], Any]
    result: Future[Any]


def shutting_down() -> HearthError:
    return unavailable("The server is shutting down. Try again when it is back.", "shutting_down")


class Engine:
    """`load` builds the scheduler and its model: at the start, and again after each idle unload."""

    def __init__(self, load: Callable[[Callable[[], None]], Scheduler], idle_unload: float | None) -> None:
        self._load = load
        self._idle_unload = idle_unload
        self._inbox: queue.SimpleQueue[Job | _Cancel | _Chore | None] = queue.SimpleQueue()
        self._scheduler: Scheduler | None = None
        self._chores: deque[_Chore] = deque()
        self._next_chore_at = 0.0
        self._stopping = False
        self._stopped = False
        self.busy_since: float | None = None  # When the current step began.

    @property
    def loaded(self) -> bool:
        return self._scheduler is not None

    def submit(self, job: Job) -> None:
        self._send(job)

    def cancel(self, job: Job) -> None:
        """Harmless if the job has ended."""
        self._inbox.put(_Cancel(job))
        if (scheduler := self._scheduler) and job in scheduler.admission.running:
            scheduler.backend.interrupt()

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Run other model work between steps. Beside them, both would fight for the same cores."""
        chore = _Chore(work, Future())
        self._send(chore)
        return chore.result

    def stop(self) -> None:
        self._stopping = True
        self._send(None)

    def load(self) -> Scheduler:
        if self._scheduler is None:
            self._scheduler = self._load(lambda: self._inbox.put(None))
        return self._scheduler

    def serve(self) -> None:
        """The thread's body: returns after `stop`. Even a crash ends every job with an event."""
        try:
            busy = False
            while not self._stopping:
                self._receive(wait=not busy)
                self.busy_since = time.monotonic()
                chore_done = self._do_chore()
                busy = self._step() or chore_done or bool(self._chores)
        except BaseException:
            if self._scheduler:
                self._scheduler.fail_all(internal_error())
            raise
        finally:
            self._stopped = True
            self._refuse_the_rest()
        self._unload()

    def _step(self) -> bool:
        if self._scheduler is None:
            return False
        had_jobs = not self._scheduler.idle
        moved = self._scheduler.step()
        if had_jobs and self._scheduler.idle and not self._chores:
            # An agent's next request comes at once, and saving the cache would take cores from it.
            with contextlib.suppress(queue.Empty):
                self._handle(self._inbox.get(timeout=_QUIET_SECONDS))
        return moved

    def _send(self, message: Job | _Chore | None) -> None:
        self._inbox.put(message)
        if self._stopped:
            self._refuse_the_rest()
        elif scheduler := self._scheduler:
            scheduler.backend.interrupt()

    def _receive(self, *, wait: bool) -> None:
        if wait:
            self.busy_since = None
            unloadable = self._scheduler is not None and self._scheduler.idle
            try:
                message = self._inbox.get(timeout=self._idle_unload if unloadable else None)
            except queue.Empty:
                log.info("Idle: unloading the model")
                self._unload()
            else:
                self._handle(message)
        # Before the inbox is emptied, so that a later message still interrupts the coming step.
        if self._scheduler:
            self._scheduler.backend.forget_interrupt()
        while not self._inbox.empty():
            self._handle(self._inbox.get())

    def _handle(self, message: Job | _Cancel | _Chore | None) -> None:
        if isinstance(message, Job):
            try:
                self.load().submit(message)
            except HearthError as error:
                # Memory that was given up may be someone else's now. The next request tries again.
                log.error("Could not load the model again: %s", error)
                message.finish("error", unavailable(error.message, "model_unavailable"))
        elif isinstance(message, _Chore):
            self._chores.append(message)
        elif message and self._scheduler:
            self._scheduler.finish(message.job, "cancelled")

    def _do_chore(self) -> bool:
        """Chores get at most half of the time while jobs want it."""
        started = time.monotonic()
        busy = self._scheduler is not None and not self._scheduler.idle
        if not self._chores or (busy and started < self._next_chore_at):
            return False
        chore = self._chores.popleft()
        if chore.result.set_running_or_notify_cancel():
            try:
                chore.result.set_result(chore.work())
            except Exception as error:
                chore.result.set_exception(error)
        self._next_chore_at = 2 * time.monotonic() - started
        return True

    def _unload(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler:
            scheduler.close(shutting_down())

    def _refuse_the_rest(self) -> None:
        with contextlib.suppress(queue.Empty, IndexError):
            while True:
                message = self._chores.popleft() if self._chores else self._inbox.get_nowait()
                if isinstance(message, Job):
                    message.finish("error", shutting_down())
                elif isinstance(message, _Chore) and message.result.set_running_or_notify_cancel():
                    message.result.set_exception(shutting_down())
