"""The file that every server gets."""

import sys
import tempfile
from pathlib import Path

from bench import twins
from hearthd import machine
from hearthd.models.find import checked, find_model
from hearthd.models.inspection import inspect
from hearthd.protocol.messages import Inspect, ProcessSpec
from hearthd.protocol.plans import RAM, MemoryLimits
from settings import Settings

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
SECOND = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
REASONING = "HuggingFaceTB/SmolLM3-3B"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"


def find_file(model: str) -> Path:
    if model.startswith(twins.PREFIX):
        return twins.find_twin(model)
    print(f"Finding {model}. The first time, that downloads it.", file=sys.stderr)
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
