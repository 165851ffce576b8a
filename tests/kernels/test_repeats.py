"""With hearthd's kernels, a token's logits are the same bits however it came to be computed."""

import random

import numpy as np
import pytest

from bench.heads import open_runner
from hearthd.protocol.requests import Sampling
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama.kernels import plugin
from hearthd.runtime.llama.kernels.graph import Graph
from tests.engine.architectures import write_architecture
from tests.engine.rig import Rig
from tests.engine.test_drafters import FLAT
from tests.engine.test_model_kinds import KINDS
from tests.kernels import cases
from tests.tiny_models import REAL, Geometry, write_tiny

pytestmark = pytest.mark.skipif(not plugin.repacking_is_needless(), reason="it needs hearthd's own products")

MIXTURE = Geometry(4, 8, 2, 64, window=128, period=2)
LENGTH = 700  # Past a sliding window of 512, and into a third segment.


@pytest.fixture(
    scope="module", params=["trained", "attention", "sliding", "hybrid", "gemma4", "qwen35", "gpt-oss"]
)
def path(request, tmp_path_factory):
    kind = request.param
    if kind == "trained":
        return request.getfixturevalue("real_model")
    write = write_tiny if kind in KINDS else write_architecture
    return write(kind, tmp_path_factory.mktemp(kind) / "m.gguf", geometry=REAL.get(kind, MIXTURE))


@pytest.fixture
def load(path):
    rigs = []

    def load(folder=None, **settings):
        runner = open_runner(path, ctx=4096, parallel=3, **settings)
        runner.costs = FLAT
        rigs.append(Rig(runner, drafts=settings.get("drafts", True), folder=folder, disk=1 << 30))
        return rigs[-1]

    yield load
    for rig in rigs:
        rig.close()
    plugin.Kernels().use(False)


def text(seed, length):
    return random.Random(seed).choices(range(30, 250), k=length)


@pytest.mark.parametrize("name", cases.TYPES)
def test_a_product_is_the_same_for_any_number_of_tokens(name):
    kernels, rng = plugin.Kernels(), np.random.default_rng(0)
    activations = rng.normal(size=(20, 512))
    kernels.use(True)
    with Graph() as graph:
        weights = graph.tensor(rng.normal(size=(64, 512)), cases.TYPES[name])
        products = [graph.operation("mul_mat", weights, graph.tensor(activations[:n])) for n in range(1, 21)]
        first_rows = {graph.compute(product, 1)[:64].tobytes() for product in products}
    kernels.use(False)
    assert len(first_rows) == 1


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_logits_do_not_depend_on_the_batch_the_threads_or_the_cells(load, path, kv_type):
    if kv_type == "q8_0" and "hybrid" in str(path):
        pytest.skip("its heads are too small to quantize")
    tokens, rng = text(0, LENGTH), random.Random(1)
    plain = load(threads=1, kv_type=kv_type).backend
    plain.run([BatchInput(0, 0, tokens[:400], 0)], 0.0)
    [[expected]] = plain.run([BatchInput(0, 400, tokens[400:], 1)], 0.0)

    busy, done, other_done = load(threads=2, kv_type=kv_type).backend, 0, 0
    while done < LENGTH:
        count = min(rng.choice([1, 2, 3, 7, 9, 40, 130]), LENGTH - done) if done < LENGTH - 3 else 1
        others = rng.choice([1, count, 30])
        inputs = [
            BatchInput(0, other_done, text(done, others), 1),
            BatchInput(1, done, tokens[done : done + count], 1),
        ]
        logits = busy.run(inputs, 0.0)[1][0].copy()
        done += count
        other_done += others
        if rng.random() < 0.3:  # This frees early cells, which later positions then take.
            busy.cut(0, 0)
            other_done = 0
    assert np.array_equal(logits, expected)


def test_a_seed_repeats_with_company_drafts_and_every_tier_of_the_cache(load, tmp_path):
    prompt, sampling = text(0, 300), Sampling(seed=7, temperature=1.5)

    def answer(rig):
        watched = rig.ask(prompt, 40, sampling=sampling, logprobs=1)
        return [(event.id, event.logprob) for event in watched.events if hasattr(event, "logprob")]

    expected = answer(load(drafts=False))
    rig = load(tmp_path)
    rig.submit(text(1, 90), 60, owner="another")
    assert answer(rig) == expected
    assert answer(rig) == expected
    assert rig.stats.drafted_tokens > 0
    rig.cache.wait_for_disk()
    assert answer(load(tmp_path)) == expected
