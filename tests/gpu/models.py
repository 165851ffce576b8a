"""The models and the prompt that the checks use."""

from dataclasses import dataclass
from pathlib import Path

from bench import models, prompts
from tests.engine.architectures import write_architecture, write_gemma4_head
from tests.hosting.thin import GEOMETRIES


@dataclass
class Inputs:
    trained: Path
    vision: Path
    dense: Path  # For partial offload and the plan.
    mixture: Path
    with_head: tuple[Path, Path]
    paste: prompts.Messages


def full_size():
    gemma = models.find_file("twin:gemma-4-e2b")
    return Inputs(
        trained=models.find_file(models.SECOND),
        vision=models.find_file(models.VISION),
        dense=gemma,
        mixture=models.find_file("twin:qwen3-30b-a3b"),
        with_head=(gemma, models.find_file("twin:gemma-4-e2b-head")),
        paste=prompts.Prose("gpu").paste("paste"),
    )


def small(folder):
    """For a software device, which reads about fifteen tokens a second of a 135M model."""
    trained = models.find_file(models.SECOND)
    system, user = prompts.Prose("gpu").paste("paste")
    return Inputs(
        trained=trained,
        vision=models.find_file(models.VISION),
        dense=trained,
        mixture=write_architecture("gpt-oss", folder / "mixture.gguf", GEOMETRIES["gpt-oss"]),
        with_head=(
            write_architecture("gemma4", folder / "gemma.gguf"),
            write_gemma4_head(folder / "head.gguf"),
        ),
        paste=prompts.chat(system["content"], user["content"][-700:]),
    )
