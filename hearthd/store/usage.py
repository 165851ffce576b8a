"""Usage by day, key and person."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from datetime import date, timedelta

from hearthd.store.database import Database

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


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
    """The usage of the last `days` days, today included, or all usage if `days` is None."""
    today = date.today()
    since = (today - timedelta(min(days, today.toordinal()) - 1)).isoformat() if days else ""
    with database.reading() as db:
        return [
            UsageRow(*row)
            for row in db.execute("SELECT * FROM usage WHERE day >= ? ORDER BY day, name", (since,))
        ]


def add_usage(database: Database, rows: Iterable[UsageRow]) -> None:
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTS)
    with database.writing() as db:
        db.executemany(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, name, person) DO UPDATE "
            f"SET {sums}",
            map(astuple, rows),
        )


def totals(rows: Iterable[UsageRow], group: Callable[[UsageRow], dict[str, str]]) -> list[dict[str, object]]:
    """One entry for each distinct result of `group`: its fields, and the sums of its rows."""
    sums: defaultdict[tuple[tuple[str, str], ...], Counter[str]] = defaultdict(Counter)
    for row in rows:
        sums[tuple(group(row).items())].update({name: getattr(row, name) for name in _COUNTS})
    return [{**dict(fields), **counts} for fields, counts in sums.items()]
