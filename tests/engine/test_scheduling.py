import random

import pytest

from hearthd.protocol.updates import Queued
from hearthd.runtime.engine.restorer import PrefixRestorer
from tests.engine.fake import VOCAB, FakeBackend, continuation
from tests.engine.rig import Free, Rig


def text(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def roomy(**options):
    return Rig(FakeBackend(cells=8192, **options), drafts=False)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_common_prefix_is_computed_once(recurrent):
    rig = roomy(sequences=4, recurrent=recurrent)
    jobs = [rig.submit(text(700) + [seed] * 20, 1) for seed in range(1, 5)]
    rig.settle()
    assert rig.backend.computed == 700 + 4 * 20
    assert sorted(job.cached for job in jobs) == [0, 700, 700, 700]


@pytest.mark.parametrize("recurrent", [False, True])
def test_choices_share_even_a_short_prompt_without_any_cache(recurrent):
    rig = Rig(FakeBackend(recurrent=recurrent), ram=0, drafts=False)
    for _ in range(3):
        rig.submit(text(12), 1)
    rig.settle()
    assert rig.backend.computed == 11 + 3


def test_owners_share_nothing():
    rig = roomy()
    rig.ask(text(300), owner="a")
    assert rig.ask(text(300), owner="b").cached == 0


@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_short_question_overtakes_a_paste_that_fills_the_pool(owner):
    rig = Rig(FakeBackend(cells=2048))
    paste = rig.submit(text(2040))
    rig.step(2)
    question = rig.submit(text(30, 1), 8, owner)
    rig.step()
    assert question.tokens
    rig.until(lambda: question.endings)
    assert not paste.tokens
    rig.settle()
    assert paste.tokens == continuation(text(2040), 4)


@pytest.mark.parametrize("owner", ["a", "b"])
def test_long_prompts_cannot_hold_every_slot(owner):
    rig = roomy(sequences=2)
    pastes = [rig.submit(text(3000, seed), 1) for seed in (1, 2)]
    rig.step(2)
    question = rig.submit(text(20), 1, owner)
    rig.step()
    assert question.endings
    rig.settle()
    assert [paste.tokens for paste in pastes] == [continuation(text(3000, seed), 1) for seed in (1, 2)]
    assert rig.backend.computed <= 6020


@pytest.mark.parametrize("still_answering", [False, True])
def test_an_earlier_paste_is_not_held_against_a_key(still_answering):
    rig = roomy(sequences=4)
    rig.submit(text(10), 1000, "reader")
    earlier = rig.submit(text(3000, 1), 500 if still_answering else 1, "b")
    rig.until(lambda: earlier.tokens)
    paste = rig.submit(text(3000, 2), 1, "a")
    question = rig.submit(text(20, 3), 1, "b")
    rig.until(lambda: question.endings)
    assert paste.job.usage.prefill_tokens < 400


def test_a_running_answer_gets_a_token_in_every_step_of_a_paste():
    rig = roomy()
    stream = rig.submit(text(10), 500)
    rig.step()
    paste = rig.submit(text(2000, 1))
    while not paste.tokens:
        before = len(stream.tokens)
        rig.step()
        assert len(stream.tokens) == before + 1


@pytest.mark.parametrize(("hold", "expected"), [(0, [1, 2, 3, 4, 5]), (1000, [1, 4, 5])])
def test_quick_tokens_are_gathered_but_never_the_first_or_across_a_paste(monkeypatch, hold, expected):
    monkeypatch.setattr("hearthd.runtime.engine.coalescer._HOLD_SECONDS", hold)
    rig, sent = roomy(), []
    stream = rig.submit(text(10), 500)
    rig.on_flush = lambda: sent.append(len(stream.tokens))
    rig.step(4)
    rig.submit(text(20, 1))
    rig.step()
    assert sorted(set(sent) - {0}) == expected


def test_a_key_with_a_backlog_does_not_keep_another_waiting():
    rig = roomy(sequences=1)
    backlog = [rig.submit(text(50, seed), 20, "agent") for seed in range(10)]
    rig.step(3)
    person = rig.submit(text(50, 99), 20, "person")
    rig.until(lambda: person.endings)
    assert sum(bool(job.endings) for job in backlog) == 1
    assert person.events[0] == Queued(1)


@pytest.mark.parametrize("owner", ["a", "b"])
def test_an_endless_answer_gives_way_and_then_goes_on(owner):
    rig = roomy(sequences=1)
    essay = rig.submit(text(10), 2000)
    rig.step(5)
    question = rig.submit(text(10, 1), 5, owner)
    rig.until(lambda: question.endings)
    assert len(essay.tokens) < 200
    rig.settle()
    assert essay.tokens == continuation(text(10), 2000)
    assert rig.backend.computed <= 2010 + 15


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_flood_of_short_work_does_not_starve_long_work(owner, streaming):
    rig = roomy(sequences=2 + streaming)
    if streaming:
        rig.submit(text(10, 7), 3000)
        rig.step()
    long = rig.submit(text(1000), 1)
    for seed in range(1, 400):
        rig.submit(text(40, seed), 1, owner)
        rig.submit(text(40, -seed - 1000), 1, owner)
        rig.step()
        if long.endings:
            return
    pytest.fail("the long prompt never finished")


def test_background_work_yields_its_place_and_its_slices():
    rig = roomy(sequences=1)
    batch = rig.submit(text(1000), 1, "indexer", background=True)
    rig.step()
    read = batch.job.usage.prefill_tokens
    person = rig.submit(text(2000, 1), 30, "person")
    rig.until(lambda: person.endings)
    assert batch.job.usage.prefill_tokens == read
    rig.settle()
    assert batch.tokens == continuation(text(1000), 1)


@pytest.mark.parametrize("ram", [0, 1 << 26])
def test_jobs_that_fit_alone_all_finish_together(ram):
    rig = Rig(FakeBackend(cells=1024), ram=ram)
    jobs = [rig.submit(text(250, seed), 300) for seed in range(3)]
    rig.settle()
    assert [job.tokens for job in jobs] == [continuation(text(250, seed), 300) for seed in range(3)]
    assert rig.stats.pauses


def test_a_cancelled_prompt_keeps_what_it_computed():
    rig = roomy()
    first = rig.submit(text(2000))
    rig.step(3)
    rig.scheduler.finish(first.job, "cancelled")
    assert rig.ask(text(2000)).cached == rig.ask([1]).cached + first.job.usage.prefill_tokens > 0


def test_a_failed_step_fails_only_the_jobs_in_it():
    rig = roomy(sequences=1)
    first, second = rig.submit(text(10)), rig.submit(text(20, 1))
    rig.backend.fail_next = True
    rig.settle()
    assert (first.endings[0].reason, second.endings[0].reason) == ("error", "length")


def test_a_guide_that_raises_fails_only_its_own_job():
    class Broken(Free):
        def take(self, token):
            raise ZeroDivisionError

    rig = roomy()
    broken, fine = rig.submit(text(10), guide=Broken()), rig.submit(text(10, 1))
    rig.settle()
    assert broken.endings[0].error.status == 500
    assert fine.tokens == continuation(text(10, 1), 4)


def test_forced_tokens_go_through_in_one_batch():
    class Forcing(Free):
        taken = 0

        def forced(self):
            return [1, 2, 3, 4, 5] if self.taken == 1 else []

        def take(self, token):
            self.taken += 1

    rig = roomy()
    job = rig.ask(text(10), 8, guide=Forcing())
    assert job.tokens[1:6] == [1, 2, 3, 4, 5]
    assert job.tokens[6:] == continuation(text(10) + job.tokens[:6], 2)
    assert rig.backend.batches == [[10], [6], [1]]


@pytest.mark.parametrize(("drafts", "batches"), [(True, [[13]]), (False, [[10], [3]])])
def test_a_forced_opening_rides_with_the_prompt(drafts, batches):
    class Opening(Free):
        left = (1, 2, 3)

        def forced(self):
            return self.left

        likely = forced

        def take(self, token):
            self.left = self.left[1:]

    rig = Rig(FakeBackend(), drafts=drafts)
    assert rig.ask(text(10), 4, guide=Opening()).tokens == [1, 2, 3, *continuation([*text(10), 1, 2, 3], 1)]
    assert rig.backend.batches == batches


@pytest.mark.parametrize("right", [0, 2, 3])
def test_a_guides_guess_saves_steps_but_cannot_change_the_answer(right):
    answer = continuation(text(10), 5)

    class Guessing(Free):
        guesses = iter([answer[:right] + [(token + 1) % VOCAB for token in answer[right:3]]])

        def likely(self):
            return next(self.guesses, None)

    rig = Rig(FakeBackend())
    assert rig.ask(text(10), 5, guide=Guessing()).tokens == answer
    assert rig.backend.batches[0] == [13]
    assert len(rig.backend.batches) <= 5 - right


def test_a_long_prompt_that_waits_for_room_is_not_planned_at_every_step(monkeypatch):
    rig = Rig(FakeBackend(cells=32768, batch=512), drafts=False)
    rig.ask(text(30_000), 1)
    stream = rig.submit(text(4000, 1), 120, "reader")
    rig.until(lambda: stream.tokens)
    plans, plan = [], PrefixRestorer.plan
    monkeypatch.setattr(PrefixRestorer, "plan", lambda self, job: plans.append(job) or plan(self, job))
    waiting = rig.submit(text(30_000), 1)
    rig.step(100)
    assert not waiting.tokens
    assert len(plans) == 2
    rig.settle()
    assert (waiting.cached, waiting.tokens) == (29_999, continuation(text(30_000), 1))
