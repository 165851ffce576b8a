"""Slices and drafts follow what steps cost. The costs are given, so nothing here is timed."""

from array import array

import pytest

from hearthd.runtime.engine.costs import DepthCosts, StepCosts
from hearthd.runtime.engine.drafts import Drafter, Step
from hearthd.runtime.engine.guessers import WIDEST, Chat, History, Lookup, Offer, Prior
from hearthd.runtime.engine.prefill import PrefillSizer
from tests.engine.fake import SLOW_WHEN_NARROW, USUAL_COSTS, FakeBackend

FLAT = StepCosts((0.01,) * 4)  # A GPU.
LINEAR = StepCosts((0.01, 0.02, 0.04, 0.08))  # No gain from a batch.


def settled_sizer(slowness, **traits):
    costs = StepCosts(tuple(slowness * seconds for seconds in USUAL_COSTS.measured))
    backend = FakeBackend(batch=512, costs=costs)
    vars(backend).update(traits)
    sizer = PrefillSizer(backend)
    for _ in range(30):
        rows = sizer.slice(shared=True)
        penalty = 4 if rows < backend.narrowest_slice else 1
        sizer.ran(rows, penalty * costs.seconds(rows), prefills=True, delayed_decodes=False)
    return sizer


def test_costs_are_measured_through_noise():
    tries = iter([0.03, 0.012, 0.05, 0.028, 0.010, 0.09, 0.016, 0.04])
    costs = StepCosts.measure(lambda _: next(tries))
    assert costs == USUAL_COSTS
    assert [round(1000 * costs.seconds(rows), 1) for rows in (1, 3, 8, 15)] == [10, 14, 28, 46]


def test_a_slow_model_is_timed_once_unless_a_time_looks_wrong():
    tries = iter([0.6, 0.6, 0.8, 1.5, 0.3, 0.31, 0.33, 1.6, 0.3, 0.31, 0.33, 0.4])
    assert StepCosts.measure(lambda _: next(tries)).measured == (0.6, 0.6, 0.8, 1.5)
    assert StepCosts.measure(lambda _: next(tries)).measured == (0.3, 0.31, 0.33, 0.4)


@pytest.mark.parametrize(("slowness", "rows"), [(0.01, 512), (1, 64), (10, 16), (1000, 16)])
def test_shared_slices_follow_speed_down_to_an_efficient_width(slowness, rows):
    assert settled_sizer(slowness).slice(shared=True) == rows


@pytest.mark.parametrize("slowness", [1, 10, 1000])
def test_a_slow_machine_never_narrows_into_the_slow_attention_kernel(slowness):
    sizer = settled_sizer(slowness, narrowest_slice=64)
    assert sizer.slice(shared=True) == 64 <= sizer.slice(shared=False)


@pytest.mark.parametrize("slowness", [1, 30])
@pytest.mark.parametrize("traits", [{}, {"can_interrupt": False, "on_cpu": False}])
def test_a_lone_prompt_is_read_in_whole_batches_as_llama_server_reads_it(slowness, traits):
    assert settled_sizer(slowness, **traits).slice(shared=False) == 512


def test_a_lone_slice_that_cannot_be_interrupted_is_short_but_efficient():
    rows = settled_sizer(30, can_interrupt=False).slice(shared=False)
    assert rows == 96
    assert USUAL_COSTS.seconds(rows) / rows < 1.03 * USUAL_COSTS.seconds(512) / 512


def propose(drafter, tokens, costs=USUAL_COSTS, sequences=1, guesser=None):
    chat, step = (
        Chat(0, array("i", tokens), len(tokens) - 1),
        Step(WIDEST, sequences, sequences, costs.seconds),
    )
    return list(drafter.propose([guesser or Lookup()], chat, step))


@pytest.mark.parametrize(
    ("matched", "costs", "sequences", "width"),
    [
        (3, USUAL_COSTS, 1, 1),
        (3, USUAL_COSTS, 4, 0),
        (3, SLOW_WHEN_NARROW, 1, 0),
        (8, SLOW_WHEN_NARROW, 1, 7),
        (8, USUAL_COSTS, 1, 3),
        (8, FLAT, 1, 15),
        (8, LINEAR, 1, 0),
        (2, FLAT, 1, 0),
    ],
)
def test_a_draft_is_as_wide_as_pays(matched, costs, sequences, width):
    draft = propose(Drafter(), [*range(40), *range(matched)], costs, sequences)
    assert draft == list(range(matched, matched + width))


