"""Adds models to the catalog and changes them, for the commands and for the API. These functions block."""

import re
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import assistants, names, other_stores
from hearthd.models.catalog import BUILT_IN, Entry, changing, hub_repository, normal, read, renamed
from hearthd.models.files import digest, need_disk
from hearthd.models.find import checked, store_in
from hearthd.models.header import read_metadata
from hearthd.models.inspection import inspect
from hearthd.models.options import NAMES, PROCESS, read_options
from hearthd.models.processes import settings_for
from hearthd.protocol.messages import Inspect, ModelInfo, ProcessSpec
from hearthd.protocol.plans import MemoryLimits
from hearthd.store.catalog import SavedCatalog, SavedDefault, SavedModel
from hearthd.store.database import Database
from hearthd.store.names import folded, marks_as_letters
from settings import Settings

_NAME = re.compile(r"\w[\w.:/+@()\[\] '’&!?#\u200c\u200d–-]{0,199}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(marks_as_letters(name)) or name != name.strip():
        raise HearthError(
            f"{name!r} cannot name a model. Use letters, digits, spaces and . : / + @ ' & ! ? # - _",
            param="name",
        )
    return name.removesuffix(":latest")


def verify(
    entry: Entry,
    settings: Settings,
    limits: MemoryLimits,
    keep_going: Callable[[], None] = lambda: None,
    *,
    must_see: bool = False,
) -> ModelInfo:
    """Raises unless llama.cpp can load the model, with its options, and it fits.

    `must_see` is for a projector that the owner has just named. Other bad projectors only cause a warning.
    """
    entry_settings = settings_for(entry, settings, None)
    if entry_settings.lora:
        _check_adapter(entry_settings.lora, entry)
    try:
        info = inspect(Inspect(ProcessSpec(entry.file, entry_settings), limits), keep_going)
    except HearthError as error:
        if error.code == "bad_model":
            architecture = str(read_metadata(entry.file.path).get("general.architecture"))
            error.message += other_stores.advice(entry.file.path, architecture)
        error.status = 400
        raise
    if must_see and info.projector_problem:
        raise HearthError(info.projector_problem)
    return info


def add(
    settings: Settings,
    entry: Entry,
    others: Collection[Entry],
    limits: MemoryLimits,
    repo: str = "",
    keep_going: Callable[[], None] = lambda: None,
    *,
    must_see: bool = False,
) -> ModelInfo:
    """`others` are the models that are served now. Adding the same file under the same name again is fine."""
    try:
        info = verify(entry, settings, limits, keep_going, must_see=must_see)
    except HearthError as error:
        if error.code not in ("bad_model", "model_too_big") or not repo:
            raise
        # The model is stored anyway, so that it can get other options or be removed with its download.
        _store(settings.state_dir, entry, others, repo)
        error.message += f" It is in the catalog as {entry.name}: removing it there frees its download."
        raise
    _store(settings.state_dir, entry, others, repo)
    return info


def add_assistant(
    state_dir: Path, name: str, base: Entry, options: dict[str, Any], others: Collection[Entry]
) -> None:
    entry = renamed(with_options(base, options, "{}"), check_name(name))
    assistants.bind_libraries(Database(state_dir), entry.name, base.library_ids)
    repo = hub_repository(base.source)
    if base.setting == BUILT_IN:
        # The built-in model is served only while there is no other, so it is added too.
        _store(state_dir, base, others, repo)
    _store(state_dir, entry, others, repo)
    # Unsetting every option first replaces those of an earlier assistant of that name.
    set_options(state_dir, entry.name, entry.options.given, NAMES)


def move_assistant(state_dir: Path, entry: Entry, name: str, base: Entry, others: Collection[Entry]) -> None:
    """Gives an assistant this name, and the weights of `base`. The old name stays reserved."""
    name = check_name(name)
    if entry.setting:
        message = f"{entry.name} is named by the setting {entry.setting}. Change its name or its model there."
        raise HearthError(message, status=409, code="model_configured")
    options = entry.options.given
    if base.file.path != entry.file.path:
        if not any(other.file.path == entry.file.path and other.name != entry.name for other in others):
            message = (
                f"{entry.name} is the only name for its weights, which would be lost. Make a new assistant."
            )
            raise HearthError(message, status=409, param="model")
        # Options for the process, such as an adapter, go with the weights.
        options = {key: value for key, value in options.items() if key not in PROCESS}
        options |= {key: value for key, value in base.options.given.items() if key in PROCESS}
    repo = hub_repository(base.source)
    if base.setting == BUILT_IN:
        _store(state_dir, base, others, repo)
    with changing(Database(state_dir)) as saved:
        default = saved.defaults.get(entry.kind)
        libraries = saved.library_ids.get(normal(entry.name), {})
        former_names = {entry.name, *saved.former_names.get(normal(entry.name), ())} - {name}
        earlier = drop_from_catalog(saved, entry)
        added = earlier.added if earlier else time.time()
        saved.models[name] = SavedModel(
            source=base.source, path=base.file.path, kind=base.kind, added=added, repo=repo
        )
        saved.library_ids[normal(name)] = libraries
        _take_over_name(saved, name)
        saved.former_names[normal(name)] = sorted(former_names)
        _change_options(saved, name, options, NAMES)
        if default and normal(default.name) == normal(entry.name):
            saved.defaults[entry.kind] = SavedDefault(name=name, chosen=default.chosen)


def own_copy(entry: Entry) -> Entry:
    """The entry with its files in hearthd's store, so that the program that downloaded them can go."""
    store = store_in(machine.cache_home())
    given = entry.options.given
    shards = names.shard_paths(entry.file.path)
    prefix = f"{digest(entry.source)[:8]}-"
    copies = {shard: store / f"{prefix}{shard.name.removesuffix('.gguf')}.gguf" for shard in shards}
    first = copies[shards[0]]
    side_files = {"projector": given.get("projector", entry.file.projector), "lora": given.get("lora")}
    changes = {}
    for option, path in side_files.items():
        if path:
            changes[option] = f"{first}.{option}"
            copies[Path(str(path))] = Path(changes[option])
    try:
        store.mkdir(parents=True, exist_ok=True)
        for source, target in copies.items():
            if not target.exists():
                _link_or_copy(source.resolve(), target)
    except OSError as error:
        raise HearthError(f"Cannot copy it to {store}: {error}.") from error
    return with_options(replace(entry, file=checked(first, entry.name)), changes, "{}")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)  # It takes no room, but needs the same disk and owner.
    except OSError:
        need_disk(target.parent, source.stat().st_size, f"Copying {source.name}")
        Path(shutil.copyfile(source, f"{target}.partial")).replace(target)


