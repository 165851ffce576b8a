"""Finds the tables among a PDF page's lines, and writes them with their empty cells, as Markdown does."""

from dataclasses import dataclass
from typing import NamedTuple

_MARKER_CHARACTERS = 3  # A first column of only these is a list's bullets or numbers.
_BULLETS = ("•", "◦", "▪", "\uf0b7")


class Box(NamedTuple):
    """Some text, and where it is. Heights grow upwards."""

    left: float
    right: float
    bottom: float
    top: float
    text: str = ""
    apart: bool = False  # A wide gap comes before it.

    @property
    def height(self) -> float:
        return max(self.top - self.bottom, 0.01)

    def gap_to(self, other: "Box") -> float:
        """Sideways. It is negative where they overlap."""
        return max(other.left - self.right, self.left - other.right)

    def is_level_with(self, other: "Box") -> bool:
        return min(self.top, other.top) - max(self.bottom, other.bottom) > min(self.height, other.height) / 3

    def runs_on_to(self, other: "Box", within: float = 1.0) -> bool:
        return self.is_level_with(other) and -0.3 < (other.left - self.right) / self.height < within

    def joined(self, other: "Box", space: str) -> "Box":
        sides = min(self.left, other.left), max(self.right, other.right)
        ends = min(self.bottom, other.bottom), max(self.top, other.top)
        return Box(*sides, *ends, self.text + space + other.text, self.apart)


@dataclass
class _Column:
    box: Box
    cells: dict[int, Box]  # By line.


def lay_out(lines: list[list[Box]]) -> str:
    """A table's row comes as one line of several cells. Columns of prose come one after the other."""
    texts: list[str] = []
    start = 0
    while start < len(lines):
        end, columns = _table_at(lines, start)
        is_table = sum(len(line) > 1 for line in lines[start:end]) > 1
        if (
            is_table
            and any(cell.apart for line in lines[start:end] for cell in line)
            and not _is_list(columns)
        ):
            texts += ["", *(f"| {' | '.join(row)} |" for row in _rows(columns, range(start, end))), ""]
        else:
            end = start + 1
            above, first = lines[start - 1][-1], lines[start][0]
            texts += [""] * (above.bottom - first.top > first.height / 2 and texts[-1:] != [""])
            texts.append(" ".join(cell.text for cell in lines[start]))
        start = end
    return "\n".join(texts).strip("\n")


def _table_at(lines: list[list[Box]], start: int) -> tuple[int, list[_Column]]:
    """Where it ends, and its columns. It goes on until a line is far below, or would join two columns."""
    columns: list[_Column] = []
    found, bottom = (start + 1, columns), lines[start][0].bottom
    for number in range(start, len(lines) if len(lines[start]) > 1 else start):
        first = lines[number][0]
        reach = 3 if len(lines[number]) > 1 else 5  # A lone cell may be centred in a tall row.
        if bottom - first.top > reach * first.height or first.bottom > lines[start][0].top + 3 * first.height:
            break
        if first.text.startswith(_BULLETS):
            break
        if not (columns := _with_line(columns, number, lines[number])):
            break
        bottom = min(bottom, first.bottom)
        if len(lines[number]) > 1 or number not in columns[0].cells:  # Otherwise it may be prose again.
            found = number + 1, columns
    return found


def _with_line(columns: list[_Column], number: int, line: list[Box]) -> list[_Column]:
    """Nothing, if a line would then have two cells in one column."""
    for cell in line:
        joined = _Column(cell._replace(text=""), {number: cell})
        for column in [each for each in columns if each.box.gap_to(cell) < 0]:
            if column.cells.keys() & joined.cells.keys():
                return []
            joined = _Column(joined.box.joined(column.box, ""), joined.cells | column.cells)
        columns = [*(each for each in columns if each.box.gap_to(cell) >= 0), joined]
    return sorted(columns, key=lambda column: column.box.left)


def _is_list(columns: list[_Column]) -> bool:
    first, *others = columns
    short = all(len(cell.text) <= _MARKER_CHARACTERS for cell in first.cells.values())
    return short and len(others) == 1


def _under_headings(columns: list[_Column], top: int) -> list[_Column]:
    """Short cells may lie wholly beside their centred heading."""
    kept = [each for each in columns if top in each.cells or each is columns[0]]
    for column in [each for each in columns[1:] if top not in each.cells]:
        nearest = min(kept, key=lambda each: each.box.gap_to(column.box))
        if nearest.cells.keys() & column.cells.keys():
            kept.append(column)
        else:
            nearest.cells |= column.cells
    return sorted(kept, key=lambda column: column.box.left)


def _rows(columns: list[_Column], lines: range) -> list[list[str]]:
    """A cell that wraps breaks its row into several lines, which are put together again."""
    columns = _under_headings(columns, lines[0])
    rows: list[list[str]] = []
    last, bottom = len(columns), 0.0
    for number in lines:
        cells = {at: column.cells[number] for at, column in enumerate(columns) if number in column.cells}
        first = cells[at := min(cells)]
        wraps = 0 < at == last < len(columns) - 1 and bottom - first.top < first.height / 4
        if not (wraps or (at >= last and first.top > bottom + first.height / 2)):
            rows.append([""] * len(columns))
            bottom = first.bottom
        for at, cell in cells.items():
            rows[-1][at] = f"{rows[-1][at]} {cell.text}".lstrip()
        last, bottom = max(cells), min(bottom, first.bottom)
    return rows
