"""Drives a scheduler by hand, a step at a time."""

import threading

from hearthd.errors import shutting_down
from hearthd.protocol.requests import Sampling
from hearthd.protocol.stats import Stats
from hearthd.protocol.updates import Finished
from hearthd.runtime.engine.cache.disk import Disk
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.job import Job, SampledToken
from hearthd.runtime.engine.scheduler import Scheduler

GREEDY = Sampling(temperature=0)


class Free:
    """A guide that allows everything and never ends the answer."""

    def invited(self):
        return None

    def is_free(self):
        return self.allowed() is None and self.likely() is None

    def allowed(self):
        return None

    def forced(self):
        return ()

    def likely(self):
        return None

    def take(self, token):
        return False


class Watched:
    def __init__(self, prompt, max_tokens, owner, sampling, guide, **options):
        self.events = []
        self.job = Job(owner, list(prompt), max_tokens, sampling, guide, self.events.append, **options)

    @property
    def tokens(self):
        return [event.id for event in self.events if isinstance(event, SampledToken)]

    @property
    def endings(self):
        return [event for event in self.events if isinstance(event, Finished)]

    @property
    def cached(self):
        return self.job.usage.cached_tokens


class Rig:
    def __init__(self, backend, *, ram=1 << 26, folder=None, disk=1 << 26, drafts=True, identity="model"):
        self.backend = backend
        self.stats = Stats()
        self.cache = PromptCache(identity, ram, Disk(folder) if folder else None, disk)
        self.on_flush = lambda: None
        self.woken = threading.Event()
        self.scheduler = Scheduler(
            backend, self.cache, self.stats, self.woken.set, lambda: self.on_flush(), drafts=drafts
        )

    def submit(self, prompt, max_tokens=4, owner="a", sampling=GREEDY, guide=None, **options):
        watched = Watched(prompt, max_tokens, owner, sampling, guide or Free(), **options)
        self.scheduler.submit(watched.job)
        return watched

    def step(self, count=1):
        for _ in range(count):
            self.woken.clear()
            moved = self.scheduler.step()
            if not (self.scheduler.encode(self.scheduler.step) or moved or self.scheduler.idle):
                assert self.woken.wait(5), "jobs are waiting, and nothing will wake the engine"

    def until(self, condition):
        for _ in range(20_000):
            if condition():
                return
            self.step()
        raise AssertionError("no end in sight")

    def settle(self):
        """Finish every job, then save idle slots as the engine does when it is quiet."""
        self.until(lambda: self.scheduler.idle)
        while self.scheduler.step():
            pass

    def ask(self, *args, **options):
        watched = self.submit(*args, **options)
        self.settle()
        return watched

    def close(self):
        self.scheduler.close(shutting_down())
