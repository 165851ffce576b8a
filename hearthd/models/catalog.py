"""Every model that a server offers: those that the settings name, and those that commands have added."""

import contextlib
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
from hearthd.models.files import ProgressCallback, relocated
from hearthd.models.find import (
    DEFAULT,
    FALLBACK,
    NotFetchedError,
    checked,
    find_model,
    refuse_to_fetch,
    require_kind,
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
    setting: str = ""  # The setting that names it. Without one a command added it.
    added: float = 0.0
    problem: HearthError | None = None  # Why its file could not be found.
    library_ids: dict[str, str] = field(default_factory=dict)  # Of `options.libraries`, by folded name.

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
        """It needs a download or a conversion, which the next start will do."""
        return self.problem is not None and self.problem.code == "model_not_ready"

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
    for model in saved.models.values():
        model.path = relocated(model.path, store_in(machine.cache_home()))
    return saved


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
    wanted, entries = normal(name), list(entries)
    named = (entry for entry in entries if normal(entry.name) == wanted)
    tagged = [entry for entry in entries if normal(entry.name).partition(":")[0] == wanted]
    return (
        next(named, None)
        or (tagged[0] if len(tagged) == 1 else None)
        or next((entry for entry in entries if normal(entry.source) == wanted), None)
    )


def locate(
    spec: str | Remote, state_dir: Path, progress: ProgressCallback, *, embedding: bool = False
) -> tuple[ModelFile, dict[str, Any]]:
    """A model's file and the options that come with it. What is on this machine wins over a download."""

    def find(progress: ProgressCallback) -> ModelFile:
        cache = machine.cache_home()
        return find_model(spec, cache_dir=cache, state_dir=state_dir, progress=progress, embedding=embedding)

    try:
        file = find(refuse_to_fetch)
    except (NotFetchedError, HearthError) as error:
        if isinstance(spec, str) and (found := other_stores.in_ollama(spec.strip())):
            return checked(found.path, found.name), found.options
        if isinstance(error, HearthError):
            if isinstance(spec, str) and re.fullmatch(r"[\w.-]+(:[\w.-]+)?", spec) and ".gguf" not in spec:
                error.message += other_stores.NOT_IN_OLLAMA
            raise
        file = find(progress)
    return with_side_files(file, hub_repository(spec), machine.cache_home(), progress), {}


def fetch_draft_model(source: object, state_dir: Path, progress: ProgressCallback) -> None:
    if source and source != "none":
        locate(str(source), state_dir, progress)


def from_settings(settings: Settings, saved: SavedCatalog, progress: ProgressCallback) -> list[Entry]:
    """Downloads what they name. A model that cannot be found gets an entry that says why."""
    entries: list[Entry] = []
    for spec, setting, name in _named_by(settings):
        kind = next((each.name for each in KINDS.values() if each.flag == setting), None)
        try:
            file, options = locate(spec, settings.state_dir, progress, embedding=kind == "embedding")
            entry = Entry(
                require_kind(file, kind or file.kind), spec, read_options(options, f"{{}} of {spec}"), setting
            )
        except (HearthError, NotFetchedError) as error:
            if isinstance(error, HearthError) and error.code == "shutting_down":
                raise
            file = ModelFile(names.short_name(spec.rstrip("/")), Path(spec), 0, "", kind or "chat")
            not_ready = HearthError(
                "It is not ready yet. The next start prepares it.", code="model_not_ready"
            )
            problem = error.copy() if isinstance(error, HearthError) else not_ready
            entry = Entry(file, spec, setting=setting, problem=problem)
        if name or not any(other.file == entry.file for other in entries):
            entries.append(renamed(entry, name or free_name(entry, entries)))
    drafts = [settings.draft_model, *(table.get("draft_model") for table in settings.models.values())]
    for source in (*drafts, *(own.get("draft_model") for own in saved.options.values())):
        with contextlib.suppress(HearthError, NotFetchedError):  # Its model says so when it loads.
            fetch_draft_model(source, settings.state_dir, progress)
    if not settings.model:
        has_chat = _has_chat(entries, saved)
        # A household that has been using the built-in model keeps it when it adds a second.
        with contextlib.suppress(NotFetchedError):
            report = refuse_to_fetch if has_chat else progress
            file = find_model(
                None,
                cache_dir=machine.cache_home(),
                state_dir=settings.state_dir,
                progress=report,
                mmap=settings.mmap and not settings.mlock,
            )
            if not find_entry(entries, file.name):
                source = FALLBACK if FALLBACK.endswith(file.name) else DEFAULT
                file = with_side_files(file, source, machine.cache_home(), progress)
                entries.insert(0, Entry(file, source, setting=BUILT_IN))
    return entries


def without_downloads(settings: Settings, saved: SavedCatalog) -> list[Entry]:
    """What a server would offer if it started now. A model that needs a download is marked as not ready."""
    return merge(from_settings(settings, saved, refuse_to_fetch), settings, saved)


def merge(configured: list[Entry], settings: Settings, saved: SavedCatalog) -> list[Entry]:
    """Options come from the model's source, then its TOML table, and then `model set`."""
    removed = saved.built_in_removed and _has_chat(configured, saved)
    entries = [entry for entry in configured if not (entry.setting == BUILT_IN and removed)]
    for name, stored in saved.models.items():
        entry = Entry(unchecked(stored.path, name, stored.kind), stored.source, added=stored.added)
        taken = next((other for other in entries if normal(other.name) == normal(name)), None)
        if not taken:
            entries.append(entry)
        elif taken.file.path != stored.path:
            log.warning("%s names %s, which hides the added model of that name", taken.setting, name)
    tables = {normal(name): table for name, table in settings.models.items()}
    stored_options = {normal(name): options for name, options in saved.options.items()}
    for number, entry in enumerate(entries):
        table = {key: value for key, value in tables.pop(normal(entry.name), {}).items() if key != "source"}
        written = read_options(table, f"{{}} in [models.{entry.name}]").given
        own = stored_options.get(normal(entry.name), {})
        if beaten := [key for key in written if own.get(key, written[key]) != written[key]]:
            log.warning(
                "%s has its %s from `model set`, not from the TOML file", entry.name, ", ".join(beaten)
            )
        options = read_options(entry.options.given | written | own, f"{{}} of {entry.name} from `model set`")
        entries[number] = replace(entry, options=options)
    for name in tables:
        log.warning("[models.%s] has no effect: it has no source, and no model has that name", name)
    return entries


def by_preference(entries: list[Entry], saved: SavedCatalog, kind: str, started: float) -> list[Entry]:
    """The default comes first. `model default` beats a flag only in the server that was running then."""
    choice = saved.defaults.get(kind)

    def rank(entry: Entry) -> tuple[bool, ...]:
        chosen = choice is not None and normal(choice.name) == normal(entry.name)
        lately = chosen and choice is not None and choice.chosen > started
        return bool(entry.problem), not lately, not entry.setting.startswith("--"), not chosen

    return sorted((entry for entry in entries if entry.kind == kind), key=rank)


def defaults_among(entries: list[Entry], saved: SavedCatalog) -> list[Entry]:
    """Of each kind, the one that a server which started now would choose."""
    return [each for kind in KINDS for each in by_preference(entries, saved, kind, math.inf)[:1]]


def with_library_ids(entry: Entry, saved: SavedCatalog) -> Entry:
    return replace(entry, library_ids=dict(saved.library_ids.get(normal(entry.name), {})))


def renamed(entry: Entry, name: str) -> Entry:
    return replace(entry, file=replace(entry.file, name=name))


def free_name(entry: Entry, others: Iterable[Entry]) -> str:
    """Two quantizations of one repository have the same name, so the second gets its tag."""
    taken = {normal(other.name) for other in others}
    tag = names.quantization(entry.file.path.name)
    choices = [
        entry.name,
        *([f"{entry.name}:{tag}"] if tag else []),
        *(f"{entry.name}-{n}" for n in range(2, len(taken) + 3)),
    ]
    return next(name for name in choices if normal(name) not in taken)


def hub_repository(spec: str | Remote) -> str:
    with contextlib.suppress(HearthError):
        source = parse(spec) if isinstance(spec, str) else spec
        return source.repo if isinstance(source, Remote) else ""
    return ""


def _has_chat(configured: list[Entry], saved: SavedCatalog) -> bool:
    """Other than the built-in model."""
    kinds = [entry.kind for entry in configured if entry.setting != BUILT_IN]
    return "chat" in [*kinds, *(stored.kind for stored in saved.models.values())]


def _named_by(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """Each source, its setting, and the name that the setting gives it. The default comes first."""
    for spec in reversed(settings.model):
        yield spec, "--model", ""
    if settings.embedding_model:
        yield settings.embedding_model, "--embedding-model", ""
    for name, table in settings.models.items():
        if "source" in table:
            yield str(table["source"]), f"[models.{name}]", name
