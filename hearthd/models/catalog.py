"""Every model that a server offers: those that the settings name, and those that commands have added."""

import contextlib
import glob
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import names, other_stores
from hearthd.models.fetch import downloads
from hearthd.models.files import ProgressCallback, relocated
from hearthd.models.find import (
    DEFAULT,
    FALLBACK,
    NotFetchedError,
    checked,
    find_model,
    refuse_to_fetch,
    require_kind,
    source_of_default,
    store_in,
    unchecked,
    with_side_files,
)
from hearthd.models.kinds import KINDS
from hearthd.models.options import ModelOptions, read_options
from hearthd.models.source import Remote, parse
from hearthd.protocol.messages import ModelFile
from hearthd.store.catalog import SavedCatalog, read_catalog, write_catalog
from hearthd.store.database import Database
from settings import Settings

log = logging.getLogger("hearthd.models")

BUILT_IN = "the built-in default"


@dataclass(frozen=True)
class Entry:
    """One model as the owner asked for it: a name, a source and options, with the file that those led to."""

    file: ModelFile  # It carries the entry's name.
    source: str
    options: ModelOptions = field(default_factory=ModelOptions.model_construct)
    setting: str = ""  # The setting that names it. Empty if a command added it.
    added: float = 0.0
    problem: HearthError | None = None  # Why its file could not be found.
    library_ids: dict[str, str] = field(default_factory=dict)  # Of `options.libraries`, by folded name.
    former_names: tuple[str, ...] = ()  # Of an assistant that was renamed. Earlier chats still hold them.

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def kind(self) -> str:
        return self.file.kind

    @property
    def is_assistant(self) -> bool:
        return bool(self.options.system_prompt or self.options.libraries)

    @property
    def is_not_ready(self) -> bool:
        """Whether the model needs a download or a conversion, which the next start will do."""
        return self.problem is not None and self.problem.code == "model_not_ready"

    @property
    def paths(self) -> list[Path]:
        """Its shards, and the side files that it has or names. This touches no disk."""
        side_files = (self.file.projector, self.file.head, self.options.given.get("projector"))
        return [*names.shard_paths(self.file.path), *(Path(path) for path in side_files if path)]

    def missing(self) -> HearthError:
        return HearthError(f"{self.file.path} is missing. Add the model again.", code="model_missing")

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "size": self.file.size,
            "source": self.source,
            "path": str(self.file.path),
            "setting": self.setting,
            "options": self.options.given,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        file = unchecked(Path(data["path"]), data["name"], data["kind"])
        return cls(file, data["source"], read_options(data["options"], "{}"), data["setting"])


def read(database: Database) -> SavedCatalog:
    with database.reading() as db:
        saved = read_catalog(db) or SavedCatalog()
    return relocate(saved)


def relocate(saved: SavedCatalog) -> SavedCatalog:
    store = store_in(machine.cache_home())
    for model in saved.models.values():
        model.path = _newest_conversion(relocated(model.path, store), store)
    return saved


def _newest_conversion(path: Path, store: Path) -> Path:
    """Converting a source again, under any name, replaces the file that was made from it before."""
    converted = re.fullmatch(r"(.+-[0-9a-f]{8})-[0-9a-f]{8}\.gguf", path.name)
    if not converted or path.parent != store or path.exists():
        return path
    return next(store.glob(f"{glob.escape(converted[1])}-????????.gguf"), path)


@contextlib.contextmanager
def changing(database: Database) -> Iterator[SavedCatalog]:
    """Writes the catalog back unless the block raises. Removing a model must work on a full disk.

    The block holds the database, so it must not touch a model's files, whose disk may have stalled.
    """
    with database.removing() as db:
        saved = read_catalog(db) or SavedCatalog()
        yield saved
        write_catalog(db, saved)


def normal(name: str) -> str:
    """Names are the same in any case, and with or without the parts that Ollama's clients add."""
    return re.sub(r"^(hf\.co|huggingface\.co)/|:latest$", "", name.strip().lower())


def find_entry(entries: Iterable[Entry], name: str) -> Entry | None:
    """By its name, its name without its tag if that is clear, or else the source that it was added from."""
    wanted = normal(name)
    entries = list(entries)
    for entry in entries:
        if normal(entry.name) == wanted:
            return entry
    tagged = [entry for entry in entries if normal(entry.name).partition(":")[0] == wanted]
    if len(tagged) == 1:
        return tagged[0]
    return next((entry for entry in entries if normal(entry.source) == wanted), None)


def locate(
    spec: str | Remote, state_dir: Path, progress: ProgressCallback, *, embedding: bool = False
) -> tuple[ModelFile, dict[str, Any]]:
    """A model's file and the options that come with it. What is on this machine wins over a download."""
    with _lock_to_fetch(spec, progress):
        return _locate(spec, state_dir, progress, embedding=embedding)


