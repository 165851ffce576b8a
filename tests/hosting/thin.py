"""Thin models with real models' geometry, and what llama.cpp really allocates for them."""

import functools
import logging
import re
from collections import Counter

import gguf
import numpy as np

from hearthd.models.find import checked
from hearthd.protocol.messages import Inspect, ProcessSpec
from hearthd.protocol.plans import RAM, MemoryLimits
from hearthd.runtime.chat_loader import ChatLoader
from hearthd.runtime.llama.context import Context
from settings import Settings
from tests.engine.architectures import write_architecture
from tests.tiny_models import REAL, WIDTH, Geometry, write_tiny

GEOMETRIES = {
    "sliding": REAL["sliding"],  # Gemma 3
    "gemma4": REAL["gemma4"],
    "qwen35": REAL["qwen35"],
    "gpt-oss": Geometry(24, 64, 8, 64, window=128, context=131072),  # 20B
    "deepseek2": Geometry(27, 16, 1, context=163840),  # V2 Lite
}
MIXTURES = ("gpt-oss", "deepseek2")


@functools.cache
def _written(kind, folder):
    write = write_tiny if kind == "sliding" else write_architecture
    return write(kind, folder / f"thin-{kind}.gguf", geometry=GEOMETRIES[kind])


def write_thin(kind, tmp_path):
    """Once for all tests."""
    return _written(kind, tmp_path.parent)


def loader_for(path, ram, paged=0, **settings):
    spec = ProcessSpec(checked(path, path.stem), Settings(threads=1, **settings))
    return ChatLoader(Inspect(spec, MemoryLimits({RAM: ram}, paged)))


def allocated(loader, caplog):
    """By llama.cpp's log of a real load, which the planner does not read."""
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "hearthd.llama"):
        model = loader.placement.load(loader.plan.layout, lambda _: None)
        Context(model, loader.context_params(model, loader.plan.context)).close()
        model.close()
    sizes = Counter()
    for name, mebibytes in re.findall(
        r"(\w+)\S* +(?:model|KV|RS|compute) buffer size = +([\d.]+)", caplog.text
    ):
        sizes[next(iter(loader.plan.layout.shares)) if name.startswith("RPC") else RAM] += (
            float(mebibytes) * 2**20
        )
    return dict(sizes)


def write_adapter(path, architecture="llama"):
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for part, shape in (("a", (4, WIDTH)), ("b", (WIDTH, 4))):
        writer.add_tensor(f"blk.0.ffn_up.weight.lora_{part}", random.normal(0, 0.5, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
