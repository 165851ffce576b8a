"""What the owner has switched on from the page. A setting of the same name beats it."""

import os
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.models.files import read_json, write_json

_FILE = "choices.json"
_VERSION = 1


@dataclass(frozen=True)
class Choices:
    time_zone: str | None = None
    https_port: int | None = None
    daily_backups: bool = False
    card_put_away: bool = False


def read_choices(state_dir: Path) -> Choices:
    saved = read_json(state_dir / _FILE, _VERSION)
    return Choices(**{field.name: saved[field.name] for field in fields(Choices) if field.name in saved})


def write_choices(state_dir: Path, choices: Choices) -> None:
    try:
        write_json(state_dir / _FILE, _VERSION, **asdict(choices))
    except OSError as error:
        raise HearthError(f"Cannot write {state_dir / _FILE}: {error.strerror}.", status=503) from error


def use_time_zone(name: str | None) -> None:
    """Every local time in this process and in its later children is then the household's."""
    if name:
        os.environ["TZ"] = name
        time.tzset()
