"""Pictures in the real engine. Whatever is sliced, paused or reused must give llama.cpp's own logits."""

import ctypes
from dataclasses import replace
from itertools import groupby

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from bench.heads import open_runner
from hearthd.protocol.attachments import PLACEHOLDER, Attachment
from hearthd.protocol.requests import GenerationRequest, Message, Sampling
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.projector import Projector, ProjectorConfig
from hearthd.runtime.llama.runner import ContextConfig, Runner
from hearthd.runtime.preparer import RequestPreparer, Vision
from tests.engine.architectures import write_architecture, write_gemma4_head
from tests.engine.fake import USUAL_COSTS
from tests.engine.rig import Rig
from tests.engine.test_drafters import FLAT
from tests.engine.test_model_kinds import Recording, distance
from tests.pictures.kit import noise, write_projector
from tests.tiny_models import CHATML, REAL, TOY, write_tiny

# The text model, its geometry, and the projector.
KINDS = {
    "non-causal": ("sliding", replace(REAL["sliding"], layers=6), "gemma3"),
    "m-rope": ("qwen35", replace(REAL["qwen35"], layers=4), "qwen2vl_merger"),
    "m-rope, no state": ("qwen2vl", TOY, "qwen2vl_merger"),
}
PICTURES = [Attachment(noise(seed, (600, 400)), True) for seed in range(3)]


class Seeing(Recording):
    def __init__(self, model, context, parallel=3):
        Runner.__init__(self, model, ContextConfig(context, parallel, 512, 1, "f32"), on_cpu=True)
        self.costs, self.last = USUAL_COSTS, {}


class Setup:
    def __init__(self, model, path):
        self.model, self.pictures = model, {}
        self.projector = Projector(model, ProjectorConfig(path, "tiny", 280, 1), 512)
        vocab = Runner(model, ContextConfig(256, 1, 64, 1), on_cpu=True).vocab
        self.preparer = RequestPreparer(
            vocab, CHATML, context=4096, max_output=None, vision=Vision(10**6, self._segments)
        )

    def _segments(self, picture):
        segments = self.projector.segments(picture)
        self.pictures |= {tuple(each.ids): picture for each in segments if not isinstance(each, list)}
        return segments

    def submit(self, rig, *turns, length=3, owner="a", **options):
        """Each turn is a text, in which a digit stands for that picture."""
        messages = [
            Message(
                ("user", "assistant")[number % 2],
                "".join(PLACEHOLDER if letter.isdigit() else letter for letter in text),
                attachments=tuple(PICTURES[int(letter)] for letter in text if letter.isdigit()),
            )
            for number, text in enumerate(turns)
        ]
        prepared = self.preparer.prepare(GenerationRequest(messages=tuple(messages)), owner)
        return rig.submit(prepared.tokens, length, owner, tiles=prepared.tiles, **options)

    def error_of(self, rig, watched):
        """Against mtmd's own helper, which feeds each picture whole into a fresh context."""
        assert watched.endings[0].reason == "length"
        runner, position = (
            Runner(self.model, ContextConfig(4096, 1, 512, 1, "f32"), on_cpu=True),
            llama_cpp.llama_pos(),
        )
        for is_tile, run in groupby(watched.job.tokens[:-1], lambda token: token < 0):
            if is_tile:
                picture = self.pictures[tuple(run)]
                chunk = mtmd.mtmd_input_chunks_get(self.projector._tokenize(picture, picture.rgb()), 1)
                where = runner._pointer, chunk, position.value, 0, 512, False, ctypes.byref(position)
                assert not mtmd.mtmd_helper_eval_chunk_single(self.projector._context, *where)
            else:
                [[logits]] = runner.run([BatchInput(0, position.value, tokens := list(run), 1)], 0.0)
                position.value += len(tokens)
        error = distance(
            rig.backend.last[tuple(token for token in watched.job.prompt if token >= 0)], np.array(logits)
        )
        runner.close()
        return error


@pytest.fixture(scope="module", params=KINDS)
def setup(request, tmp_path_factory):
    (kind, geometry, projector), folder = KINDS[request.param], tmp_path_factory.mktemp("seeing")
    write = write_tiny if kind == "sliding" else write_architecture
    model = LlamaModel(
        write(kind, folder / "model.gguf", geometry=geometry), llama_cpp.llama_model_default_params()
    )
    return Setup(model, write_projector(projector, folder / "mmproj.gguf"))


