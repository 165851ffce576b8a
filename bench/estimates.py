"""Compare the speeds that `model suggest` estimates with those of a running server."""

import argparse
import contextlib
import math
import statistics
import tempfile
from pathlib import Path

import gguf

from bench import bandwidth, models
from bench.__main__ import hardware, say
from bench.household import Household
from hearthd import machine
from hearthd.models import suggest
from hearthd.models.header import model_value, read_metadata
from hearthd.models.recommended import Cost

_MODELS = (
    "twin:gemma-4-e2b",
    "twin:qwen3.5-2b",
    "twin:qwen3-30b-a3b",
    models.REASONING,
    models.LARGE,
    models.DEFAULT,
)
_PROMPT_CHARACTERS = 3000


def cost_of(path: Path) -> Cost:
    metadata = read_metadata(path)
    used = model_value(metadata, "expert_used_count") / (model_value(metadata, "expert_count") or 1)
    # Layers that use earlier layers' keys are not computed for a prompt.
    layers = model_value(metadata, "block_count") - model_value(metadata, "attention.shared_kv_layers")
    computed = tuple(f"blk.{layer}." for layer in range(layers))
    weights = sum(
        math.prod(map(int, tensor.shape)) * (used if "_exps." in tensor.name else 1)
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.startswith(computed)
    )
    return Cost(0, round(bandwidth.bytes_a_token(path)), round(weights))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.estimates", description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS)
    args = parser.parse_args()
    say(hardware())
    prose = Path(__file__).with_name("prose.txt").read_text()[:_PROMPT_CHARACTERS]
    for name in args.models:
        path = models.find_file(name)
        cost = cost_of(path)
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Household(Path(folder), path)) as home,
        ):
            home.prompt_rate(prose)
            reading = statistics.median(home.prompt_rate(prose) for _ in range(3))
            subjects = ("a lighthouse", "a bakery", "a glacier")
            writing = statistics.median(home.answer_rate(f"Write a story about {it}.") for it in subjects)
        estimates = suggest.tokens_a_second(cost, suggest.measure_cpu(machine.thread_count()))
        print(
            f"{name}: reads {reading:.0f} tokens/s (estimate {estimates[0] / reading - 1:+.0%}), "
            f"writes {writing:.1f} (estimate {estimates[1] / writing - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
