"""The file that every server gets."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path

from bench import twins
from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.find import checked, find_model
from hearthd.models.inspection import inspect
from hearthd.protocol.messages import Inspect, ProcessSpec
from hearthd.protocol.plans import RAM, MemoryLimits
from scripts import native
from settings import Settings

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
SECOND = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"


def find_file(model: str) -> Path:
    if model.startswith(twins.PREFIX):
        return twins.find_twin(model)
    print(f"Finding {model}. The first time, that downloads it.", file=sys.stderr)
    if model == LARGE:
        return _quantized(model.removesuffix(":Q4_K_M"))
    return _find(model)


def memory_for(path: Path, context: int) -> int:
    """What hearthd plans for this model."""
    spec = ProcessSpec(checked(path, path.name), Settings(ctx=context))
    return max(inspect(Inspect(spec, MemoryLimits({RAM: sys.maxsize}, 0))).plan.memory.values())


def _find(model: str) -> Path:
    with tempfile.TemporaryDirectory() as state:
        cache = machine.cache_home()
        return find_model(
            model, cache_dir=cache, state_dir=Path(state), progress=lambda *_: None
        ).path.absolute()


def _quantized(repository: str) -> Path:
    """hearthd's importer makes no K-quants, so llama.cpp's quantizer does."""
    target = native.build_home() / f"{repository.partition('/')[2]}-Q4_K_M.gguf"
    if not target.exists():
        import llama_cpp

        source, partial = _find(f"{repository}:F16"), target.with_suffix(".partial")
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(partial), ctypes.pointer(params)):
            raise HearthError(f"llama.cpp could not quantize {source}: see its message above.")
        partial.replace(target)
    return target