def test_follow_ups_and_restarts_reuse_a_picture_and_others_never_do(setup, tmp_path):
    def ask(*turns, **options):
        watched = setup.submit(rig, *turns, **options)
        rig.settle()
        assert setup.error_of(rig, watched) < 0.01
        return watched.cached, rig.stats.encoded_tiles

    rig = Rig(Seeing(setup.model, 2048), folder=tmp_path, ram=0, disk=1 << 30)
    assert ask("look 0 and 1 here") == (0, 2)
    for turns in (["look 0 and 1 here"], ["look 0 and 1 here", "yes", "more"], ["look 0 and 1 there, now"]):
        cached, encoded = ask(*turns)
        assert (cached > 500, encoded) == (True, 2)
    cached, encoded = ask("look 2 and 1 here")
    assert (cached < 40, encoded) == (True, 3)
    assert ask("look 0 and 1 here", owner="another key") == (0, 5)
    rig.close()
    rig = Rig(Seeing(setup.model, 2048), folder=tmp_path, ram=0, disk=1 << 30)
    cached, encoded = ask("look 0 and 1 here", "yes", "more", "well", "again")
    assert (cached > 500, encoded) == (True, 0)
    assert ask("moved 1 0")[1] == 0
    rig.close()


@pytest.mark.slow
def test_answers_with_pictures_pause_and_resume_in_a_small_pool(setup):
    rig = Rig(Seeing(setup.model, 1024), ram=1 << 28)
    repeats = Sampling(temperature=0, repeat_penalty=1.01, repeat_last_n=-1)
    jobs = [
        setup.submit(rig, f"ab{n}" + " ab" * (n + 1), length=350, owner=str(n), sampling=repeats)
        for n in range(3)
    ]
    rig.settle()
    assert rig.stats.pauses > 0 and rig.stats.encoded_tiles == 3
    assert all(setup.error_of(rig, job) < 0.01 for job in jobs)
    rig.close()


def test_another_answer_goes_on_during_encoding_and_a_cancel_stops_it(setup):
    rig = Rig(Seeing(setup.model, 2048))
    talking = setup.submit(rig, "hello", length=300)
    rig.until(lambda: talking.tokens)
    looking, seen = setup.submit(rig, "see 0", owner="b"), []

    def meanwhile():
        seen.append(len(talking.tokens))
        if len(seen) == 3:
            rig.scheduler.finish(looking.job, "cancelled")
        return rig.scheduler.step()

    while not rig.scheduler.encode(meanwhile):
        rig.scheduler.step()
    assert len(seen) == 3 and seen[0] < seen[-1]
    assert (rig.stats.encoded_tiles, looking.endings[0].reason) == (0, "cancelled")
    again = setup.submit(rig, "see 0", owner="b")
    rig.settle()
    assert max(setup.error_of(rig, job) for job in (talking, again)) < 0.01
    rig.close()


@pytest.mark.parametrize(
    ("kind", "projector"),
    [("qwen2vl", "qwen2vl_merger"), ("qwen35", "qwen2vl_merger"), ("gemma4", "gemma4v")],
)
def test_drafters_change_no_answer_about_a_picture_across_a_cancel_and_a_restart(kind, projector, tmp_path):
    path = write_architecture(kind, tmp_path / "m.gguf", head=kind == "qwen35")
    if kind == "gemma4":
        write_gemma4_head(tmp_path / "mtp-m.gguf")
    options = {"ctx": 2048, "kv_type": "f32", "threads": 1, "kernels": False}
    options |= {"draft_model": str(path)} if kind == "qwen2vl" else {}
    eyes = write_projector(projector, tmp_path / "eyes")

    def answer(*turns, drafts):
        """Each call is a new start, with the cache that the last one saved."""
        runner = open_runner(path, drafts=drafts, **options)
        runner.costs, seeing, proposals = FLAT, Setup(runner.context.model, eyes), []
        rig = Rig(runner, drafts=drafts, folder=tmp_path / f"cache-{drafts}", ram=0)
        cancelled = seeing.submit(rig, "another 1", length=200)
        rig.until(lambda: len(cancelled.tokens) > 5)
        rig.scheduler.finish(cancelled.job, "cancelled")
        if drafts:
            propose = runner.drafter.propose
            runner.drafter.propose = lambda chat: proposals.append(propose(chat)) or proposals[-1]
        watched = seeing.submit(rig, *turns, length=40)
        rig.settle()
        assert not drafts or (proposals[-1] and rig.stats.drafted_tokens > 10)
        rig.close()
        return watched.tokens, watched.cached > 50

    for turns in (["look 0"], ["look 0", "yes", "more"]):
        tokens, reused = answer(*turns, drafts=True)
        assert (tokens, reused) == (answer(*turns, drafts=False)[0], len(turns) > 1)
