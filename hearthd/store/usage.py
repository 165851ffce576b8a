"""Usage by day, key and person."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from datetime import date, timedelta

from hearthd.store.database import Database

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


@dataclass(frozen=True)
class UsageRow:
    name: str  # The key's.
    day: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    person: str  # An id.


def read_usage(database: Database, days: int | None) -> list[UsageRow]:
    """Of the last so many days, today included."""
    today = date.today()
    since = (today - timedelta(min(days, today.toordinal()) - 1)).isoformat() if days else ""
    with database.reading() as db:
        return [
            UsageRow(*row)
            for row in db.execute("SELECT * FROM usage WHERE day >= ? ORDER BY day, name", (since,))
        ]


def add_usage(database: Database, rows: Iterable[UsageRow]) -> None:
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
    with database.writing() as db:
        db.executemany(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, name, person) DO UPDATE "
            f"SET {sums}",
            map(astuple, rows),
        )
