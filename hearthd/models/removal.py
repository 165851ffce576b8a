"""Removes a model, and deletes the files that no other model needs. These functions block."""

import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.catalog import BUILT_IN, Entry, changing, hub_repository, normal, relocate
from hearthd.models.catalog_edit import drop_from_catalog
from hearthd.models.fetch import downloads
from hearthd.models.find import store_in
from hearthd.models.processes import processes
from hearthd.store.catalog import SavedCatalog
from hearthd.store.database import Database
from settings import Settings


def remove(settings: Settings, entry: Entry, everything: Collection[Entry]) -> int:
    """Returns the bytes freed. The entry goes first, so that a crash can leave only a file too many."""
    _check_removable(entry, everything)
    with changing(Database(settings.state_dir)) as saved:
        stored = drop_from_catalog(saved, entry)
    relocate(saved)
    others = [other for other in everything if other is not entry]
    if _file_is_needed(entry, others, settings, saved):
        return 0
    # The prompt cache holds conversations. A running server deletes it too.
    key = processes([entry], settings, None)[entry.name].key
    shutil.rmtree(settings.prompt_cache_dir / key, ignore_errors=True)
    repos_in_use = {model.repo for model in saved.models.values()}
    repos_in_use |= {hub_repository(other.source) for other in others if other.setting}
    repo = stored.repo if stored else entry.source
    projectors_in_use = _named_projectors(others, settings)
    if entry.file.projector and entry.file.projector.resolve() in projectors_in_use:
        entry = replace(entry, file=replace(entry.file, projector=None))
    return _free(entry, repo, last_of_its_repo=repo not in repos_in_use)


def discard_download(entry: Entry) -> None:
    """Deletes a damaged model's download. The model stays in the catalog, with its options."""
    _free(entry, hub_repository(entry.source), last_of_its_repo=False)


def _check_removable(entry: Entry, everything: Collection[Entry]) -> None:
    if entry.setting not in ("", BUILT_IN):
        raise HearthError(
            f"{entry.name} is named by the setting {entry.setting}. Take it out there, and restart.",
            status=409,
            code="model_configured",
        )
    if entry.setting and not any(other.kind == "chat" and other is not entry for other in everything):
        raise HearthError(
            f"{entry.name} is served while there is no other chat model. Add one first.", status=409
        )


def _file_is_needed(entry: Entry, others: list[Entry], settings: Settings, saved: SavedCatalog) -> bool:
    """Whether another model uses the entry's file, as its weights or as its draft model."""
    drafts = {other.options.given.get("draft_model") for other in others}
    drafts.add(settings.draft_model)
    if normal(entry.source) in {normal(str(draft)) for draft in drafts}:
        return True
    in_use = [model.path for model in saved.models.values()]
    in_use += [other.file.path for other in others if other.setting]
    return entry.file.path.resolve() in {path.resolve() for path in in_use}


def _named_projectors(entries: list[Entry], settings: Settings) -> set[Path]:
    projectors = set()
    for entry in entries:
        if path := entry.options.given.get("projector"):
            projectors.add(Path(path).resolve())
    if settings.projector:
        projectors.add(settings.projector.resolve())
    return projectors


def _free(entry: Entry, repo: str, *, last_of_its_repo: bool) -> int:
    store = store_in(machine.cache_home())
    path = entry.file.path
    freed = 0
    files = set(names.shard_paths(path))
    # A file that the user named directly is theirs, wherever it lies.
    if path.parent == store and Path(entry.source).resolve() != path.resolve():
        freed += entry.file.size
        for file in (*files, Path(f"{path}.projector"), Path(f"{path}.lora")):
            file.unlink(missing_ok=True)
        if entry.file.projector:
            freed += entry.file.projector.stat().st_size
            entry.file.projector.unlink()
    if last_of_its_repo:  # The repository's safetensors and the model's side files go too.
        listed = downloads.listed(store, repo)
        side_files = (entry.file.projector, entry.file.head)
        files |= {file for file in listed if file.suffix.lower() != ".gguf" or file in side_files}
    if repo:
        freed += downloads.delete(store, repo, files)
    return freed
