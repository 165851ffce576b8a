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
    with contextlib.suppress(OSError):
        for path in _candidates(model):
            with contextlib.suppress(HearthError):
                if read_metadata(path).get("clip.has_vision_encoder"):
                    return path
    return None


def _candidates(model: Path) -> list[Path]:
    if snapshot := snapshot_of(model):
        listing = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        found = names.projectors_for(model.relative_to(snapshot).as_posix(), listing)
        return [snapshot / name for name in found]
    # Any other folder may hold many models, so a projector must have this one's name, or be beside no other.
    folder = model.parent
    files = (*folder.glob("*.gguf"), *folder.glob("mmproj*/*.gguf"))
    listing = [path.relative_to(folder).as_posix() for path in files]
    alone = model.suffix == ".gguf" and len(names.different_models(listing)) == 1
    return [
        folder / name
        for name in names.projectors_among(listing)
        if (names.named_for(name, model.name) if names.family(name) else alone)
    ]
