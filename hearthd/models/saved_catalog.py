"""shelf.json: the models that commands have added, each model's options, and the defaults."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.files import relocated, replace_file
from hearthd.models.find import store_in

VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class SavedModel(_Record):
    source: str  # As the user named it, with a path made absolute.
    path: Path
    kind: str
    added: float
    repo: str = ""  # If it came from the hub.


class SavedDefault(_Record):
    name: str
    chosen: float


class SavedCatalog(_Record):
    version: int = VERSION
    revision: int = 0  # Counts changes, so that a command can tell when the server has taken its own.
    models: dict[str, SavedModel] = Field(default_factory=dict)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # Also of models that settings name.
    defaults: dict[str, SavedDefault] = Field(default_factory=dict)
    built_in_removed: bool = False


class CatalogStore:
    """Any process may use it. The file is replaced whole, so a crash leaves the old catalog or the new."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "shelf.json"

    def stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def read(self) -> SavedCatalog:
        try:
            data = orjson.loads(self.path.read_text("utf-8-sig"))
            if data["version"] > VERSION:
                raise HearthError(f"{self.path} was written by a newer hearthd. Upgrade this one.")
            saved = SavedCatalog.model_validate(data)
            for stored in saved.models.values():
                stored.path = relocated(stored.path, store_in(machine.cache_home()))
            return saved
        except (FileNotFoundError, NotADirectoryError):
            return SavedCatalog()
        except OSError as error:
            raise HearthError(f"Cannot read {self.path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            fix = "Repair it, or move it away and add the models again, which downloads nothing."
            raise HearthError(f"{self.path} is damaged. {fix}") from error

    @contextlib.contextmanager
    def changing(self) -> Iterator[SavedCatalog]:
        """Writes the catalog back unless the block raises. Other writers wait."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                for left in self.path.parent.glob(f".{self.path.name}.*"):  # By a writer that was killed.
                    left.unlink()
                saved = self.read()
                yield saved
                saved.revision += 1
                replace_file(self.path, saved.model_dump_json(indent=2).encode(), durable=True)
        except OSError as error:
            raise HearthError(f"Cannot write {self.path}: {error.strerror}.", status=500) from error
