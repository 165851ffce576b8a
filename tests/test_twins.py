"""The default model's twin at its full size. The benchmark itself refuses a twin that loops."""

import os
import random

import psutil
import pytest

from bench import bandwidth, prompts, twins
from bench.heads import open_runner
from bench.models import memory_for
from bench.servers import peak_resident
from bench.workloads import MOST_REPEATED
from hearthd.errors import HearthError
from hearthd.runtime.engine.backend import BatchInput


@pytest.mark.slow
def test_it_writes_without_looping_in_the_memory_that_was_planned(start_server):
    path = twins.find_twin("gemma-4-e2b")
    # A file that was just written is cached in large blocks, and touching one row makes a block resident.
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    server = start_server(path, "--ctx", 2048)
    answer = server.chat(prompts.OPEN_QUESTION, max_tokens=48, temperature=0).json()
    text = answer["choices"][0]["message"]["content"]
    assert len(text.split()) == answer["usage"]["completion_tokens"] == 48
    assert prompts.share_repeated(text) < MOST_REPEATED
    assert "with hearthd's " in server.log
    [process] = server.model_processes()
    assert peak_resident(process) < memory_for(path, 2048) + 300e6


@pytest.mark.slow
def test_the_process_does_not_keep_the_per_layer_embeddings_that_it_has_read():
    runner = open_runner(twins.find_twin("gemma-4-e2b"), ctx=2048, draft_model="none")

    def resident_after(seed):
        tokens = random.Random(seed).sample(range(1000, 260000), 256)
        runner.run([BatchInput(0, 0, tokens, 0)], 0.0)
        runner.cut(0, 0)
        return psutil.Process().memory_info().rss

    first, *_, last = map(resident_after, range(5))
    runner.close()
    assert last - first < 4e6


@pytest.mark.slow
def test_its_per_layer_embeddings_are_neither_planned_nor_read_for_each_token():
    path = twins.find_twin("gemma-4-e2b")
    per_layer = 262144 * 35 * 256 * 18 // 32
    assert bandwidth.bytes_a_token(path) == pytest.approx(path.stat().st_size - per_layer, rel=0.02)
    assert memory_for(path, 2048) < path.stat().st_size - per_layer / 2


@pytest.mark.parametrize(
    ("name", "choices"), [("twin:gemma", "gemma-4-e2b"), ("twin:qwen3.5-2b:Q9", "Q4_K_M")]
)
def test_an_unknown_twin_or_format_is_refused_with_the_choices(name, choices):
    with pytest.raises(HearthError, match=choices):
        twins.find_twin(name)
