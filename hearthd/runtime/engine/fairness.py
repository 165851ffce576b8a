"""Ranks jobs, so that people share the model fairly."""

from collections.abc import Sequence

from hearthd.runtime.engine.job import Job

# Later jobs can overtake a job until the engine has done this many times the job's size in other work.
_PATIENCE = 4
_MOST_CREDIT = 128  # How many tokens one person may be behind another.


class FairShare:
    """Whoever was served least goes first. For one person, short jobs go first and waiting ones age."""

    def __init__(self) -> None:
        self._served: dict[str, int] = {}
        self._joined_at: dict[str, int] = {}
        self._served_at: dict[Job, int] = {}
        self._arrived: dict[Job, int] = {}
        self._clock = 0

    def join(self, job: Job) -> None:
        if job.person_id not in self._served:
            # A newly active person goes next. But a person who leaves and returns with each short request
            # goes behind any job that they have already overtaken, until that job has been served.
            last_time = self._joined_at.get(job.person_id, -1)
            overtaken = [
                self._served[other.person_id]
                for other, served_at in self._served_at.items()
                if not other.background and served_at <= last_time
            ]
            first = min(self._served.values(), default=1) - 1
            self._served[job.person_id] = min(overtaken) + 1 if overtaken else first
            self._joined_at[job.person_id] = self._clock
        self._arrived[job] = self._served_at[job] = self._clock

    def leave(self, job: Job) -> None:
        del self._arrived[job], self._served_at[job]
        if all(other.person_id != job.person_id for other in self._arrived):
            del self._served[job.person_id]
        if not self._arrived:
            self._joined_at.clear()

    def charge(self, work: Sequence[tuple[Job, int]]) -> None:
        self._clock += max(tokens for _, tokens in work)
        for job, tokens in work:
            self._served[job.person_id] += tokens
            self._served_at[job] = self._clock
        # Credit is capped. Otherwise decoding beside a long prefill would earn enough to block everyone.
        floor = max(self._served.values()) - _MOST_CREDIT
        self._served = {person_id: max(served, floor) for person_id, served in self._served.items()}

    def rank(self, job: Job, computed: int) -> tuple[bool, int, int]:
        """Lower goes first."""
        size = max(0, len(job.prompt) - computed) + job.usage.completion_tokens
        return job.background, self._served[job.person_id], self._arrived[job] + _PATIENCE * size
