"""A model's states, with a fake process and a clock that jumps to the next timer. Minutes take no time."""

import asyncio
import contextlib
import selectors
from dataclasses import replace
from itertools import pairwise

import pytest

from hearthd.errors import HearthError
from hearthd.hosting import supervisor, watch
from hearthd.hosting.host import ModelHost
from hearthd.hosting.supervisor import Requester
from hearthd.models.catalog import Entry
from hearthd.models.find import checked
from hearthd.protocol.messages import Start, Tokenize
from settings import Settings
from tests.fake_model import FakeModels


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now, selector = 0.0, selectors.DefaultSelector()
        select = selector.select

        def jump(timeout):
            assert timeout is not None, "nothing will ever happen"
            self.now += timeout
            return select(0)

        selector.select = jump
        super().__init__(selector)

    def time(self):
        return self.now

    def run_in_executor(self, _, work, *arguments):
        done = self.create_future()
        done.set_result(work(*arguments))
        return done


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(supervisor, "ModelClient", models := FakeModels())
    return models


@pytest.fixture
def run(tiny_model, fake, tmp_path):
    """run(scenario, **settings) gives the scenario a supervisor whose model has loaded once."""

    async def main(scenario, settings):
        file = checked(tiny_model, "tiny")
        host = ModelHost(settings)
        await host.serve([entry := Entry(file, "tiny")], [entry], None)
        model = host.defaults["chat"].supervisor
        await answer(model)
        await scenario(model)
        model.stop()
        await model.wait_stopped()

    def run(scenario, **settings):
        with asyncio.Runner(loop_factory=JumpingLoop) as runner:
            runner.run(main(scenario, Settings(state_dir=tmp_path, **settings)))

    return run


async def answer(model):
    """How one request ends."""
    try:
        async with model.lease(Requester("key")) as client:
            updates = []
            await client.call(Start("key", False, 1), on_update=updates.append)
            return updates[-1].event.reason
    except HearthError as error:
        return error.code


def now():
    return asyncio.get_running_loop().time()


def test_failed_loads_back_off_up_to_a_minute_and_recover_unasked(run, fake):
    async def scenario(model):
        fake.load_result = HearthError("no memory")
        fake.clients[0].end(-9)
        await asyncio.sleep(0.1)
        assert (model.state, model.failing) == ("stopped", False)
        assert await answer(model) == "model_unavailable"
        await asyncio.sleep(200)
        starts = [client.started_at for client in fake.clients[1:]]
        assert [round(b - a) for a, b in pairwise(starts)] == [2, 4, 8, 16, 32, 60, 60]
        assert model.failing
        fake.load_result = None
        await asyncio.sleep(61)
        assert (model.state, model.failing, await answer(model)) == ("ready", False, "stop")

    run(scenario)


def test_a_retry_that_is_given_new_settings_while_it_loads_is_tried_again(run, fake):
    async def scenario(model):
        fake.load_result = HearthError("no memory")
        fake.clients[0].end(-9)
        await asyncio.sleep(0.1)
        assert await answer(model) == "model_unavailable"
        fake.load_result = "hang"
        await asyncio.sleep(3)
        assert (model.state, model.failing) == ("starting", True)
        fake.load_result, retry = None, fake.clients[-1]
        model.configure(replace(model.spec, settings=Settings(ctx=700)))
        retry.end(-11)
        await asyncio.sleep(1)
        assert (model.state, model.failing, model.info.plan.context) == ("ready", False, 700)

    run(scenario)


def test_crashes_between_good_answers_are_not_backed_off_from(run, fake):
    async def scenario(model):
        good = fake.script
        for _ in range(5):
            fake.script = ["crash"]
            assert await answer(model) == "model_crashed"
            fake.script = good
            assert await answer(model) == "stop"
        assert now() < 1

    run(scenario)


@pytest.mark.parametrize("work", ["answer", "call", "load"])
def test_a_process_that_stands_still_is_killed_at_the_timeout(run, fake, work):
    async def scenario(model):
        await asyncio.sleep(1000)  # Idling is no hang.
        started, fake.script = now(), ["hang"]
        if work == "call":
            async with model.lease(Requester("key")) as client:
                with contextlib.suppress(HearthError):
                    await client.call(Tokenize("a", False, False))
        elif work == "load":
            fake.load_result = "hang"
            fake.clients[0].end(-9)
            await asyncio.sleep(0.1)
            assert await answer(model) == "model_unavailable"
        else:
            assert await answer(model) == "model_crashed"
        assert 300 <= now() - started < 303
        assert "made no progress" in model.failure.message

    run(scenario)


def test_a_long_answer_that_keeps_moving_is_left_alone(run, fake):
    async def scenario(model):
        fake.script = ["hang"]
        answering = asyncio.create_task(answer(model))
        for _ in range(10):
            await asyncio.sleep(200)
            model.stats.progress_at = now()
        assert (model.state, answering.done()) == ("ready", False)
        answering.cancel()

    run(scenario, idle_unload=5)


def test_a_request_during_an_unload_that_hangs_gets_a_new_process(run, fake):
    async def scenario(model):
        fake.obeys_stop = False
        await asyncio.sleep(70)
        assert model.state == "stopping"
        assert await asyncio.gather(answer(model), answer(model)) == ["stop", "stop"]
        assert [client.process.returncode for client in fake.clients] == [-9, None]
        fake.obeys_stop = True

    run(scenario, idle_unload=60)


def test_an_unexpected_exception_during_a_reload_ends_the_request(run, monkeypatch, caplog):
    async def scenario(model):
        await asyncio.sleep(70)
        monkeypatch.setattr(watch, "check_again", lambda *_, **__: 1 / 0)
        assert await answer(model) == "model_unavailable"
        assert "ZeroDivisionError" in caplog.text

    run(scenario, idle_unload=60)
