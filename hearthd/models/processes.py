"""Works out which processes the catalog needs. Names on the same weights share one where they can."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hearthd.models.catalog import Entry
from hearthd.models.files import digest
from hearthd.models.kinds import KINDS
from hearthd.models.options import PROCESS
from hearthd.protocol.messages import ProcessSpec
from settings import Settings

# The server's own values of these are for one model: a worker, for one, serves one process at a time.
_DEFAULT_MODELS_ALONE = ("chat_template_file", "lora", "lora_scale", "projector", "rpc", "draft_model")
_SHAREABLE = ("ctx", "idle_unload")


@dataclass(frozen=True)
class Policy:
    """How long a process stays. It can change without a new process."""

    pinned: bool = False
    idle_seconds: float = math.inf
    essential: bool = False  # It is started again after a failure without being asked.
    companion: bool = False  # Other models leave memory for it, if they can.


@dataclass(frozen=True)
class Process:
    entries: list[Entry]
    contexts: list[int | None]  # What each entry asks for.
    spec: ProcessSpec
    policy: Policy


def settings_for(entry: Entry, settings: Settings, first_default: Path | None) -> Settings:
    """`first_default` is the file of the chat model that was the default when the server started."""
    changes: dict[str, object] = {"models": {}, "model": ()}
    if entry.file.path.resolve() != first_default:
        changes |= {name: Settings.model_fields[name].default for name in _DEFAULT_MODELS_ALONE}
        if settings.rpc:
            local = [name for name in settings.device if not name.upper().startswith("RPC")]
            device = tuple(local or ["none"]) if settings.device else ()
            changes |= {"tensor_split": (), "gpu_layers": None, "device": device}
    if not KINDS[entry.kind].generates:
        changes |= {"ctx": None, "parallel": None}
    return settings.model_copy(update=changes | entry.options.settings)


def processes(
    entries: list[Entry], settings: Settings, first_default: Path | None, defaults: Collection[Entry] = ()
) -> dict[str, Process]:
    """By a key that stays the same across restarts, and so also names the folder of its prompt cache."""
    groups: defaultdict[str, list[tuple[Entry, Settings]]] = defaultdict(list)
    for entry in entries:
        own = settings_for(entry, settings, first_default)
        shape = [getattr(own, name) for name in PROCESS if name not in (*_SHAREABLE, "draft_model")]
        shape += filter(None, [own.draft_model])  # Without one, the key is as earlier releases made it.
        groups[digest(str(entry.file.path.resolve()), shape)].append((entry, own))
    return {key: _process(members, defaults) for key, members in groups.items()}


def _process(members: list[tuple[Entry, Settings]], defaults: Collection[Entry]) -> Process:
    entries = [entry for entry, _ in members]
    contexts = [own.ctx for _, own in members]
    longest = max(context or 0 for context in contexts)
    settings = members[0][1].model_copy(
        update={"ctx": longest if all(contexts) else None, "idle_unload": None}
    )
    pinned = any(entry.options.pinned for entry in entries)
    idle = math.inf if pinned else max(own.idle_unload or math.inf for _, own in members)
    default_of = [KINDS[entry.kind] for entry in entries if entry in defaults]
    essential = pinned or any(kind.name == "chat" for kind in default_of)
    policy = Policy(pinned, idle, essential, any(kind.companion for kind in default_of))
    return Process(
        entries, contexts, ProcessSpec(entries[0].file, settings, 0 if all(contexts) else longest), policy
    )