def _locate(
    spec: str | Remote, state_dir: Path, progress: ProgressCallback, *, embedding: bool
) -> tuple[ModelFile, dict[str, Any]]:
    def find(progress: ProgressCallback) -> ModelFile:
        cache = machine.cache_home()
        return find_model(spec, cache_dir=cache, state_dir=state_dir, progress=progress, embedding=embedding)

    try:
        file = find(refuse_to_fetch)
    except (NotFetchedError, HearthError) as error:
        in_ollama = other_stores.in_ollama(spec.strip()) if isinstance(spec, str) else None
        if in_ollama:
            return checked(in_ollama.path, in_ollama.name), in_ollama.options
        if isinstance(error, HearthError):
            if isinstance(spec, str) and _looks_like_ollama_name(spec):
                error.message += other_stores.NOT_IN_OLLAMA
            raise
        file = find(progress)
    repo = hub_repository(spec)
    file = with_side_files(file, repo, machine.cache_home(), progress)
    downloads.finish(store_in(machine.cache_home()), repo)
    return file, {}


def _lock_to_fetch(
    spec: str | Remote, progress: ProgressCallback
) -> contextlib.AbstractContextManager[object]:
    if progress is refuse_to_fetch:
        return contextlib.nullcontext()  # A command that only looks, like `doctor`, must write nothing.
    return downloads.lock_to_fetch(store_in(machine.cache_home()), hub_repository(spec))


