"""Work for spare time gives way to every job and to other models, and never outlives its chat."""

import subprocess
import sys
import tempfile
import threading

import pytest

from hearthd.protocol.scopes import prefix_of
from hearthd.protocol.stats import Stats
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.cpu_lock import CpuLock
from hearthd.runtime.engine.engine import Engine
from hearthd.runtime.engine.scheduler import Scheduler
from tests.engine.fake import FakeBackend
from tests.engine.rig import GREEDY, Free, Watched
from tests.harness import wait_until

HISTORY = [3 + number % 50 for number in range(400)]


class Running:
    """An engine on its thread. `steps` lists each step's rows, and `on_step` runs before each."""

    def __init__(self, locks=None):
        backend, stats = FakeBackend(cells=2048, batch=64), Stats()
        self.steps, self.spare, self.on_step = [], [], lambda: None
        run = backend.run

        def recorded(inputs, interruptible_for):
            self.on_step()
            self.steps.append([list(each.tokens) for each in inputs])
            return run(inputs, interruptible_for)

        backend.run = recorded
        cache = PromptCache("model", 1 << 26, None, 0)
        self.engine = Engine(
            lambda wake: Scheduler(backend, cache, stats, wake, lambda: None, drafts=False),
            CpuLock(locks, stats, lambda: None),
        )
        self._thread = threading.Thread(target=self.engine.serve)

    def add_spare(self, scope="a", tokens=HISTORY):
        def build():
            self.spare.append(Watched(tokens, 0, scope, GREEDY, Free(), background=True, spare=True))
            return self.spare[-1].job

        self.engine.spare_work.add(scope, build)

    def ask(self, tokens, owner="b"):
        watched = Watched(tokens, 2, owner, GREEDY, Free())
        self.engine.submit(watched.job)
        return watched

    def has_read(self, scope):
        return any(
            each.job.scope == scope and each.endings and each.endings[0].reason == "length"
            for each in self.spare
        )

    def __enter__(self):
        self._thread.start()
        self.engine._wake()
        return self

    def __exit__(self, *_):
        self.engine.stop()
        self._thread.join()


def test_a_newcomer_goes_first_and_the_work_then_goes_on_from_where_it_was():
    running, newcomers = Running(), []
    running.add_spare()

    def arrive_during_the_second_step():
        if len(running.steps) == 1:
            newcomers.append(running.ask([60, 61, 62]))

    running.on_step = arrive_during_the_second_step
    with running:
        wait_until(lambda: running.has_read("a"))
    assert running.steps[2] == [[60, 61, 62]] and len(running.steps[3][0]) == 1
    assert newcomers[0].endings[0].reason == "length"
    assert running.spare[-1].cached == len(running.steps[0][0])  # The second was cut off.


@pytest.mark.parametrize("when", ["waiting", "running"])
def test_a_forgotten_scope_is_not_read_back_in(when):
    running, forgotten = Running(), threading.Event()
    running.add_spare("other", HISTORY[::-1])
    running.add_spare("a")

    def forget():
        running.on_step = lambda: None
        running.engine.forget(prefix_of("a"), forgotten.set)

    if when == "waiting":
        forget()
    else:
        running.on_step = forget
    with running:
        wait_until(lambda: running.has_read("other") and forgotten.is_set())
        again = running.ask(HISTORY, owner="a")
        wait_until(lambda: again.endings)
    assert again.cached == 0


def test_it_is_given_up_while_another_model_has_the_cpu():
    hold = "import fcntl, sys; fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_EX, 1, 1); print(flush=True); input()"
    with tempfile.TemporaryFile() as locks:
        lock = CpuLock(locks.fileno(), Stats(), lambda: None)
        assert not lock.is_wanted_elsewhere()
        command = [sys.executable, "-c", hold, str(locks.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, pass_fds=[locks.fileno()], **pipes) as other_model:
            other_model.stdout.readline()
            assert lock.is_wanted_elsewhere()
            other_model.communicate(b"\n")

    running = Running()
    running.add_spare()
    running.on_step = lambda: setattr(running.engine._cpu, "is_wanted_elsewhere", lambda: True)
    with running:
        wait_until(lambda: running.spare and running.spare[0].endings)
    assert running.spare[0].endings[0].reason == "cancelled" and len(running.steps) == 1
