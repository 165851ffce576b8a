"""Whose work goes first."""

from collections.abc import Sequence

from hearthd.runtime.engine.job import Job

# A job is overtaken by later ones until the engine has done this many times its size in other work.
_PATIENCE = 4
_MOST_CREDIT = 128  # Tokens


class FairShare:
    """Owners take turns by tokens served. Within one owner, short jobs go first and waiting ones age."""

    def __init__(self) -> None:
        self._served: dict[str, int] = {}
        self._served_at: dict[str, int] = {}
        self._arrived: dict[Job, int] = {}
        self._clock = 0

    def join(self, job: Job) -> None:
        if job.owner not in self._served:
            # An owner who was away goes next, with neither credit nor debt. But one who comes and goes with
            # each short request must not keep passing an owner who has waited all that time.
            overdue = [
                self._served[other.owner]
                for other in self._arrived
                if not other.background and self._clock - self._served_at[other.owner] > _MOST_CREDIT
            ]
            self._served[job.owner] = (
                min(overdue) + 1 if overdue else min(self._served.values(), default=1) - 1
            )
            self._served_at[job.owner] = self._clock
        self._arrived[job] = self._clock

    def leave(self, job: Job) -> None:
        del self._arrived[job]
        if all(other.owner != job.owner for other in self._arrived):
            del self._served[job.owner], self._served_at[job.owner]

    def charge(self, work: Sequence[tuple[Job, int]]) -> None:
        self._clock += max(tokens for _, tokens in work)
        for job, tokens in work:
            self._served[job.owner] += tokens
            self._served_at[job.owner] = self._clock
        # Or a slow answer would fall far behind a paste, and its owner's next prompt could block everyone.
        floor = max(self._served.values()) - _MOST_CREDIT
        self._served = {owner: max(served, floor) for owner, served in self._served.items()}

    def rank(self, job: Job, computed: int) -> tuple[bool, int, int]:
        """Lower goes first."""
        size = max(0, len(job.prompt) - computed) + job.usage.completion_tokens
        return job.background, self._served[job.owner], self._arrived[job] + _PATIENCE * size