def _store(state_dir: Path, entry: Entry, others: Collection[Entry], repo: str) -> None:
    database = Database(state_dir)
    known = read(database).models
    # After a restore, one download serves every name for it.
    lost = [name for name, other in known.items() if other.source == entry.source and not other.path.exists()]
    with changing(database) as saved:
        taken = {
            normal(name): (known.get(name, stored).path, stored.source)
            for name, stored in saved.models.items()
        }
        taken |= {normal(other.name): (other.file.path, other.source) for other in others if other.setting}
        path, source = taken.get(normal(entry.name), (entry.file.path, entry.source))
        if path != entry.file.path and source != entry.source:
            raise HearthError(
                f"There is already a model named {entry.name}. Give this one a --name, or remove the other.",
                status=409,
                code="model_exists",
            )
        name = _stored_spelling(saved.models, entry.name)
        added = saved.models[name].added if name in saved.models else time.time()
        saved.models[name] = SavedModel(
            source=entry.source, path=entry.file.path, kind=entry.kind, added=added, repo=repo
        )
        _take_over_name(saved, name)
        _change_options(saved, name, entry.options.given, ())
        for other in saved.models.keys() & lost:
            saved.models[other].path = entry.file.path


def set_options(state_dir: Path, name: str, changes: dict[str, Any], unset: Collection[str]) -> None:
    with changing(Database(state_dir)) as saved:
        _change_options(saved, name, changes, unset)


def set_default(state_dir: Path, entry: Entry) -> None:
    with changing(Database(state_dir)) as saved:
        saved.defaults[entry.kind] = SavedDefault(name=entry.name, chosen=time.time())


def forget_name(state_dir: Path, name: str) -> bool:
    """Lets another model answer under a name. Returns whether the name was reserved."""
    name = normal(name)
    with changing(Database(state_dir)) as saved:
        was_reserved = name in saved.assistants or name in saved.embedders
        saved.assistants = [assistant for assistant in saved.assistants if assistant != name]
        saved.embedders.pop(name, None)
    return was_reserved


def drop_from_catalog(saved: SavedCatalog, entry: Entry) -> SavedModel | None:
    """Returns what the catalog held for the model, if a command had added it."""
    name = normal(entry.name)
    stored = saved.models.pop(_stored_spelling(saved.models, entry.name), None)
    saved.options.pop(_stored_spelling(saved.options, entry.name), None)
    saved.defaults = {
        kind: default for kind, default in saved.defaults.items() if normal(default.name) != name
    }
    if entry.setting == BUILT_IN:
        saved.built_in_removed = True
    saved.library_ids.pop(name, None)
    saved.former_names.pop(name, None)
    if entry.is_assistant:
        saved.assistants = sorted({*saved.assistants, name})
    return stored


def _take_over_name(saved: SavedCatalog, name: str) -> None:
    """Chats under this name no longer belong to an assistant that once had it."""
    for assistant, former_names in saved.former_names.items():
        saved.former_names[assistant] = [former for former in former_names if former != name]


def _change_options(saved: SavedCatalog, name: str, changes: dict[str, Any], unset: Collection[str]) -> None:
    name = _stored_spelling(saved.options, name)
    earlier = saved.options.pop(name, {})
    options = {key: value for key, value in earlier.items() if key not in unset}
    options |= changes
    if options:
        saved.options[name] = options
    if "libraries" in (*changes, *unset):  # A library that is taken off and put on again is looked for anew.
        kept = set(map(folded, options.get("libraries", ())))
        ids = saved.library_ids.get(normal(name), {})
        saved.library_ids[normal(name)] = {library: ids[library] for library in ids.keys() & kept}


def _stored_spelling(known: Collection[str], name: str) -> str:
    return next((spelling for spelling in known if normal(spelling) == normal(name)), name)


def _check_adapter(path: Path, entry: Entry) -> None:
    adapter = read_metadata(path)
    model = read_metadata(entry.file.path)
    if adapter.get("adapter.type") != "lora":
        raise HearthError(f"{path} is not a LoRA adapter. llama.cpp's convert_lora_to_gguf.py makes one.")
    family = adapter.get("general.architecture")
    if family != model.get("general.architecture"):
        raise HearthError(f"{path} is an adapter for {family} models, and {entry.name} is not one.")


def with_options(entry: Entry, changes: dict[str, Any], where: str) -> Entry:
    return replace(entry, options=read_options(entry.options.given | changes, where))
