"""Seeded random histories against the fake backend, whose answers go wrong if any cached cell is wrong."""

import os
import random

import pytest

from hearthd.runtime.engine.tokens import common_prefix
from tests.engine.fake import SLOW_WHEN_NARROW, USUAL_COSTS, VOCAB, FakeBackend, Guessing, continuation
from tests.engine.rig import Rig

CELLS = 768


class Household:
    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        self.folder = folder
        self.shape = {"cells": CELLS, "sequences": rng.randint(1, 4), "recurrent": rng.random() < 0.5}
        self.shape["costs"] = USUAL_COSTS if seed % 3 else SLOW_WHEN_NARROW
        if seed % 2:
            self.shape |= {"recurrent": False, "window": rng.choice([64, 256, 512])}
        self.budgets = {"ram": rng.choice([0, 30_000, 1 << 24]), "disk": rng.choice([0, 40_000, 1 << 24])}
        self.has_draft_model = seed % 5 < 3
        self.idle_cells_cost = seed % 7 == 0
        self.rig = self.new_rig()
        self.jobs = []
        self.may_fail = set()

    def new_rig(self):
        backend = FakeBackend(**self.shape)
        backend.drafter = Guessing(backend) if self.has_draft_model else None
        backend.idle_cells_cost = self.idle_cells_cost
        return Rig(backend, folder=self.folder, **self.budgets)

    def submit(self):
        rng = self.rng
        earlier = list(rng.choice(self.jobs).job.tokens) if self.jobs and rng.random() < 0.8 else []
        start = earlier if rng.random() < 0.5 else earlier[: rng.randrange(len(earlier) + 1)]
        added = rng.choices(range(VOCAB), k=rng.choice([0, 1, 20, 150, 400]))
        prompt = (start + added)[: CELLS - 1] or [1]
        count = min(rng.choice([1, 10, 300]), CELLS - len(prompt))
        owner = rng.choice("aabc")
        for _ in range(rng.choice([1, 1, 3])):
            self.jobs.append(self.rig.submit(prompt, count, owner, background=owner == "c"))

    def step(self):
        self.rig.step(self.rng.choice([1, 3, 20, 150]))

    def interrupt(self):
        self.rig.backend.interrupt()
        self.rig.step()
        self.rig.backend.forget_interrupt()

    def cancel(self):
        if self.jobs:
            self.rig.scheduler.finish(self.rng.choice(self.jobs[-5:]).job, "cancelled")

    def preempt(self):
        if runs := self.rig.scheduler.admission.in_order():
            self.rig.scheduler.admission.preempt(self.rng.choice(runs))

    def evict(self):
        self.rig.scheduler.pool.evict_for(CELLS)

    def fail_a_step(self):
        running = self.unfinished()
        self.rig.backend.fail_next = True
        self.rig.step()
        self.rig.backend.fail_next = False
        self.may_fail |= running - self.unfinished()

    def restart(self):
        self.may_fail |= self.unfinished()
        self.rig.close()
        files = sorted(self.folder.iterdir())
        assert sum(file.stat().st_size for file in files) <= self.budgets["disk"]
        for file in files[::3] if self.rng.random() < 0.5 else []:
            data = file.read_bytes()
            file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
        self.rig = self.new_rig()

    def unfinished(self):
        return {watched for watched in self.jobs if not watched.endings}

    def check_books(self):
        backend = self.rig.backend
        assert 0 <= self.rig.scheduler.pool.used() - backend.used <= backend.window * (backend.sequences - 1)
        for tier in (self.rig.cache.ram, self.rig.cache.files):
            assert sum(tier.sizes.values()) == tier.used <= tier.budget

    def check_job(self, watched):
        job = watched.job
        assert watched.endings == watched.events[-1:] != []
        assert watched.tokens == continuation(job.prompt, len(watched.tokens))
        reason = watched.endings[0].reason
        assert reason != "error" or watched in self.may_fail
        assert reason != "length" or len(watched.tokens) == job.max_tokens
        own = [
            other.job for other in self.jobs if other.job.person_id == job.person_id and other is not watched
        ]
        shared = [common_prefix(job.tokens, other.tokens) for other in own]
        assert watched.cached <= max(shared, default=0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_HISTORIES", "40"))))
def test_every_request_ends_once_with_its_own_tokens_and_leaks_nothing(seed, tmp_path):
    home = Household(seed, tmp_path)
    actions = [home.submit, home.step, home.cancel, home.preempt, home.evict, home.interrupt]
    actions += [home.fail_a_step, home.restart]
    for action in home.rng.choices(actions, [8, 10, 2, 2, 1, 1, 0.5, 0.5], k=40):
        action()
        home.check_books()
    home.rig.settle()
    for watched in home.jobs:
        home.check_job(watched)
    assert home.rig.scheduler.pool.evict_for(CELLS)
    assert home.rig.backend.used == home.rig.backend.open_samplers == 0
    home.rig.close()
