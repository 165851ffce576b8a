"""A CSV or TSV file as a Markdown table, so that each of its passages gets the columns' names."""

import csv
import io
import re
from collections import Counter
from itertools import islice

from hearthd import limits
from hearthd.documents.common import one_line

_DELIMITERS = "\t;,|"  # In a tie the first wins, since a comma may be a decimal mark.
_SAMPLE_ROWS = 200


def to_markdown(text: str) -> str:
    if len(text) > limits.DOCUMENT_CHARACTERS:
        return text  # It will be refused for its length, and its rows would take much memory.
    csv.field_size_limit(limits.DOCUMENT_CHARACTERS)
    text = re.sub(r"\Asep=.\r?\n", "", text)  # Excel's hint is not a row.
    delimiter = max(_DELIMITERS, key=lambda candidate: _commonest_width(text, candidate)[1])
    width, agreeing = _commonest_width(text, delimiter)
    if not agreeing:
        return "\n".join(_table([[line] for line in text.splitlines() if line.strip()]))
    rows = [row for row in map(_trimmed, _reader(text, delimiter)) if row]
    # A title, or an account's details, may come before the header. Such rows are narrower than the table.
    filled = Counter(map(len, rows)).most_common(1)[0][0]
    least = max(2, 0.7 * min(width, filled))
    start = next((index for index, row in enumerate(rows) if len(row) >= least), 0)
    titles = [one_line(" ".join(row)) + "\n" for row in rows[:start]]
    return "\n".join([*titles, *_table(rows[start:])])


def _reader(text: str, delimiter: str, most: int | None = None) -> "islice[list[str]]":
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return islice(rows, most)


def _commonest_width(text: str, delimiter: str) -> tuple[int, int]:
    """The commonest number of columns above one, and how many rows have it."""
    rows = filter(_trimmed, _reader(text, delimiter, _SAMPLE_ROWS))
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if widths.total() < min(text.count("\n"), _SAMPLE_ROWS) / 8:
        return 1, 0  # The few delimiters are punctuation in a single column.
    return max(widths.items(), key=lambda pair: (pair[1], pair[0]), default=(1, 0))


def _trimmed(row: list[str]) -> list[str]:
    cells = [one_line(cell) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _table(rows: list[list[str]]) -> list[str]:
    if not rows:
        return []
    header, *body = rows
    width = max(map(len, rows))
    lines = [_line(header, width), _line(["---"] * width, width)]
    return [*lines, *(_line(row, len(header)) for row in body), ""]


def _line(cells: list[str], width: int) -> str:
    padded = [cell.replace("|", "\\|") for cell in cells] + [""] * (width - len(cells))
    return f"| {' | '.join(padded)} |"
