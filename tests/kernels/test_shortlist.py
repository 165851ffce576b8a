"""The shortlist, on a trained model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from bench.heads import open_runner
from bench.prompts import Prose
from bench.shortlist import check
from hearthd.protocol.requests import BAN, Sampling
from hearthd.runtime.llama import shortlist as shortlist_module
from hearthd.runtime.llama.kernels import build, plugin
from tests.engine.rig import Free, Rig
from tests.harness import wait_until

pytestmark = pytest.mark.skipif(not plugin.repacking_is_needless(), reason="it needs hearthd's own products")

QUESTION = "<|im_start|>user\nTell me about the sea.<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def cache(real_model, tmp_path_factory):
    """A cache folder that holds the model's copy."""
    folder = tmp_path_factory.mktemp("cache")
    library = build.library()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CACHE_DIRECTORY", str(folder))
        patch.setattr(build, "library", lambda: library)
        runner = open_runner(real_model, ctx=512)
        assert not runner.context.model.shortlist.in_use
        while runner.prepare_a_piece():
            pass
        runner.close()
        yield folder
        plugin.Kernels().use(False)


@pytest.fixture
def load(cache, real_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", str(shutil.copytree(cache, tmp_path / "cache")))
    monkeypatch.setattr(shortlist_module, "_MOST_SCORED", 100)
    rigs = []

    def load():
        rigs.append(Rig(open_runner(real_model, ctx=512)))
        return rigs[-1], rigs[-1].backend.context.model.shortlist

    yield load
    for rig in rigs:
        rig.close()


def ask(rig, **options):
    return rig.ask(rig.backend.vocab.tokenize(QUESTION, special=True), 24, **options)


def test_the_best_logits_are_the_true_ones_bit_for_bit(load):
    rig, shortlist = load()
    text = (
        Prose("shortlist").notes("", 250) + Path(__file__).read_text()[:800] + "Καλημέρα. 你好。Wie geht's?"
    )
    tally = check(rig.backend.context.model, rig.backend.vocab.tokenize(text, special=False))
    assert (shortlist.in_use, tally.wrong) == (True, 0)
    assert 40 < tally.scored / tally.positions < rig.backend.vocab.size / 2


class RareWordsSoon(Free):
    """After three free tokens, it allows only some that no shortlist would hold."""

    taken = 0

    def allowed(self):
        return None if self.taken < 3 else np.arange(49152) > 49100

    def take(self, token):
        self.taken += 1
        return False


@pytest.mark.parametrize(
    ("options", "uses_it"),
    [
        ({}, True),
        ({"temperature": 0}, True),
        ({"temperature": 9, "top_p": 1, "min_p": 0}, True),
        ({"temperature": 0, "repeat_penalty": 50, "presence_penalty": 50}, True),
        ({"temperature": 0, "logit_bias": dict.fromkeys(range(300), BAN)}, True),
        ({"temperature": 9, "top_k": 0, "top_p": 1, "min_p": 0}, False),
        ({"logit_bias": dict.fromkeys(range(40000, 40100), 20.0)}, False),
        ({"presence_penalty": -9}, False),
        ({"mirostat": 2}, False),
    ],
)
def test_every_sampler_chooses_what_it_would_without_it(load, options, uses_it):
    rig, shortlist = load()
    sampling, scored = Sampling(seed=1, **options), shortlist.view.scored
    answer = ask(rig, sampling=sampling).tokens
    assert (shortlist.view.scored > scored) == uses_it
    shortlist.in_use = False
    assert ask(rig, sampling=sampling).tokens == answer


def test_logprobs_and_a_mask_that_appears_within_a_draft_get_true_logits(load):
    rig, shortlist = load()
    ask(rig)  # The next answer is then drafted from this one.

    def answers():
        masked = ask(rig, guide=RareWordsSoon()).tokens
        return masked, [getattr(event, "alternatives", None) for event in ask(rig, logprobs=5).events[-20:]]

    with_it = answers()
    shortlist.in_use = False
    assert answers() == with_it


def test_it_sits_out_steps_whose_outputs_would_score_too_much_of_the_matrix(load, monkeypatch):
    _, shortlist = load()
    monkeypatch.setattr(shortlist_module, "_MOST_SCORED", 0.4)
    shortlist._scored_share = 0.2
    with shortlist.exact_for(40, outputs=4):
        assert shortlist.view.exact == 0
    with shortlist.exact_for(40, outputs=1):
        assert shortlist.view.exact == 40


def test_an_audit_that_finds_a_miss_ends_its_use_for_good(load, monkeypatch, caplog):
    rig, shortlist = load()
    monkeypatch.setattr(shortlist_module, "_AUDIT_EVERY", 1)
    answer = ask(rig, sampling=Sampling(seed=1)).tokens
    assert shortlist.in_use
    shortlist._copy._parts["errors"] = 0  # It now trusts its estimates too much.
    assert ask(rig, sampling=Sampling(seed=1)).tokens == answer
    assert not shortlist.in_use and "would have missed" in caplog.text
    assert load()[1] is None


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:999] + b"wrong" + data[1004:]])
def test_a_damaged_copy_is_not_used(load, tmp_path, damage):
    [file] = (tmp_path / "cache/shortlists").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert not load()[1].in_use


def test_a_server_makes_the_copy_while_idle_and_answers_the_same(start_server, real_model, tmp_path):
    (tmp_path / "kernels").symlink_to(build.library().parent)
    server = start_server(real_model, "--ctx", 512, env={"CACHE_DIRECTORY": tmp_path})

    def answer():
        return server.chat("Tell me about the sea.", seed=5, max_tokens=40).json()["choices"]

    first = answer()
    wait_until(lambda: "has its shortlist" in server.log)
    assert answer() == first


def test_a_small_vocabulary_gets_none(cache, tiny_model):
    runner = open_runner(tiny_model, ctx=256)
    assert runner.context.model.shortlist is None
    runner.close()
