"""Jobs that run only while nothing else wants the machine, and that nobody waits for."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from hearthd.protocol.scopes import tag_of
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.scheduler import Scheduler

log = logging.getLogger(__name__)

_MOST_WAITING = 4


@dataclass(eq=False)
class _Task:
    scope: str
    build: Callable[[], Job | None]
    built: Future[Job | None] | None = None


class SpareWork:
    """For the engine thread only. The newest task goes first, and one runs at a time."""

    def __init__(self, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._wake = wake
        self._waiting: deque[_Task] = deque(maxlen=_MOST_WAITING)
        self._running: tuple[_Task, Job] | None = None
        self._builder = ThreadPoolExecutor(1, "spare work")

    @property
    def pending(self) -> bool:
        return bool(self._waiting or (self._running and not self._running[1].ended))

    def add(self, scope: str, build: Callable[[], Job | None]) -> None:
        """`build` may be slow, so it runs on another thread. It gives None if there is nothing to do."""
        self._waiting.append(_Task(scope, build))

    def start_next(self) -> bool:
        """Call it while the engine is idle. Returns whether a job has started."""
        self._running = None
        while self._waiting:
            task = self._waiting[-1]
            if task.built is None:
                task.built = self._builder.submit(task.build)
                task.built.add_done_callback(lambda _: self._wake())
            if not task.built.done():
                return False
            self._waiting.pop()
            if error := task.built.exception():
                log.error("Spare work could not be prepared", exc_info=error)
                continue
            job = task.built.result()
            if job and not self._scheduler.admission.is_cached(job):
                self._running = task, job
                self._scheduler.submit(job)
                return True
        return False

    def make_way(self) -> None:
        """Stops the running job, and keeps it for later. What it has read stays in the cache."""
        if self._running:
            task, job = self._running
            self._running = None
            if not job.ended:
                self._scheduler.finish(job, "cancelled")
                self.add(task.scope, task.build)

    def forget(self, prefix: bytes = b"") -> None:
        """Drops the tasks of the scopes whose tag starts with `prefix`. The default drops every task."""
        self.make_way()
        for task in list(self._waiting):
            if tag_of(task.scope).startswith(prefix):
                self._waiting.remove(task)
