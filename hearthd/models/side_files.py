"""Finds the GGUF files that go with a model: the projector that lets it see, and the head that drafts."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.header import read_metadata


def snapshot_of(model: Path) -> Path | None:
    """The folder of one commit in the Hugging Face cache, if the file is there."""
    return next((folder for folder in model.parents if folder.parent.name == "snapshots"), None)


def projector_of(model: Path) -> Path | None:
    with contextlib.suppress(OSError):
        for path in _candidates(model, names.projectors_among):
            with contextlib.suppress(HearthError):
                if read_metadata(path).get("clip.has_vision_encoder"):
                    return path
    return None


def head_of(model: Path) -> Path | None:
    with contextlib.suppress(OSError):
        return next((path for path in _candidates(model, names.heads_among) if path != model), None)
    return None


def _candidates(model: Path, among: Callable[[list[str]], list[str]]) -> list[Path]:
    if snapshot := snapshot_of(model):
        listing = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        side_files = names.own(model.relative_to(snapshot).as_posix(), listing, among(listing))
        return [snapshot / name for name in side_files]
    # Any other folder may hold many models. So a side file must be named for this model, or else be named
    # for none and lie beside no other model.
    folder = model.parent
    files = (*folder.glob("*.gguf"), *folder.glob("mmproj*/*.gguf"))
    listing = [path.relative_to(folder).as_posix() for path in files]
    alone = model.suffix == ".gguf" and len(names.different_models(listing)) == 1
    return [
        folder / name
        for name in among(listing)
        if (names.named_for(name, model.name) if names.family(name) else alone)
    ]
