"""Real llama.cpp, on thin models with the layers, heads, windows and recurrent state of real ones."""

from dataclasses import replace

import llama_cpp
import pytest

from hearthd.runtime.llama import runner as runner_module
from hearthd.runtime.llama.kernels.plugin import Kernels
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.runner import ContextConfig, Runner
from tests.engine.architectures import write_architecture
from tests.engine.rig import Rig
from tests.engine.test_model_kinds import ARCHITECTURES, KINDS, Recording, ask, cold_logits, distance, turn
from tests.tiny_models import REAL, TOY, write_tiny


@pytest.fixture
def load(tmp_path):
    models, kernels = [], Kernels()

    def load(kind, geometry):
        write = write_tiny if kind in KINDS else write_architecture
        path = write(kind, tmp_path / "model.gguf", geometry=geometry)
        models.append(LlamaModel(path, llama_cpp.llama_model_default_params()))
        return models[-1]

    kernels.use(True)
    yield load
    kernels.use(False)
    for model in models:
        model.close()


@pytest.mark.parametrize("kind", KINDS + ARCHITECTURES)
def test_chats_that_share_a_prompt_longer_than_the_window_resume_as_if_cold(load, kind, tmp_path):
    model = load(kind, REAL[kind])
    rig = Rig(Recording(model, 1536, 4), folder=tmp_path / "cache", disk=1 << 30, ram=0)
    system = turn(rig, "system", 600, 0)
    jobs = [ask(rig, system + turn(rig, "user", 20, seed), 3) for seed in range(1, 6)]
    rig.close()
    rig = Rig(Recording(model, 1536, 4), folder=tmp_path / "cache", disk=1 << 30)
    jobs.append(last := ask(rig, list(jobs[0].job.tokens) + turn(rig, "user", 20, 9), 3))
    rig.close()
    assert [job.endings[0].reason for job in jobs] == ["length"] * 6
    assert all(job.cached >= len(system) - 1 for job in jobs[1:])
    cold = cold_logits(model, list(last.job.tokens[:-1]))
    assert distance(rig.backend.last[tuple(last.job.prompt)], cold) < 0.02


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("window", "context", "prompt"), [(512, 2048, 1000), (1024, 4096, 1500), (4096, 8192, 2300)]
)
def test_copies_of_a_prompt_cannot_overfill_the_windows_pool(load, window, context, prompt, together):
    model = load("sliding", replace(TOY, window=window, context=context))
    rig = Rig(Runner(model, ContextConfig(context, 4, 512, 1), on_cpu=True))
    system = turn(rig, "system", prompt, 0)
    send = rig.submit if together else rig.ask
    jobs = [send(system + turn(rig, "user", 30, seed // 2), 200) for seed in range(2, 10)]
    jobs.append(send(turn(rig, "user", 700, 99), 50, "another key"))
    rig.settle()
    rig.close()
    assert [job.endings[0].reason for job in jobs] == ["length"] * 9
    assert sum(job.cached > len(system) - 32 for job in jobs) == 7


@pytest.mark.parametrize(("window", "per_turn"), [(32, 2), (512, 1)])
def test_large_checkpoints_are_taken_once_a_turn(load, window, per_turn):
    model = load("sliding", replace(REAL["sliding"], layers=12, kv_heads=4, window=window))
    rig = Rig(Runner(model, ContextConfig(2048, 2, 512, 1), on_cpu=True), ram=1 << 30)
    history = []
    for number in range(3):
        asked = history + turn(rig, "user", 90, number)
        job = ask(rig, asked, 8)
        assert job.cached >= len(history) - 1
        history = list(job.job.tokens)
    assert sum(address.checkpoint for address in rig.cache.ram.sizes) == 3 * per_turn
    rig.close()


def test_saving_a_block_does_not_read_the_recurrent_state(load, monkeypatch):
    rig = Rig(runner := Runner(load("qwen35", REAL["qwen35"]), ContextConfig(1024, 2, 512, 1), on_cpu=True))
    rig.ask(turn(rig, "user", 200, 0), 1)
    read, save = [], runner._save
    monkeypatch.setattr(runner, "_save", lambda *where: read.append(len(state := save(*where))) or state)
    assert [len(runner.save_span(0, 0, 128))] == read
    rig.close()


def test_a_model_whose_sequences_cannot_be_copied_in_part_still_resumes(load, monkeypatch, tmp_path):
    """As DeepSeek V4's cannot. A hybrid stands in for it, with llama.cpp's assertion made here."""

    def share(memory, source, target, start, end):
        assert start <= 0 and end < 0
        real_share(memory, source, target, start, end)

    real_share, model = runner_module._share, load("qwen35", TOY)
    monkeypatch.setattr(runner_module, "_share", share)
    monkeypatch.setattr(runner_module, "_UNDIVIDED", ("qwen35",))
    for restarted in (False, True):
        rig = Rig(Recording(model, 1536, 3), folder=tmp_path / "cache", ram=0)
        system = turn(rig, "system", 300, 0)
        jobs = [ask(rig, system + turn(rig, "user", 20, seed + 9 * restarted), 3) for seed in range(1, 4)]
        jobs.append(last := ask(rig, list(jobs[-1].job.tokens) + turn(rig, "user", 20, 5), 3))
        rig.close()
        assert all(job.cached >= len(system) - 1 for job in jobs[not restarted :])
        cold = cold_logits(model, list(last.job.tokens[:-1]))
        assert distance(rig.backend.last[tuple(last.job.prompt)], cold) < 0.02
