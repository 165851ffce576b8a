"""Slices and drafts follow what steps cost. The costs are given, so nothing here is timed."""

from array import array

import pytest

from hearthd.runtime.engine.costs import DepthCosts, StepCosts
from hearthd.runtime.engine.drafters import WIDEST, Acceptance, Guess, Lookup, Proposal
from hearthd.runtime.engine.drafts import DraftChooser, Step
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


class Answer:
    """Drafts for one answer, as its decoder would."""

    def __init__(self, tokens, costs=USUAL_COSTS, sequences=1):
        self.tokens = array("i", tokens)
        self._step = Step(WIDEST, sequences, sequences, costs.seconds)
        self._drafter, self._lookup = DraftChooser(), Lookup()

    def draft(self, model=None):
        self._drafter.judge(self.tokens)
        quoted = self._lookup.guesses(self.tokens, in_a_schema=False)
        return list(self._drafter.choose([quoted], model and model.offer(self.tokens), self._step))

    def count_up(self, tokens):
        self.tokens.extend(range(self.tokens[-1] + 1, self.tokens[-1] + 1 + tokens))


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
        (1, FLAT, 1, 1),
        (0, FLAT, 1, 0),
    ],
)
def test_a_draft_is_as_wide_as_pays(matched, costs, sequences, width):
    draft = Answer([*range(40), *range(matched)], costs, sequences).draft()
    assert draft == list(range(matched, matched + width))


def test_drafts_stop_while_they_fail_and_return_when_the_answer_quotes():
    answer = Answer(range(200))
    for miss in range(8):
        answer.tokens.extend([10 * miss, 10 * miss + 1, 10 * miss + 2])
        draft = answer.draft()
        answer.tokens.append(1000 + miss)
    assert not draft
    answer.tokens.extend(range(100, 103))
    widths = []
    while answer.tokens[-1] < 190:
        widths.append(len(answer.draft()))
        answer.count_up(1 + widths[-1])
    assert max(widths) >= 7 and len(widths) < 20


class Counting:
    """A draft model for an answer that counts up. It is sure of its first guesses."""

    def __init__(self, *, sure=WIDEST, right=True, reading=0.0):
        self.sure, self.right, self.reading, self.taken = sure, right, reading, 0
        self.overall = Acceptance(0.7, 100)
        self.by_sureness = {
            True: Acceptance(0.9, 100, self.overall),
            False: Acceptance(0.02, 100, self.overall),
        }

    def offer(self, tokens):
        def guesses():
            for ahead in range(1, WIDEST + 1):
                self.taken += 1
                yield Guess((tokens[-1] + ahead) * self.right, self.by_sureness[ahead <= self.sure])

        return Proposal(guesses(), self.overall, 0.0015, self.reading)


@pytest.mark.parametrize(("sure", "sequences", "width", "taken"), [(2, 1, 2, 3), (0, 1, 0, 1), (9, 8, 0, 0)])
def test_a_model_guesses_for_as_long_as_it_is_sure(sure, sequences, width, taken):
    model = Counting(sure=sure)
    assert Answer([1], sequences=sequences).draft(model) == list(range(2, 2 + width))
    assert model.taken == taken


def guesses_taken(model, answers, length):
    model.taken = 0
    for _ in range(answers):
        answer = Answer([1])
        while len(answer.tokens) < length:
            answer.count_up(1 + len(answer.draft(model)) * model.right)
    return model.taken


@pytest.mark.parametrize(("answers", "length"), [(1, 3000), (100, 30)])
def test_a_useless_model_is_soon_left_alone_but_gets_another_chance(answers, length):
    model = Counting(right=False)
    assert guesses_taken(model, answers, length) < 25
    model.right = True
    assert guesses_taken(model, answers, length) > 1000


def test_a_long_chat_is_read_only_for_a_long_answer():
    answer, model, drafts = Answer([1]), Counting(reading=0.1), []
    for _ in range(40):
        drafts.append(answer.draft(model))
        answer.count_up(1)
    assert not any(drafts[:30]) and drafts[-1]


def test_drafts_narrow_where_attention_makes_rows_dear():
    costs = DepthCosts(USUAL_COSTS)
    for rows in [1, 4] * 5 + [2]:
        costs.ran(9000, rows, USUAL_COSTS.seconds(rows) + 0.02 * rows)
    costs.ran(9000, 1, 0.0)  # Too late: it is settled.
    assert costs.at(500)(8) == USUAL_COSTS.seconds(8)
    assert costs.at(10_000)(8) == pytest.approx(USUAL_COSTS.seconds(8) + 0.16)
    shallow, deep = (Step(WIDEST, 1, 1, costs.at(depth)) for depth in (500, 9000))
    assert shallow.promised_speed(0.6, 0) > shallow.speed(())
    assert deep.promised_speed(0.6, 0) == deep.speed(())


def test_slices_stay_wide_where_each_copies_weights_to_a_gpu():
    backend = FakeBackend(batch=512)
    narrow = PrefillSizer(backend).slice(shared=True)
    backend.copies_weights = True
    assert narrow < PrefillSizer(backend).slice(shared=True) == 512
