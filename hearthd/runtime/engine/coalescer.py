"""Gathers a fast model's tokens, because each wake of their readers takes a core from the model."""

import time
from collections.abc import Iterable

from hearthd.runtime.engine.job import Job

_HOLD_SECONDS = 0.03  # Two frames of a screen.


class TokenCoalescer:
    def __init__(self) -> None:
        self._jobs: set[Job] = set()
        self._sent_at = 0.0

    def add(self, jobs: Iterable[Job], step_seconds: float) -> None:
        """Holds their tokens if another such step would end in time."""
        self._jobs.update(jobs)
        if time.monotonic() + step_seconds > self._sent_at + _HOLD_SECONDS:
            self.send()

    def send(self) -> None:
        for job in self._jobs:
            job.flush()
        self._jobs.clear()
        self._sent_at = time.monotonic()
