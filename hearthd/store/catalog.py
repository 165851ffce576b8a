"""The models that commands have added, each model's options, and the defaults."""

import json
import sqlite3
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from hearthd.errors import HearthError

SHELF = "shelf.json"  # Where release 1.1 kept the catalog, in the same form.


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
    # Grows with each change, so that a command can tell when the server has read the command's change.
    revision: int = 0
    models: dict[str, SavedModel] = Field(default_factory=dict)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # Also of models that settings name.
    defaults: dict[str, SavedDefault] = Field(default_factory=dict)
    built_in_removed: bool = False
    # The keys and names below are in the form of `normal`, in models/catalog.py.
    assistants: list[str] = Field(default_factory=list)  # Removed assistants too.
    library_ids: dict[str, dict[str, str]] = Field(default_factory=dict)  # By assistant, then by folded name.
    former_names: dict[str, list[str]] = Field(default_factory=dict)  # By assistant, as they were spelt.
    embedders: dict[str, str] = Field(default_factory=dict)  # The weights that have answered under each name.


def read_catalog(db: sqlite3.Connection) -> SavedCatalog | None:
    row = db.execute("SELECT json FROM catalog").fetchone()
    return SavedCatalog.model_validate_json(row[0]) if row else None


def write_catalog(db: sqlite3.Connection, saved: SavedCatalog) -> None:
    # The clock keeps the revision growing across a restore too.
    saved.revision = max(saved.revision + 1, time.time_ns() // 1000)
    db.execute("REPLACE INTO catalog VALUES (1, ?)", (saved.model_dump_json(),))


def read_shelf(path: Path) -> SavedCatalog:
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > 1:
            raise HearthError(f"{path} was written by a newer hearthd. Upgrade this one.")
        return SavedCatalog.model_validate(data)
    except OSError as error:
        raise HearthError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        fix = "Repair it, or move it away and add the models again, which downloads nothing."
        raise HearthError(f"{path} is damaged. {fix}") from error