def _looks_like_ollama_name(spec: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+(:[\w.-]+)?", spec)) and ".gguf" not in spec


def fetch_draft_model(source: object, state_dir: Path, progress: ProgressCallback) -> None:
    if source and source != "none":
        locate(str(source), state_dir, progress)


def from_settings(settings: Settings, saved: SavedCatalog, progress: ProgressCallback) -> list[Entry]:
    """Downloads the models that the settings name. A model that is not found gets an entry that says why."""
    entries: list[Entry] = []
    for spec, setting, name in _named_by(settings):
        entry = _configured_entry(spec, setting, settings.state_dir, progress)
        is_duplicate = any(other.file == entry.file for other in entries)
        if name or not is_duplicate:
            entries.append(renamed(entry, name or free_name(entry, entries)))
    _fetch_draft_models(settings, saved, progress)
    if not settings.model:
        _add_built_in(entries, settings, saved, progress)
    return entries


def _configured_entry(spec: str, setting: str, state_dir: Path, progress: ProgressCallback) -> Entry:
    required_kind = next((kind.name for kind in KINDS.values() if kind.flag == setting), None)
    try:
        file, options = locate(spec, state_dir, progress, embedding=required_kind == "embedding")
        file = require_kind(file, required_kind or file.kind)
        return Entry(file, spec, read_options(options, f"{{}} of {spec}"), setting)
    except HearthError as error:
        if error.code == "shutting_down":
            raise
        problem = error.copy()
    except NotFetchedError:
        problem = HearthError("It is not ready yet. The next start prepares it.", code="model_not_ready")
    name = names.short_name(spec.rstrip("/"))
    file = ModelFile(name, Path(spec), size=0, fingerprint="", kind=required_kind or "chat")
    return Entry(file, spec, setting=setting, problem=problem)


def _fetch_draft_models(settings: Settings, saved: SavedCatalog, progress: ProgressCallback) -> None:
    sources: list[object] = [settings.draft_model]
    sources += [table.get("draft_model") for table in settings.models.values()]
    sources += [options.get("draft_model") for options in saved.options.values()]
    for source in sources:
        # A failure is reported when the model that uses this draft model loads.
        with contextlib.suppress(HearthError, NotFetchedError):
            fetch_draft_model(source, settings.state_dir, progress)


def _add_built_in(
    entries: list[Entry], settings: Settings, saved: SavedCatalog, progress: ProgressCallback
) -> None:
    """Puts the built-in model first in `entries`. It is downloaded only if there is no other chat model."""
    has_chat = _has_chat(entries, saved)
    # A household that has been using the built-in model keeps it when it adds a second.
    with (
        contextlib.suppress(NotFetchedError),
        _lock_to_fetch(DEFAULT, progress),
        _lock_to_fetch(FALLBACK, progress),
    ):
        file = find_model(
            None,
            cache_dir=machine.cache_home(),
            state_dir=settings.state_dir,
            progress=refuse_to_fetch if has_chat else progress,
            mmap=settings.mmap and not settings.mlock,
        )
        source = source_of_default(file)
        if not find_entry(entries, file.name):
            file = with_side_files(file, source, machine.cache_home(), progress)
            entries.insert(0, Entry(file, source, setting=BUILT_IN))
        downloads.finish(store_in(machine.cache_home()), hub_repository(source))


def without_downloads(settings: Settings, saved: SavedCatalog) -> list[Entry]:
    """What a server would offer if it started now. A model that needs a download is marked as not ready."""
    return merge(from_settings(settings, saved, refuse_to_fetch), settings, saved)


def merge(configured: list[Entry], settings: Settings, saved: SavedCatalog) -> list[Entry]:
    """Options come from the model's source, then its TOML table, and then `model set`."""
    entries = _with_added_models(configured, saved)
    tables = {normal(name): table for name, table in settings.models.items()}
    stored_options = {normal(name): options for name, options in saved.options.items()}
    merged = []
    for entry in entries:
        table = tables.pop(normal(entry.name), {})
        from_command = stored_options.get(normal(entry.name), {})
        merged.append(replace(entry, options=_merged_options(entry, table, from_command)))
    for name in tables:
        log.warning("[models.%s] has no effect: it has no source, and no model has that name", name)
    return merged


def _with_added_models(configured: list[Entry], saved: SavedCatalog) -> list[Entry]:
    entries = list(configured)
    if saved.built_in_removed and _has_chat(configured, saved):
        entries = [entry for entry in entries if entry.setting != BUILT_IN]
    for name, stored in saved.models.items():
        entry = Entry(unchecked(stored.path, name, stored.kind), stored.source, added=stored.added)
        taken = next((other for other in entries if normal(other.name) == normal(name)), None)
        if not taken:
            entries.append(entry)
        elif taken.file.path != stored.path:
            log.warning("%s names %s, which hides the added model of that name", taken.setting, name)
    return entries


def _merged_options(entry: Entry, table: dict[str, Any], from_command: dict[str, Any]) -> ModelOptions:
    table = {key: value for key, value in table.items() if key != "source"}
    from_toml = read_options(table, f"{{}} in [models.{entry.name}]").given
    overridden = [key for key in from_toml if key in from_command and from_command[key] != from_toml[key]]
    if overridden:
        log.warning(
            "%s has its %s from `model set`, not from the TOML file", entry.name, ", ".join(overridden)
        )
    given = entry.options.given | from_toml | from_command
    return read_options(given, f"{{}} of {entry.name} from `model set`")


def by_preference(entries: list[Entry], saved: SavedCatalog, kind: str, started: float) -> list[Entry]:
    """The default comes first. `model default` beats a flag only in the server that was running then."""
    choice = saved.defaults.get(kind)

    def rank(entry: Entry) -> tuple[bool, ...]:
        chosen = choice is not None and normal(choice.name) == normal(entry.name)
        chosen_since_start = chosen and choice is not None and choice.chosen > started
        named_by_flag = entry.setting.startswith("--")
        return bool(entry.problem), not chosen_since_start, not named_by_flag, not chosen

    return sorted((entry for entry in entries if entry.kind == kind), key=rank)


def defaults_among(entries: list[Entry], saved: SavedCatalog) -> list[Entry]:
    """The default of each kind, as a server that started now would choose it."""
    defaults = []
    for kind in KINDS:
        if ranked := by_preference(entries, saved, kind, math.inf):
            defaults.append(ranked[0])
    return defaults


def with_assistant_records(entry: Entry, saved: SavedCatalog) -> Entry:
    name = normal(entry.name)
    library_ids = dict(saved.library_ids.get(name, {}))
    former_names = tuple(saved.former_names.get(name, ()))
    return replace(entry, library_ids=library_ids, former_names=former_names)


def renamed(entry: Entry, name: str) -> Entry:
    return replace(entry, file=replace(entry.file, name=name))


def free_name(entry: Entry, others: Iterable[Entry]) -> str:
    """Two quantizations of one repository have the same name, so the second gets its tag."""
    taken = {normal(other.name) for other in others}
    tag = names.quantization(entry.file.path.name)
    choices = [entry.name]
    if tag:
        choices.append(f"{entry.name}:{tag}")
    choices += [f"{entry.name}-{number}" for number in range(2, len(taken) + 3)]
    return next(name for name in choices if normal(name) not in taken)


def hub_repository(spec: str | Remote) -> str:
    with contextlib.suppress(HearthError):
        source = parse(spec) if isinstance(spec, str) else spec
        return source.repo if isinstance(source, Remote) else ""
    return ""


def _has_chat(configured: list[Entry], saved: SavedCatalog) -> bool:
    """Whether there is a chat model other than the built-in one."""
    kinds = [entry.kind for entry in configured if entry.setting != BUILT_IN]
    kinds += [stored.kind for stored in saved.models.values()]
    return "chat" in kinds


def _named_by(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """Each source, its setting, and the name that the setting gives it. The default comes first."""
    for spec in reversed(settings.model):
        yield spec, "--model", ""
    if settings.embedding_model:
        yield settings.embedding_model, "--embedding-model", ""
    for name, table in settings.models.items():
        if "source" in table:
            yield str(table["source"]), f"[models.{name}]", name
