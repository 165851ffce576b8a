"""Removes a model, and deletes the files that no other model needs. These functions block."""

import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.catalog import BUILT_IN, Entry, changing, hub_repository, locate, relocate
from hearthd.models.catalog_edit import drop_from_catalog
from hearthd.models.fetch import downloads
from hearthd.models.find import NotFetchedError, refuse_to_fetch, store_in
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
    needed = _files_needed(others, settings, saved)
    if entry.file.path.resolve() in needed:
        return 0
    # The prompt cache holds conversations. A running server deletes it too.
    key = processes([entry], settings, None)[entry.name].key
    shutil.rmtree(settings.prompt_cache_dir / key, ignore_errors=True)
    repos_in_use = {model.repo for model in saved.models.values()}
    repos_in_use |= {hub_repository(other.source) for other in others if other.setting}
    repo = stored.repo if stored else entry.source
    with downloads.lock_to_delete(store_in(machine.cache_home()), repo) as is_locked:
        return _free(entry, repo, needed, last_of_its_repo=is_locked and repo not in repos_in_use)


def discard_download(entry: Entry) -> None:
    """Deletes a damaged model's download. The model stays in the catalog, with its options."""
    _free(entry, hub_repository(entry.source), needed=(), last_of_its_repo=False)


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


def _files_needed(others: list[Entry], settings: Settings, saved: SavedCatalog) -> set[Path]:
    """What the other models use. One file goes by many sources and paths, so these are resolved."""
    paths = [path for other in others for path in other.paths]
    paths += [model.path for model in saved.models.values()]
    if settings.projector:
        paths.append(settings.projector)
    drafts = {settings.draft_model, *(other.options.given.get("draft_model") for other in others)}
    for draft in drafts - {None, "", "none"}:
        with contextlib.suppress(HearthError, NotFetchedError):
            file, _ = locate(str(draft), settings.state_dir, refuse_to_fetch)
            paths.append(file.path)
    return {path.resolve() for path in paths}


def _free(entry: Entry, repo: str, needed: Collection[Path], *, last_of_its_repo: bool) -> int:
    store = store_in(machine.cache_home())
    path = entry.file.path
    freed = 0
    files = set(names.shard_paths(path))
    # A file that the user named directly is theirs, wherever it lies.
    if path.parent == store and Path(entry.source).resolve() != path.resolve():
        own_files = {*files, Path(f"{path}.projector"), Path(f"{path}.lora"), entry.file.projector}
        for file in own_files:
            if file and file.exists() and file.resolve() not in needed:
                freed += file.stat().st_size
                file.unlink()
    if last_of_its_repo:  # The repository's safetensors and the model's side files go too.
        listed = downloads.listed(store, repo)
        side_files = (entry.file.projector, entry.file.head)
        files |= {file for file in listed if file.suffix.lower() != ".gguf" or file in side_files}
    if repo:
        freed += downloads.delete(store, repo, {file for file in files if file.resolve() not in needed})
    return freed
