import random
import stat
import threading
from types import SimpleNamespace

import pytest

from hearthd.hosting.cache import clear
from hearthd.runtime.engine import saver
from hearthd.runtime.engine.cache import disk
from tests.engine.fake import FakeBackend, continuation
from tests.engine.rig import Rig
from tests.engine.test_scheduling import text


def rig_on(folder, **options):
    return Rig(FakeBackend(cells=2048, sequences=1), folder=folder, **options)


def fill(folder, prompt):
    rig = rig_on(folder)
    rig.ask(prompt)
    rig.close()


def test_each_tier_serves_in_turn(tmp_path):
    rig = rig_on(tmp_path)
    rig.ask(text(1000))
    rig.ask(text(1000))
    rig.ask([0, 0])  # A side request takes the only slot.
    rig.ask(text(1000))
    rig.close()
    assert rig.stats.reused_tokens == {"pool": 999, "ram": 999, "disk": 0}
    rig = rig_on(tmp_path)
    assert rig.ask(text(1000)).tokens == continuation(text(1000), 4)
    assert rig.stats.reused_tokens == {"pool": 0, "ram": 0, "disk": 999}


def test_a_turn_writes_only_its_new_blocks(tmp_path):
    fill(tmp_path, text(1000))
    before = {file.name: file.stat().st_ino for file in tmp_path.iterdir()}
    fill(tmp_path, text(1000) + continuation(text(1000), 4) + text(50, 1))
    after = {file.name: file.stat().st_ino for file in tmp_path.iterdir()}
    assert (len(before), len(after), len(before.items() & after.items())) == (8, 9, 7)


def test_files_are_private_and_can_be_cleared(tmp_path):
    folder = tmp_path / ("a" * 16)
    fill(folder, text(300))
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    rig = rig_on(folder)
    assert clear(tmp_path) > 0
    job = rig.ask(text(300))
    assert (job.cached, job.tokens) == (0, continuation(text(300), 4))


def test_one_recomputation_heals_a_cleared_cache(tmp_path):
    folder = tmp_path / ("a" * 16)
    fill(folder, text(1000))
    rig = rig_on(folder, ram=0)
    clear(tmp_path)
    assert [rig.ask(prompt).cached for prompt in (text(1000), [0, 0], text(1000))] == [0, 0, 999]


def test_a_chat_larger_than_the_budget_keeps_its_start():
    rig = rig_on(None, ram=30_000)
    rig.ask(text(2000))
    rig.ask([0, 0])
    assert rig.ask(text(2000)).cached >= 256


def test_a_slow_disk_does_not_hold_up_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_MAX_BACKLOG", 0)
    rig, stuck = rig_on(tmp_path), threading.Event()
    rig.cache._disk._writer.submit(stuck.wait, 20)
    assert rig.ask(text(1000)).endings
    assert not list(tmp_path.iterdir())
    stuck.set()
    rig.close()
    assert rig_on(tmp_path).ask(text(1000)).cached == 999


def test_another_model_does_not_read_the_files(tmp_path):
    fill(tmp_path, text(300))
    assert rig_on(tmp_path, identity="other").ask(text(300)).cached == 0


def test_a_chat_loses_its_end_first_even_across_a_restart(tmp_path):
    fill(tmp_path, text(1000))
    smaller = sum(file.stat().st_size + 4096 for file in tmp_path.iterdir()) // 2
    assert 256 <= rig_on(tmp_path, disk=smaller).ask(text(1000)).cached <= 512


def test_an_entry_larger_than_the_budget_is_skipped(tmp_path):
    rig = rig_on(tmp_path, ram=1000, disk=1000)
    for seed in range(20):
        rig.ask(text(200, seed))
    rig.close()
    assert (rig.cache.ram.used, list(tmp_path.iterdir())) == (0, [])


def test_a_full_disk_costs_only_a_recomputation(tmp_path, caplog, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(disk.Path, "replace", full)
        rig = rig_on(tmp_path, ram=0)
        for prompt in (text(300), [0, 0]):
            rig.ask(prompt)
        rig.cache._disk.caught_up().result()
        job = rig.ask(text(300))
        rig.close()
    assert (job.cached, job.tokens) == (0, continuation(text(300), 4))
    assert list(tmp_path.iterdir()) == []
    assert caplog.text.count("No space left") == 1


@pytest.mark.parametrize("seed", range(40))
def test_no_damage_to_a_file_reaches_the_model(tmp_path, seed):
    rng = random.Random(seed)
    fill(tmp_path, text(400))
    victim, other = rng.sample(sorted(tmp_path.iterdir()), 2)
    data = bytearray(victim.read_bytes())
    at = rng.randrange(rng.choice([40, 600, len(data)])) % len(data)
    flipped = data[:at] + bytes([data[at] ^ (1 << rng.randrange(8))]) + data[at + 1 :]
    victim.write_bytes(
        rng.choice([flipped, flipped, data[:at], data + b"x", rng.randbytes(at), other.read_bytes()])
    )
    (tmp_path / "left-by-a-kill.part").write_bytes(data[:at])
    rig = rig_on(tmp_path)
    job = rig.ask(text(400))
    rig.close()
    assert job.tokens == continuation(text(400), 4)
    assert job.cached in (0, 128, 256, 384)
    assert not list(tmp_path.glob("*.part"))


def test_a_hit_on_disk_is_kept_in_ram(tmp_path):
    fill(tmp_path, text(1000))
    rig = rig_on(tmp_path)
    for prompt in (text(1000), [0, 0], text(1000)):
        rig.ask(prompt)
    assert rig.stats.reused_tokens == {"pool": 0, "ram": 999, "disk": 999}


class CountingSaves(FakeBackend):
    """Each block takes 20 ms of the clock to save, and each step 50 ms."""

    def __init__(self, monkeypatch):
        super().__init__(cells=16384, sequences=3, batch=512)
        self.now, self.saves_by_step = 0.0, [0]
        monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: self.now))

    def run(self, inputs, interruptible_for):
        self.now += 0.05
        self.saves_by_step.append(0)
        return super().run(inputs, interruptible_for)

    def save_span(self, sequence, start, end):
        self.now += 0.02
        self.saves_by_step[-1] += 1
        return super().save_span(sequence, start, end)


@pytest.mark.parametrize("steps_between", [0, 300])
def test_a_long_chat_is_saved_between_the_steps_of_a_stream_that_never_ends(monkeypatch, steps_between):
    rig = Rig(CountingSaves(monkeypatch), drafts=False)
    stream = rig.submit(text(10), 3000, "reader")
    chat = rig.submit(text(12_000, 1), 1)
    rig.until(lambda: chat.endings)
    rig.step(steps_between)
    assert sum(rig.backend.saves_by_step) >= steps_between // 10
    third = rig.submit(text(6000, 2), 1)
    rig.until(lambda: third.endings)
    assert not stream.endings
    assert sum(rig.backend.saves_by_step) >= 94
    assert max(rig.backend.saves_by_step) <= 3


def test_idle_chats_leave_the_pool_where_they_would_slow_others_and_come_back():
    rig = Rig(FakeBackend())
    rig.backend.idle_cells_cost = True
    first = rig.ask([1] * 200)
    second = rig.ask([2] * 10, owner="b")
    assert rig.backend.used < len(second.job.tokens) + 1
    assert rig.ask(first.job.tokens).cached >= 200
