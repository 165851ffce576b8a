"""Small file chores that finding, downloading and importing share."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hearthd.errors import HearthError
from hearthd.protocol.messages import Loading
from hearthd.protocol.plans import Plan

ProgressCallback = Callable[[Loading], None]  # It may raise, to abandon the work.


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stamp(paths: Iterable[Path]) -> str:
    """Changes whenever the files could have. The change time catches copies that keep the other times."""
    return digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, paths)])


def in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def plan_in_words(plan: Plan) -> str:
    layout = plan.layout
    location = "on the CPU"
    if layout.shares:
        location = f"{layout.gpu_layers} of {plan.layers} layers on {', '.join(layout.shares)}"
    if layout.cpu_experts:
        location += f", the experts of {layout.cpu_experts} of them in RAM"
    memory = " and ".join(f"{in_words(size)} of {name}" for name, size in plan.memory.items())
    context = f"context {plan.context}, parallel {plan.parallel}, " if plan.context else ""
    return f"{context}threads {plan.threads}, {location}, in {memory}"


def need_disk(folder: Path, size: int, purpose: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if free < size:
        raise HearthError(
            f"{purpose} needs {in_words(size)} in {folder}, but that disk has {in_words(free)} free. "
            "Free some space and try again."
        )


def relocated(path: Path, store: Path) -> Path:
    """Where a recorded file is now, if the caches have moved with the home folder."""
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"
    )
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    locations = [path]
    for index, part in enumerate(path.parts):
        if part.startswith("models--"):
            locations.append(hub.joinpath(*path.parts[index:]))
    if path.parent.name == store.name:
        locations.append(store / path.name)
    return next(filter(os.path.exists, locations), path)


def read_json(path: Path, version: int) -> dict[str, Any]:
    """A file that is missing, damaged or of another version reads as empty."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("version") == version else {}


def write_json(path: Path, version: int, **values: Any) -> None:
    replace_file(path, json.dumps({"version": version, **values}, indent=2).encode())


def replace_file(path: Path, data: bytes | memoryview, *, durable: bool = False) -> None:
    """Readers see the old file or the new. A `durable` one is whole after a power cut too."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
