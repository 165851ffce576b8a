"""Real llama.cpp, on a tiny model of each kind: whatever is reused must give a cold run's logits."""

import random
from collections import Counter
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest

from hearthd.protocol.requests import Sampling
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.runner import ContextConfig, Runner
from tests.engine.architectures import write_architecture
from tests.engine.fake import USUAL_COSTS
from tests.engine.rig import Rig
from tests.tiny_models import write_tiny

# Of the logits' standard deviation. Batch shape alone moves them a little.
TOLERANCE = 0.001
KINDS = ["attention", "sliding", "recurrent", "hybrid"]
ARCHITECTURES = ["gemma4", "qwen35"]  # The default model's, and a common hybrid.


class Recording(Runner):
    """Keeps the logits that each prompt's answer was last sampled from."""

    def __init__(self, model, context=2048, parallel=3):
        super().__init__(model, ContextConfig(context, parallel, 128, 1, "f32"), on_cpu=True)
        self.costs = USUAL_COSTS  # Not timed, so that a busy machine cannot change what is tested.
        self.last = {}

    def sampler(self, options, prompt):
        chain = super().sampler(options, prompt)
        sample = chain.sample

        def recording(logits, allowed):
            self.last[tuple(prompt)] = logits.copy()
            return sample(logits, allowed)

        chain.sample = recording
        return chain


