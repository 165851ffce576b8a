"""Several models in little memory, with fake processes and a clock that jumps."""

import asyncio
import random
from dataclasses import replace

import pytest

from hearthd.hosting import supervisor
from hearthd.hosting.cache import fair_shares
from hearthd.hosting.eviction import Resident, victims
from hearthd.hosting.host import ModelHost
from hearthd.hosting.resources import cpu_shares
from hearthd.hosting.supervisor import Requester
from hearthd.models.catalog import Entry
from hearthd.models.find import checked
from hearthd.models.options import read_options
from hearthd.protocol.plans import RAM, total
from settings import Settings
from tests.fake_model import FakeModels
from tests.models.test_supervisor import JumpingLoop, now


class Home:
    """Models a to d take 1 MiB each, and a second to load."""

    def __init__(self, host, limit, sizes):
        self.host, self.limit, self.sizes = host, limit, sizes

    async def use(self, name, seconds=1.0, background=False):
        """Returns how long it waited."""
        asked = now()
        async with self.host.named(name).lease(Requester(name, background)) as client:
            waited = now() - asked
            await asyncio.sleep(seconds)
            assert self.host.memory.used[RAM] <= self.limit
            assert client.process.returncode is None
        return waited

    async def keep_using(self, name, until, **options):
        waits = []
        while now() < until:
            waits.append(await self.use(name, **options))
            await asyncio.sleep(0.05)
        return waits

    @property
    def loaded(self):
        return "".join(model.name for model in self.host.in_order() if model.state == "ready")

    @property
    def loads(self):
        return sum(model.supervisor.total_loads for model in self.host.in_order())


@pytest.fixture
def run(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "ModelClient", fake := FakeModels())
    fake.load_seconds = 1.0

    async def main(scenario, room_for, pinned):
        host, entries = ModelHost(Settings(state_dir=tmp_path, model_memory=f"{room_for}M")), []
        for name in "abcd":
            (path := tmp_path / f"{name}.gguf").write_bytes(tiny_model.read_bytes())
            entries.append(Entry(checked(path, name), name, read_options({"pinned": name in pinned}, "{}")))
        await host.serve(entries, entries[:1], None)
        await scenario(Home(host, room_for << 20, fake.sizes))
        host.stop()
        await host.wait_stopped()

    def run(scenario, room_for, pinned=""):
        with asyncio.Runner(loop_factory=JumpingLoop) as runner:
            runner.run(main(scenario, room_for, pinned))

    return run


def test_models_stay_until_their_room_is_needed_and_the_least_recently_used_idle_one_goes(run):
    async def scenario(home):
        for name in "abca":
            await home.use(name)
        await asyncio.sleep(3600)
        assert home.loaded == "abc"
        await home.use("d")
        assert home.loaded == "acd"
        await asyncio.gather(home.use("c", 30), home.use("b"))
        assert (home.loaded, home.loads) == ("bcd", 5)

    run(scenario, 3)


def test_a_pinned_model_stays(run):
    async def scenario(home):
        for name in "abcd":
            await home.use(name)
        assert home.loaded == "ad"

    run(scenario, 2, pinned="a")


def test_two_busy_models_take_turns_and_do_not_swap_at_every_request(run):
    async def scenario(home):
        both = await asyncio.gather(*(home.keep_using(name, 120, seconds=0.3) for name in "ab"))
        assert all(max(waits) < 8 and len(waits) > 120 for waits in both)
        assert home.loads < sum(map(len, both)) / 10

    run(scenario, 1)


def test_a_long_answer_finishes_before_its_model_leaves_and_later_ones_wait(run):
    async def scenario(home):
        async def later(name, delay):
            await asyncio.sleep(delay)
            return await home.use(name)

        _, other, latecomer = await asyncio.gather(home.use("a", 100), later("b", 10), later("a", 20))
        assert (round(other), round(latecomer)) == (92, 85)

    run(scenario, 1)


def test_a_small_model_that_keeps_coming_back_cannot_starve_a_large_one(run):
    async def scenario(home):
        home.sizes["c"] = 2 << 20
        others = asyncio.gather(home.keep_using("a", 100, seconds=20), home.keep_using("b", 100, seconds=0.3))
        await asyncio.sleep(10)
        assert await home.use("c") < 15
        await others

    run(scenario, 2)


