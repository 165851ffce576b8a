"""One model's plan. Plans for a device are in tests/ops/test_workers.py, where a worker is that device."""

import ctypes
import logging
import random
from types import SimpleNamespace

import llama_cpp
import pytest

from hearthd.errors import HearthError
from hearthd.protocol.plans import RAM, Layout
from hearthd.runtime.llama import fit, footprint, native
from hearthd.runtime.llama.devices import GPU, INTEGRATED_GPU, Device, choose_devices
from hearthd.runtime.llama.kernels import plugin
from tests.hosting.thin import GEOMETRIES, allocated, loader_for, write_thin

GIB = 1 << 30


@pytest.mark.parametrize("kind", GEOMETRIES)
def test_the_plan_is_what_llama_cpp_then_allocates_and_takes_half_of_the_room(kind, tmp_path, caplog):
    path = write_thin(kind, tmp_path)
    room = int(1.1 * (2 * loader_for(path, 1 << 40, ctx=8192).plan.memory[RAM] - path.stat().st_size))
    loader = loader_for(path, room)
    assert 8192 <= loader.plan.context < 16384
    assert allocated(loader, caplog) == pytest.approx(loader.plan.memory, rel=0.1)


def test_a_model_is_shortened_then_paged_then_refused(real_model, caplog):
    size = real_model.stat().st_size
    assert loader_for(real_model, 2 * size).plan.context == 4096
    assert loader_for(real_model, int(1.5 * size)).plan.context < 4096
    assert "Memory is short" in caplog.text
    assert loader_for(real_model, size, paged=2 * size, ctx=512).plan.layout.paged
    assert "read from disk" in caplog.text
    for paged, settings in ((size, {}), (2 * size, {"mlock": True})):
        with pytest.raises(HearthError, match=r"does not fit in memory.*smaller model"):
            loader_for(real_model, size // 10 * 9, paged, ctx=512, **settings)


def test_embeddings_that_are_also_the_output_are_planned_once_where_nothing_is_repacked(real_model, tmp_path):
    if not plugin.repacking_is_needless():
        pytest.skip("llama.cpp repacks weights on this CPU")
    path, params = tmp_path / "pure.gguf", llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.pure, params.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True, True
    assert llama_cpp.llama_model_quantize(bytes(real_model), bytes(path), ctypes.pointer(params)) == 0
    ours, stock = (loader_for(path, 1 << 40, ctx=512, kernels=on).plan.memory[RAM] for on in (True, False))
    assert stock - ours == pytest.approx(49152 * 576 * 18 / 32, rel=0.05)


def test_llama_cpps_warnings_reach_the_log_once(caplog):
    native.start()
    for text in (b"warning: failed to mlock 4096-byte buffer", b"n_ctx_seq (8) < n_ctx_train (9)") * 2:
        native.captured_log().callback(3, text, None)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == ["llama.cpp: warning: failed to mlock 4096-byte buffer"]


def sized(weights, per_token, experts=0.0):
    """Gibibytes of a model of 60 layers on one GPU, of which the share `experts` is experts."""

    def measure(layout):
        share = layout.gpu_layers / 60
        on_gpu = weights * (share - experts * layout.cpu_experts / 60)
        cache = per_token * layout.context
        memory = {"GPU": on_gpu + share * cache, RAM: weights - on_gpu + (1 - share) * cache}
        return fit.Needs(
            {name: int(size * GIB) for name, size in memory.items()}, int((weights - on_gpu) * GIB)
        )

    return measure


@pytest.mark.parametrize(
    ("model", "vram", "expected"),
    [
        (sized(7, 1 / 16384), 23, (65536, 60, 0)),
        (sized(17, 1 / 4096), 22, (20480, 60, 0)),
        (sized(17, 1 / 4096), 10.5, (4096, 35, 0)),
        (sized(12, 1 / 4096, experts=0.9), 7, (4096, 60, 34)),
        (sized(60, 1 / 4096, experts=0.9), 3.6, (4096, 30, 30)),
        (sized(17, 1 / 4096), 0.1, (65536, 0, 0)),
    ],
)
def test_the_context_gives_way_first_then_experts_then_layers(model, vram, expected):
    experts = range(59, -1, -1) if expected[2] else [0]
    choices = fit.Choices(fit.contexts_between(0, 65536), range(61), experts, {"GPU": 1})
    layout = fit.fit(choices, {"GPU": int(vram * GIB), RAM: 64 * GIB}, model)
    assert (layout.context, layout.gpu_layers, layout.cpu_experts) == expected
    assert model(layout).memory["GPU"] <= vram * GIB


@pytest.mark.parametrize("seed", range(200))
def test_more_memory_never_gives_a_worse_plan(seed):
    rng = random.Random(seed)
    weights, buffer, per_token = [rng.randint(50, 70) for _ in range(19)] + [rng.randint(50, 300)], 40, 0.002
    experts = rng.choice([0, 40])

    def measure(layout):
        """As llama.cpp does, it gives the last layers to the devices, in their order."""
        memory, first = (
            {RAM: sum(weights[: 20 - layout.gpu_layers]) + experts * layout.cpu_experts},
            20 - layout.gpu_layers,
        )
        for name, share in layout.shares.items():
            count = round(layout.gpu_layers * share / sum(layout.shares.values()))
            lighter = experts * layout.cpu_experts / max(1, layout.gpu_layers)
            memory[name] = (
                buffer + sum(weights[first : first + count]) + count * (per_token * layout.context - lighter)
            )
            first += count
        return fit.Needs(memory, memory[RAM])

    def quality(sizes):
        choices = fit.Choices(
            fit.contexts_between(0, 32768), range(21), range(19, -1, -1) if experts else [0], sizes
        )
        layout = fit.fit(choices, sizes | {RAM: 1 << 20}, measure)
        assert all(measure(layout).memory[name] <= sizes[name] for name in layout.shares)
        return layout.gpu_layers, -layout.cpu_experts, layout.context * bool(layout.gpu_layers)

    sizes, qualities = {}, []
    for name in rng.choices("ABC", k=8):
        sizes[name] = sizes.get(name, 0) + rng.choice([10, 100, 400, 800])
        qualities.append(quality(dict(sorted(sizes.items()))))
    assert qualities == sorted(qualities)


def test_a_projector_goes_to_ram_before_a_layer_does(tmp_path):
    loader = loader_for(write_thin(next(iter(GEOMETRIES)), tmp_path), 1 << 40)
    loader._choices = lambda _: fit.Choices(fit.contexts_between(0, 65536), range(61), [0], {"GPU": 1})
    loader.extras = lambda: [Layout(0), Layout(0, projector_in_ram=True)]

    def measure(layout):
        needs = sized(10, 1 / 65536)(layout)
        needs.memory["GPU" if layout.gpu_layers == 60 and not layout.projector_in_ram else RAM] += GIB
        return needs

    loader._measure = measure
    tight, roomy = (loader._fit({"GPU": int(size * GIB), RAM: 64 * GIB}) for size in (10.75, 13))
    assert (tight.gpu_layers, tight.context, tight.projector_in_ram) == (60, 49152, True)
    assert (roomy.context, roomy.projector_in_ram) == (65536, False)


def test_an_integrated_gpu_is_planned_as_ram_and_a_worker_does_not_hide_it(monkeypatch):
    integrated, remote = Device(1, INTEGRATED_GPU, "Vulkan0", ""), Device(2, GPU, "RPC0", "")
    assert choose_devices((), [remote, integrated]) == [remote, integrated]
    assert choose_devices((), [integrated, card := Device(3, GPU, "Vulkan1", "")]) == [card]
    monkeypatch.setattr(footprint, "entries", lambda *_: [(0, 300, 20, 1)])
    monkeypatch.setattr(footprint, "ggml", lambda name, *_: lambda _: "is_host" not in name)
    monkeypatch.setattr(footprint, "describe", lambda _: integrated)
    assert footprint.breakdown(SimpleNamespace(pointer=0)) == ({RAM: 321}, 300)