@pytest.fixture(scope="module", params=KINDS + ARCHITECTURES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model(kind, tmp_path_factory):
    write = write_tiny if kind in KINDS else write_architecture
    path = write(kind, tmp_path_factory.mktemp(kind) / "model.gguf")
    loaded = LlamaModel(path, llama_cpp.llama_model_default_params())
    yield loaded
    loaded.close()


@pytest.fixture
def new_rig(model):
    rigs = []

    def new(context=2048, parallel=3, **options):
        rigs.append(Rig(Recording(model, context, parallel), **options))
        return rigs[-1]

    yield new
    for rig in rigs:
        rig.backend.close()


def turn(rig, role, length, seed):
    words = "".join(random.Random(seed).choices("abcdefghij ", k=length))
    return rig.backend.vocab.tokenize(f"<|im_start|>{role}\n{words}<|im_end|>\n", special=True)


def ask(rig, history, count=12):
    return rig.ask(history + rig.backend.vocab.tokenize("<|im_start|>assistant\n", special=True), count)


def cold_logits(model, tokens):
    runner = Recording(model)
    for start in range(0, len(tokens), 100):
        rows = runner.run([BatchInput(0, start, tokens[start : start + 100], 1)], 0.0)
    logits = rows[0][0].copy()
    runner.close()
    return logits


def distance(a, b):
    return np.abs(a - b).max() / b.std()


def assert_as_cold(model, rig, watched):
    assert watched.endings[0].reason == "length"
    cold = cold_logits(model, list(watched.job.tokens[:-1]))
    assert distance(rig.backend.last[tuple(watched.job.prompt)], cold) < TOLERANCE


def test_the_kind_is_detected(kind, new_rig):
    runner = new_rig().backend
    assert runner.needs_checkpoints == (kind != "attention")
    assert runner.can_rewind == (kind in ("attention", "sliding", "gemma4"))


@pytest.mark.parametrize("back", [25, 150])
def test_the_tolerance_would_notice_a_wrong_history(model, new_rig, back):
    tokens = turn(new_rig(), "user", 300, 0)
    wrong = tokens[: -back - 20] + tokens[20:40] + tokens[-back:]
    assert distance(cold_logits(model, wrong), cold_logits(model, tokens)) > 2 * TOLERANCE


def test_a_prompt_resumes_though_the_template_rewrites_its_last_tokens(model, new_rig):
    """Gemma's opens a thought after a tool's result, within the model's turn, and later leaves that out."""
    rig = new_rig()
    history = turn(rig, "user", 90, 0) + turn(rig, "assistant", 120, 1)[:-2]
    tokenize = rig.backend.vocab.tokenize
    rig.ask(history + tokenize("xyz", special=False), 8)
    later = rig.ask(history + tokenize("It is on.", special=False), 8)
    assert later.cached >= len(history) - 1
    assert_as_cold(model, rig, later)


@pytest.mark.parametrize("parallel", [1, 3])
def test_append_regenerate_edit_and_restore(model, new_rig, tmp_path, parallel):
    rig = new_rig(parallel=parallel, folder=tmp_path)
    close = rig.backend.vocab.tokenize("<|im_end|>\n", special=True)
    histories, history = [], turn(rig, "system", 150, 0)
    for number in range(3):
        histories.append(history)
        job = ask(rig, history + turn(rig, "user", 90, number + 1))
        assert_as_cold(model, rig, job)
        assert job.cached >= (len(history) - 3 if number else 0)
        history = list(job.job.tokens) + close
        for seed in range(parallel):  # Side requests push the chat out of the pool between some turns.
            ask(rig, turn(rig, "user", 40, 100 + seed)) if number == 1 else None

    last = histories[2] + turn(rig, "user", 90, 3)
    regenerated = ask(rig, last)
    assert_as_cold(model, rig, regenerated)
    assert regenerated.cached >= len(last) - 1

    edited = ask(rig, histories[1] + turn(rig, "user", 70, 9))
    assert_as_cold(model, rig, edited)
    assert edited.cached >= len(histories[1]) - 3

    rig.close()
    rig = new_rig(folder=tmp_path)
    restored = ask(rig, history + turn(rig, "user", 20, 10))
    assert_as_cold(model, rig, restored)
    assert rig.stats.reused_tokens["disk"] >= len(history) - 3


def test_paused_answers_resume_where_they_were(model, new_rig):
    rig = new_rig(context=1024)
    jobs = [rig.submit(turn(rig, "user", 200, seed), 300) for seed in range(3)]
    rig.settle()
    assert rig.stats.pauses
    assert rig.stats.prompt_tokens <= sum(len(job.job.prompt) for job in jobs)
    for job in jobs:
        assert_as_cold(model, rig, job)


def test_forks_of_a_long_prefix_do_not_exhaust_the_window(model, new_rig):
    rig = new_rig()
    system = turn(rig, "system", 900, 0)
    jobs = [rig.submit(system + turn(rig, "user", 30, seed), 150) for seed in range(1, 7)]
    rig.settle()
    # A job does not wait for the last few tokens that it has in common with another.
    assert sum(job.cached > len(system) - 32 for job in jobs) == 5
    for job in jobs:
        assert_as_cold(model, rig, job)


def test_an_interrupted_slice_leaves_no_trace(model, new_rig):
    rig = new_rig()
    runner, tokens = rig.backend, turn(rig, "user", 190, 0)
    runner.run([BatchInput(0, 0, tokens[:100], 0)], 0.0)
    runner.interrupt()
    if runner.can_interrupt:
        assert runner.run([BatchInput(0, 100, tokens[100:], 1)], 60.0) is None
    rows = runner.run([BatchInput(0, 100, tokens[100:], 1)], 0.0)
    assert distance(rows[0][0], cold_logits(model, tokens)) < TOLERANCE


@pytest.mark.parametrize("overruns", [False, True])
def test_a_slice_that_should_be_nearly_done_is_interrupted_only_if_it_overruns(
    new_rig, monkeypatch, overruns
):
    runner, graces = new_rig().backend, []
    process = runner.context.process

    def interrupted_late(*arguments, **options):
        runner.interrupt()
        for end_grace in graces * overruns:
            end_grace()
        return process(*arguments, **options)

    monkeypatch.setattr("threading.Timer", lambda _, then: SimpleNamespace(start=lambda: graces.append(then)))
    monkeypatch.setattr(runner.context, "process", interrupted_late)
    assert (runner.run([BatchInput(0, 0, [5] * 100, 1)], 1e-9) is None) == overruns
    monkeypatch.undo()
    runner.cut(0, 0)
    runner.forget_interrupt()
    graces[0]()  # The step that it was for has ended, so it must spare the next.
    assert runner.run([BatchInput(0, 0, [5] * 100, 1)], 60.0)


def repetitive(rig, temperature, seed):
    """Three letters only, so that drafts are often proposed, and often wrong."""
    letters = rig.backend.vocab.tokenize("abc", special=False)
    bias = dict.fromkeys(letters, 50.0)
    sampling = Sampling(
        temperature=temperature, seed=seed, logit_bias=bias, min_p=0, top_p=1, repeat_penalty=1.01
    )
    return rig.ask(random.Random(0).choices(letters, k=200), 60, sampling=sampling).tokens


@pytest.mark.parametrize("temperature", [0, 0.7, 3])
@pytest.mark.slow
def test_drafts_do_not_change_what_is_sampled(new_rig, temperature):
    drafting, plain = new_rig(), new_rig(drafts=False)
    pairs = [
        (repetitive(drafting, temperature, seed), repetitive(plain, temperature, seed)) for seed in range(20)
    ]
    # A draw that falls within rounding of a boundary may differ. A bias towards drafts would change most.
    assert Counter(a == b for a, b in pairs)[True] >= 18
    stats = drafting.stats
    assert 0 < stats.accepted_draft_tokens < stats.drafted_tokens


@pytest.mark.parametrize("kind", ["attention"], scope="module")
@pytest.mark.parametrize("spread", [0.5, 5, 50])
@pytest.mark.parametrize("temperature", [0, 1, 20])
def test_cutting_candidates_early_changes_no_sample(new_rig, spread, temperature):
    runner, rng = new_rig().backend, np.random.default_rng(0)
    options = Sampling(temperature=temperature, seed=1, min_p=0, top_p=1, top_k=5)
    quick, full = runner.sampler(options, [1]), runner.sampler(options, [1])
    full._needed = 0
    for allowed in [None, rng.random(runner.vocab.size) < 0.3, np.arange(runner.vocab.size) < 3] * 50:
        logits = rng.normal(0, spread, runner.vocab.size).astype(np.float32)
        assert quick.sample(logits, allowed) == full.sample(logits, allowed)
