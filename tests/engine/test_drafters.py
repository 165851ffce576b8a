"""Draft models and heads, on real llama.cpp."""

from array import array
from collections import Counter
from functools import cache

import numpy as np
import pytest

from bench.heads import open_runner
from hearthd.protocol.requests import Sampling
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.engine.costs import StepCosts
from hearthd.runtime.engine.drafters import Chat
from tests.engine.architectures import write_architecture, write_gemma4_head
from tests.engine.rig import Free, Rig
from tests.harness import run_cli
from tests.tiny_models import write_tiny

PROMPT = list(b"Some words to begin with, none twice.")
FLAT = StepCosts((1.0, 1.0, 1.0, 1.01))  # So that any guess pays, whatever the machine.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def write(kind):
        path = tmp_path_factory.mktemp(kind) / "m.gguf"
        if kind == "gemma4":
            write_gemma4_head(path.with_name("mtp-m.gguf"))
        if kind in ("gemma4", "qwen35"):
            return write_architecture(kind, path, head=kind == "qwen35")
        return write_tiny(kind, path)

    return write


@pytest.fixture
def new_rig(files):
    rigs = []

    def new(kind, **settings):
        named = {} if kind in ("gemma4", "qwen35") else {"draft_model": str(files(kind))}
        runner = open_runner(
            files(kind), ctx=2048, kv_type="f32", threads=1, kernels=False, **named | settings
        )
        runner.costs = FLAT
        rigs.append(Rig(runner, drafts=settings.get("drafts", True)))
        return rigs[-1]

    yield new
    for rig in rigs:
        rig.close()


@pytest.mark.parametrize("kind", ["attention", "sliding", "hybrid", "recurrent"])
def test_a_model_that_drafts_for_itself_is_right_across_a_pause_and_a_second_turn(new_rig, kind):
    rig, plain = new_rig(kind), new_rig(kind, drafts=False)
    first = rig.submit(PROMPT, 100)
    rig.step(3)
    rig.scheduler.admission.preempt(*rig.scheduler.admission.in_order())
    rig.settle()
    second = rig.ask([*first.job.tokens, *b" And?"], 100)
    assert second.cached > len(PROMPT)
    for watched in (first, second):
        assert watched.tokens == plain.ask(watched.job.prompt, 100).tokens
    assert rig.stats.accepted_draft_tokens > max(150, 0.8 * rig.stats.drafted_tokens)


class Letters(Free):
    """As a grammar would, it allows a few tokens, and which ones depends on the last."""

    def __init__(self, size):
        self.size, self.last = size, 0

    def invited(self):
        return None

    def allowed(self):
        return np.isin(np.arange(self.size), [token for token in b"abcd" if token != self.last])

    def take(self, token):
        self.last = token
        return False


@pytest.mark.parametrize("kind", ["attention", "hybrid", "gemma4", "qwen35"])
@pytest.mark.parametrize("constrained", [False, True])
def test_each_seed_gives_the_answer_that_it_gives_without_drafts(new_rig, kind, constrained):
    rigs = new_rig(kind), new_rig(kind, drafts=False)
    sampling = Sampling(temperature=0.7, repeat_penalty=1.1, presence_penalty=0.3)

    def answer(rig, seed):
        guide = Letters(rig.backend.vocab.size) if constrained else None
        return rig.ask(PROMPT, 30, sampling=sampling.model_copy(update={"seed": seed}), guide=guide).tokens

    pairs = [[answer(rig, seed) for rig in rigs] for seed in range(20)]
    # A draw that falls within rounding of a boundary may differ. A bias towards drafts would change most.
    assert Counter(a == b for a, b in pairs)[True] >= 18 and len({tuple(a) for a, _ in pairs}) > 10
    assert rigs[0].backend.drafter and rigs[0].stats.drafted_tokens > 100


@pytest.mark.parametrize("kind", ["attention", "qwen35", "gemma4"])
def test_a_drafter_keeps_up_with_a_chat_that_outgrows_its_cells(new_rig, kind, caplog):
    rig = new_rig(kind)
    propose, offered = rig.backend.drafter.propose, []

    def watching(chat):
        offered.append(next(propose(chat).guesses))
        return

    rig.backend.drafter.propose = watching
    assert len(rig.ask(PROMPT * 10, 900, sampling=Sampling(temperature=5, seed=1)).tokens) == 900
    assert len(offered) + rig.stats.accepted_draft_tokens > 890 and "without" not in caplog.text


@pytest.mark.parametrize("kind", ["attention", "qwen35"])
def test_guesses_are_the_same_whether_the_chat_was_read_at_once_or_earlier(new_rig, kind):
    runner, chat = new_rig(kind).backend, Chat(0, array("i", PROMPT), len(PROMPT) - 1)
    runner.run([BatchInput(0, 0, PROMPT[:-1], 1)], 0.0)
    first, again = (list(runner.drafter.propose(chat).guesses)[:4] for _ in range(2))
    assert first == again


def test_a_real_pair_drafts_through_http(start_server, real_model):
    server = start_server(real_model, "--ctx", 1024, "--draft-model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "drafts with SmolLM2-135M" in server.log
    assert "Paris" in server.chat("What is the capital of France?", temperature=0, max_tokens=30).text


def test_another_vocabulary_is_refused_with_the_reason(tiny_model, real_model, tmp_path):
    result = run_cli("model", "add", real_model, "--draft-model", tiny_model, "--state-dir", tmp_path)
    assert result.returncode == 1
    assert "another vocabulary" in result.stderr and "259 tokens for 49,152" in result.stderr


@pytest.mark.parametrize("fault", ["", "damaged", "another's"])
def test_a_head_is_fetched_with_its_model_which_serves_even_if_it_is_bad(
    hub, start_server, files, tmp_path, fault
):
    head = write_gemma4_head(tmp_path / "head.gguf", 128 if fault == "another's" else 64).read_bytes()
    head = head[:-999] if fault == "damaged" else head
    hub.repos["o/g-GGUF"] = {"g-Q4_0.gguf": files("gemma4").read_bytes(), "mtp-g-Q4_0.gguf": head}
    server = start_server("o/g-GGUF", env={"XDG_CACHE_HOME": tmp_path / "cache"})
    assert server.chat("Hi", max_tokens=20).status_code == 200
    assert ("goes on without its head" if fault else "drafts with mtp-g-Q4_0.gguf") in server.log


def test_a_draft_model_is_planned_and_is_left_out_where_it_does_not_fit(start_server, real_model):
    def planned(*flags):
        server = start_server(real_model, "--ctx", 512, *flags)
        return server.http.get("/api/ps").json()["models"][0]["size"], server.log

    alone, both = planned()[0], planned("--draft-model", real_model)[0]
    assert 1 < (both - alone) / real_model.stat().st_size < 1.5
    size, log = planned("--draft-model", real_model, "--model-memory", f"{(alone + both) >> 21}M")
    assert size == alone and "goes on without its draft model" in log