def test_a_model_that_is_changed_while_it_waits_is_loaded_as_changed(run):
    async def scenario(home):
        answering = asyncio.create_task(home.use("a", 30))
        await asyncio.sleep(10)
        waiting, model = asyncio.create_task(home.use("b")), home.host.named("b").supervisor
        await asyncio.sleep(5)
        model.configure(replace(model.spec, settings=Settings(ctx=700)))
        await asyncio.gather(answering, waiting)
        assert (model.granted.context, model.total_loads) == (700, 1)

    run(scenario, 1)


def test_nothing_is_evicted_for_a_request_that_has_left(run):
    async def scenario(home):
        answering = asyncio.create_task(home.use("a", 100))
        await asyncio.sleep(10)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(home.use("b"), 10)
        assert await home.use("a") < 0.1
        await answering
        await asyncio.sleep(60)
        assert (home.loaded, home.loads, home.host.named("b").state) == ("a", 1, "stopped")

    run(scenario, 1)


def test_a_background_key_waits_for_people_and_people_do_not_wait_for_it(run):
    async def scenario(home):
        people = asyncio.create_task(home.keep_using("a", 60))
        await asyncio.sleep(2)
        assert 60 < await home.use("b", background=True) < 75
        assert max((await people)[1:]) < 0.1
        assert await home.use("a") < 1.1

    run(scenario, 1)


@pytest.mark.parametrize("seed", range(5))
def test_every_request_is_served_within_the_limit_whatever_their_order(run, seed):
    async def scenario(home):
        async def request(name, delay, seconds, patience):
            await asyncio.sleep(delay)
            await asyncio.wait([task := asyncio.create_task(home.use(name, seconds))], timeout=patience)
            return task.cancel() or task.result()

        pick = random.Random(seed)
        asked = [
            (pick.choice("abcd"), pick.uniform(0, 60), pick.uniform(0, 3), pick.choice([0.5, 2, 99]))
            for _ in range(80)
        ]
        outcomes = await asyncio.gather(*(request(*each) for each in asked))
        assert not any(
            outcome is True and each[3] == 99 for outcome, each in zip(outcomes, asked, strict=True)
        )

    run(scenario, 1 + seed % 2)


def test_eviction_frees_enough_of_each_device_and_no_more():
    pick = random.Random(0)
    for _ in range(500):
        memories = [{RAM: pick.randrange(5), "GPU": pick.randrange(5)} for _ in range(6)]
        needs, residents = (
            memories.pop(),
            [Resident(each, pick.random(), busy=pick.random() < 0.3) for each in memories],
        )
        limits = {RAM: pick.randrange(5, 15), "GPU": pick.randrange(5, 15)}

        def fits_without(gone, needs=needs, residents=residents, limits=limits):
            used = total([needs, *(each.memory for each in residents if each not in gone)])
            return all(used[name] <= limits[name] for name in limits)

        chosen = victims(residents, needs, limits)
        assert fits_without(chosen)
        assert not any(fits_without(set(chosen) - {each}) for each in chosen)
        if fits_without([each for each in residents if not each.busy]):
            assert not any(each.busy for each in chosen)


def test_the_disk_budget_holds_and_a_full_folder_cannot_push_a_small_one_out():
    assert fair_shares(800, {"a": 0}, ["a"]) == {"a": 800}
    assert fair_shares(800, {"a": 750, "b": 50}, ["a"]) == {"a": 750, "b": 50}
    assert fair_shares(800, {"a": 750, "b": 50}, ["b"]) == {"a": 650, "b": 150}
    assert fair_shares(800, {"a": 900, "b": 900}, ["a", "b"]) == {"a": 400, "b": 400}


def test_each_key_gets_the_same_share_of_the_cpu_however_it_spreads_its_requests():
    one, two, three, indexer = Requester("1"), Requester("2"), Requester("3"), Requester("4", background=True)
    assert cpu_shares({"a": [one] * 9, "b": []}) == {}
    assert cpu_shares({"a": [one] * 9, "b": [two, three]}) == pytest.approx({"a": 1 / 3, "b": 2 / 3})
    assert cpu_shares({"a": [one], "b": [one], "c": [two]}) == {"a": 0.25, "b": 0.25, "c": 0.5}
    assert cpu_shares({"a": [one], "b": [indexer]})["b"] < 0.05
