"""Works out which processes the catalog needs. Names on the same weights share one where they can."""

import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from hearthd.models.catalog import Entry
from hearthd.models.files import digest
from hearthd.models.kinds import KINDS
from hearthd.models.options import PROCESS
from hearthd.protocol.messages import ProcessSpec
from settings import Settings

# The server-wide values of these apply only to the default model. For example, an RPC worker serves one
# process at a time.
_DEFAULT_MODELS_ALONE = ("chat_template_file", "lora", "lora_scale", "projector", "rpc", "draft_model")
_SHAREABLE = ("ctx", "idle_unload")
_AUXILIARY_IDLE_SECONDS = 600.0  # These models are small, and load again in about a second.


def settings_for(entry: Entry, settings: Settings, first_default: Path | None) -> Settings:
    """`first_default` is the file of the chat model that was the default when the server started."""
    changes: dict[str, object] = {"models": {}, "model": ()}
    if entry.file.path.resolve() != first_default:
        changes |= {name: Settings.model_fields[name].default for name in _DEFAULT_MODELS_ALONE}
        if settings.rpc:
            device = tuple(name for name in settings.device if not name.upper().startswith("RPC"))
            if settings.device and not device:  # Only RPC workers were named.
                device = ("none",)
            changes |= {"tensor_split": (), "gpu_layers": None, "device": device}
    if not KINDS[entry.kind].generates:
        changes["parallel"] = None
        if "idle_unload" not in settings.model_fields_set:
            changes["idle_unload"] = _AUXILIARY_IDLE_SECONDS
    changes["ctx"] = context_for(entry, settings)
    return settings.model_copy(update=changes | entry.options.settings)


def first_default_of(entries: list[Entry], default: Entry) -> Path:
    """The file that the server-wide --lora and the like are for, even if another model stands in for it."""
    meant = next((entry for entry in entries if entry.setting == "--model"), default)
    return meant.file.path.resolve()


def context_for(entry: Entry, settings: Settings) -> int | None:
    """The context that this name asks for. Another name on the same process may ask for more."""
    default = settings.ctx if KINDS[entry.kind].generates else None
    context: int | None = entry.options.settings.get("ctx", default)
    return context


def processes(
    entries: list[Entry], settings: Settings, first_default: Path | None, defaults: Collection[Entry] = ()
) -> dict[str, ProcessSpec]:
    """The process for each entry, by the entry's name."""
    groups: defaultdict[str, list[tuple[Entry, Settings]]] = defaultdict(list)
    for entry in entries:
        entry_settings = settings_for(entry, settings, first_default)
        process_settings = [getattr(entry_settings, name) for name in PROCESS if name not in _SHAREABLE]
        key = digest(str(entry.file.path.resolve()), process_settings)
        groups[key].append((entry, entry_settings))
    specs: dict[str, ProcessSpec] = {}
    for key, members in groups.items():
        spec = _shared_process(key, members, defaults)
        specs |= {entry.name: spec for entry, _ in members}
    return specs


def _shared_process(
    key: str, members: list[tuple[Entry, Settings]], defaults: Collection[Entry]
) -> ProcessSpec:
    first, settings = members[0]
    contexts = [entry_settings.ctx for _, entry_settings in members]
    longest = max(context or 0 for context in contexts)
    context_is_fixed = all(contexts)
    keep_loaded = any(entry.options.pinned for entry, _ in members)
    longest_idle = max(entry_settings.idle_unload or math.inf for _, entry_settings in members)
    default_of = [KINDS[entry.kind] for entry, _ in members if entry in defaults]
    return ProcessSpec(
        first.file,
        settings.model_copy(update={"ctx": longest if context_is_fixed else None, "idle_unload": None}),
        least_context=0 if context_is_fixed else longest,
        key=key,
        keep_loaded=keep_loaded,
        idle_seconds=math.inf if keep_loaded else longest_idle,
        essential=keep_loaded or any(kind.name == "chat" for kind in default_of),
        auxiliary=any(kind.auxiliary for kind in default_of),
    )
