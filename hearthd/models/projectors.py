"""Finds the projector that lets a model see: a second GGUF file, with mmproj in its name."""

import contextlib
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.header import read_metadata


def snapshot_of(model: Path) -> Path | None:
    """The folder of one commit in the Hugging Face cache, if the file is there."""
    return next((folder for folder in model.parents if folder.parent.name == "snapshots"), None)


def beside(model: Path) -> Path | None:
    """A folder may hold many models, so a projector must have this one's name, or be beside no other."""
    folder = snapshot_of(model) or model.parent
    with contextlib.suppress(OSError):
        listing = [path.name for path in folder.glob("*.gguf")]
        alone = model.suffix == ".gguf" and (snapshot_of(model) or len(names.different_models(listing)) == 1)
        for name in names.projectors_among(listing):
            family = names.family(name)
            if (names.family(model.name).startswith(family) if family else alone) or (
                alone and snapshot_of(model)
            ):
                with contextlib.suppress(HearthError):
                    if read_metadata(folder / name).get("clip.has_vision_encoder"):
                        return folder / name
    return None
