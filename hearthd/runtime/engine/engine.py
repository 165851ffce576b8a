"""The engine's loop. Its thread alone touches the model, and other threads send it messages."""

import contextlib
import queue
from collections.abc import Callable
from dataclasses import dataclass

from hearthd.errors import shutting_down
from hearthd.protocol.messages import CacheBudget
from hearthd.runtime.engine.cpu_lock import CpuLock
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.scheduler import Scheduler
from hearthd.runtime.engine.spare_work import SpareWork

_QUIET_SECONDS = 0.25


@dataclass(frozen=True)
class _Cancel:
    job: Job


@dataclass(frozen=True)
class _Forget:
    prefix: bytes
    done: Callable[[], None]


_Message = Job | _Cancel | _Forget | CacheBudget | None


class Engine:
    """`build` is given a function that wakes the loop."""

    def __init__(self, build: Callable[[Callable[[], None]], Scheduler], cpu: CpuLock) -> None:
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._scheduler = build(self._wake)
        self.spare_work = SpareWork(self._scheduler, self._wake)
        self._cpu = cpu
        self._stopping = False
        self._preparing = True

    def submit(self, job: Job) -> None:
        self._inbox.put(job)
        self.interrupt()

    def cancel(self, job: Job) -> None:
        """Harmless if the job has ended."""
        self._inbox.put(_Cancel(job))
        if job in self._scheduler.admission.running:
            self.interrupt()

    def forget(self, prefix: bytes, done: Callable[[], None]) -> None:
        self._inbox.put(_Forget(prefix, done))
        self.interrupt()

    def resize_cache(self, budget: CacheBudget) -> None:
        self._inbox.put(budget)

    def interrupt(self) -> None:
        self._scheduler.backend.interrupt()

    def stop(self) -> None:
        self._stopping = True
        self._wake()
        self.interrupt()

    def serve(self) -> None:
        """Returns after `stop`, when every job has ended and the prompt cache is saved."""
        scheduler = self._scheduler
        busy = True
        while not self._stopping:
            self._receive(wait=not busy)
            if self.spare_work.pending and self._cpu.is_wanted_elsewhere():
                self.spare_work.forget()
            had_jobs = not scheduler.idle
            self._cpu.take()
            busy = scheduler.step()
            busy = scheduler.encode(self._while_encoding) or busy
            if scheduler.idle or not busy:
                self._cpu.release()
            if had_jobs and scheduler.idle:
                # An agent's next request comes at once, and saving the cache would take cores from it.
                with contextlib.suppress(queue.Empty):
                    self._handle(self._inbox.get(timeout=_QUIET_SECONDS))
                busy = True
            elif scheduler.idle and not busy:
                busy = self.spare_work.start_next() or self._prepare_a_piece()
        self._cpu.release()
        self._receive(wait=False)
        scheduler.close(shutting_down())

    def _prepare_a_piece(self) -> bool:
        if self._preparing:
            self._cpu.take()
            self._preparing = self._scheduler.backend.prepare_a_piece()
            self._cpu.release()
        return self._preparing

    def _wake(self) -> None:
        self._inbox.put(None)

    def _while_encoding(self) -> bool:
        self._receive(wait=False)
        if self._stopping:
            for job in list(self._scheduler.admission.running):
                self._scheduler.finish(job, "error", shutting_down())
            return False
        self._cpu.take()
        return self._scheduler.step()

    def _receive(self, *, wait: bool) -> None:
        if wait:
            self._handle(self._inbox.get())
        # The interrupt is cleared before the inbox is emptied, so a later message still interrupts the step.
        self._scheduler.backend.forget_interrupt()
        while not self._inbox.empty():
            self._handle(self._inbox.get())

    def _handle(self, message: _Message) -> None:
        if isinstance(message, Job):
            self.spare_work.make_way()
            self._scheduler.submit(message)
        elif isinstance(message, CacheBudget):
            self._scheduler.resize_cache(message)
        elif isinstance(message, _Forget):
            self.spare_work.forget(message.prefix)
            self._scheduler.forget(message.prefix).add_done_callback(lambda _: message.done())
        elif message:
            self._scheduler.finish(message.job, "cancelled")