def test_drafts_stop_while_they_fail_and_return_when_the_answer_quotes():
    drafter, tokens = Drafter(), list(range(200))
    for miss in range(8):
        tokens += [10 * miss, 10 * miss + 1, 10 * miss + 2]
        draft = propose(drafter, tokens)
        tokens.append(1000 + miss)
    assert not draft
    tokens += range(100, 103)
    for _ in range(12):
        draft = propose(drafter, tokens)
        tokens += range(tokens[-1] + 1, tokens[-1] + 2 + len(draft))
        if len(draft) == WIDEST:
            return
    pytest.fail("the draft never grew")


class Counting:
    """A draft model for an answer that counts up."""

    def __init__(self, doubts, *, right=True, reading=0.0):
        self.doubts, self.right, self.reading, self.taken = doubts, right, reading, 0
        self.history = History()

    def offer(self, chat):
        def guesses():
            for ahead, doubt in enumerate(self.doubts, 1):
                self.taken += 1
                yield (chat.tokens[-1] + ahead) * self.right, doubt

        return Offer(Prior(0.7, 0.4, 3, 0.97), guesses(), 0.0015, self.reading, self.history)


@pytest.mark.parametrize(
    ("doubts", "sequences", "width", "taken"),
    [([0.01] * 2 + [0.99] * 9, 1, 2, 3), ([0.99] * 9, 1, 0, 1), ([0.01] * 9, 8, 0, 0)],
)
def test_a_model_guesses_for_as_long_as_it_is_sure(doubts, sequences, width, taken):
    model = Counting(doubts)
    assert propose(Drafter(), [1], sequences=sequences, guesser=model) == list(range(2, 2 + width))
    assert model.taken == taken


@pytest.mark.parametrize("doubt", [0.02, 0.4])
def test_a_useless_model_is_soon_left_alone_but_gets_another_chance(doubt):
    drafter, model, tokens = Drafter(), Counting([doubt] * 15, right=False), [1]
    for _ in range(200):
        propose(drafter, tokens, guesser=model)
        tokens.append(tokens[-1] + 1)
    assert model.taken < 18
    model.right = True
    for _ in range(400):
        draft = propose(drafter, tokens, guesser=model)
        tokens += range(tokens[-1] + 1, tokens[-1] + 2 + len(draft))
    assert len(draft) > 1


def is_asked(model, length=128):
    drafter, tokens, model.taken = Drafter(), [1], 0
    while len(tokens) < length:
        draft = propose(drafter, tokens, guesser=model)
        tokens += range(tokens[-1] + 1, tokens[-1] + 2 + len(draft) * model.right)
    return model.taken > 0


def test_a_useless_model_sits_most_answers_out_until_it_does_well_again():
    model = Counting([0.1] * 15, right=False)
    assert [answer for answer in range(1, 21) if is_asked(model)] == [1, 2, 10, 18]
    model.right = True
    assert [answer for answer in range(21, 30) if is_asked(model)] == [26, 27, 28, 29]


@pytest.mark.parametrize("turns", [(2, 128), (128, 2)])
def test_short_answers_do_not_use_up_the_retrials(turns):
    model = Counting([0.1] * 15, right=False)
    for length in turns * 10:
        is_asked(model, length)
    model.right = True
    assert [is_asked(model, length) for length in turns * 6][-2:] == [True, True]


def test_a_long_chat_is_read_only_for_a_long_answer():
    drafter, model = Drafter(), Counting([0.1] * 9, reading=0.1)
    drafts = [propose(drafter, [token], guesser=model) for token in range(40)]
    assert not any(drafts[:30]) and drafts[-1]


def test_drafts_narrow_where_attention_makes_rows_dear():
    costs = DepthCosts(USUAL_COSTS)
    for rows in [1, 4] * 5 + [2]:
        costs.ran(9000, rows, USUAL_COSTS.seconds(rows) + 0.02 * rows)
    costs.ran(9000, 1, 0.0)  # Too late: it is settled.
    assert costs.at(500)(8) == USUAL_COSTS.seconds(8)
    assert costs.at(10_000)(8) == pytest.approx(USUAL_COSTS.seconds(8) + 0.16)
    assert (
        Step(WIDEST, 1, 1, costs.at(500)).best_rate(0.6, 0)
        > 0
        == Step(WIDEST, 1, 1, costs.at(9000)).best_rate(0.6, 0)
    )


def test_slices_stay_wide_where_each_copies_weights_to_a_gpu():
    backend = FakeBackend(batch=512)
    narrow = PrefillSizer(backend).slice(shared=True)
    backend.copies_weights = True
    assert narrow < PrefillSizer(backend).slice(shared=True) == 512
