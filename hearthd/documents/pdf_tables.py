"""Finds the tables among a PDF page's lines, and writes them with their empty cells, as Markdown does."""

from dataclasses import dataclass
from typing import NamedTuple

_MARKER_CHARACTERS = 3  # A first column of cells this short holds a list's bullets or numbers.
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
        """The horizontal gap, which is negative where the boxes overlap."""
        return max(other.left - self.right, self.left - other.right)

    def is_level_with(self, other: "Box") -> bool:
        overlap = min(self.top, other.top) - max(self.bottom, other.bottom)
        return overlap > min(self.height, other.height) / 3

    def runs_on_to(self, other: "Box", within: float = 1.0) -> bool:
        return self.is_level_with(other) and -0.3 < (other.left - self.right) / self.height < within

    def joined(self, other: "Box", space: str) -> "Box":
        return Box(
            left=min(self.left, other.left),
            right=max(self.right, other.right),
            bottom=min(self.bottom, other.bottom),
            top=max(self.top, other.top),
            text=self.text + space + other.text,
            apart=self.apart,
        )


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
        has_rows = sum(len(line) > 1 for line in lines[start:end]) > 1
        has_wide_gap = any(cell.apart for line in lines[start:end] for cell in line)
        if has_rows and has_wide_gap and not _is_list(columns):
            texts += ["", *(f"| {' | '.join(row)} |" for row in _rows(columns, range(start, end))), ""]
        else:
            end = start + 1
            above = lines[start - 1][-1]
            first = lines[start][0]
            starts_paragraph = above.bottom - first.top > first.height / 2
            if starts_paragraph and texts[-1:] != [""]:
                texts.append("")
            texts.append(" ".join(cell.text for cell in lines[start]))
        start = end
    return "\n".join(texts).strip("\n")


def _table_at(lines: list[list[Box]], start: int) -> tuple[int, list[_Column]]:
    """The table's end and its columns. It goes on until a line is far below, or would join two columns."""
    columns: list[_Column] = []
    table = (start + 1, columns)
    if len(lines[start]) <= 1 or _is_prose_above(lines[start], lines[start + 1 : start + 2]):
        return table
    bottom = lines[start][0].bottom
    for number in range(start, len(lines)):
        first = lines[number][0]
        reach = 3 if len(lines[number]) > 1 else 5  # A lone cell may be centred in a tall row.
        if bottom - first.top > reach * first.height or first.bottom > lines[start][0].top + 3 * first.height:
            break
        if first.text.startswith(_BULLETS):
            break
        columns = _with_line(columns, number, lines[number])
        if not columns:
            break
        bottom = min(bottom, first.bottom)
        if len(lines[number]) > 1 or number not in columns[0].cells:  # Otherwise it may be prose again.
            table = (number + 1, columns)
    return table


def _is_prose_above(line: list[Box], following: list[list[Box]]) -> bool:
    """Words that were drawn apart look like cells. But they lie close, and over none of the next line's."""
    below = [cell for row in following for cell in row]
    aligned = sum(any(cell.gap_to(other) < 0 for other in below) for cell in line)
    return not any(cell.apart for cell in line) and 2 * aligned < len(line)


def _with_line(columns: list[_Column], number: int, line: list[Box]) -> list[_Column]:
    """The columns with that line added. Empty if a line would then have two cells in one column."""
    for cell in line:
        joined = _Column(cell._replace(text=""), {number: cell})
        overlapping = [column for column in columns if column.box.gap_to(cell) < 0]
        for column in overlapping:
            if column.cells.keys() & joined.cells.keys():
                return []
            joined = _Column(joined.box.joined(column.box, ""), joined.cells | column.cells)
        columns = [column for column in columns if column.box.gap_to(cell) >= 0]
        columns.append(joined)
    return sorted(columns, key=lambda column: column.box.left)


def _is_list(columns: list[_Column]) -> bool:
    first, *others = columns
    short = all(len(cell.text) <= _MARKER_CHARACTERS for cell in first.cells.values())
    return short and len(others) == 1


def _under_headings(columns: list[_Column], top: int) -> list[_Column]:
    """Merges a column with no heading into the nearest: short cells may lie beside their centred heading."""
    kept = [column for column in columns if top in column.cells or column is columns[0]]
    headless = [column for column in columns[1:] if top not in column.cells]
    for column in headless:
        nearest = min(kept, key=lambda other: other.box.gap_to(column.box))
        if nearest.cells.keys() & column.cells.keys():
            kept.append(column)
        else:
            nearest.cells |= column.cells
    return sorted(kept, key=lambda column: column.box.left)


def _rows(columns: list[_Column], lines: range) -> list[list[str]]:
    """A cell that wraps breaks its row into several lines, which are put together again."""
    columns = _under_headings(columns, lines[0])
    rows: list[list[str]] = []
    last_column = len(columns)  # Where the line before ended.
    bottom = 0.0
    for number in lines:
        cells = {
            index: column.cells[number] for index, column in enumerate(columns) if number in column.cells
        }
        first_column = min(cells)
        first = cells[first_column]
        in_same_inner_column = 0 < first_column == last_column < len(columns) - 1
        wraps = in_same_inner_column and bottom - first.top < first.height / 4
        is_beside = first_column >= last_column and first.top > bottom + first.height / 2
        if not (wraps or is_beside):
            rows.append([""] * len(columns))
            bottom = first.bottom
        for index, cell in cells.items():
            rows[-1][index] = f"{rows[-1][index]} {cell.text}".lstrip()
        last_column = max(cells)
        bottom = min(bottom, first.bottom)
    return rows
