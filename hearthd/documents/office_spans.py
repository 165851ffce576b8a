"""Repeats a cell that spans rows in each of them. Markdown has no spans, so those rows would lose it."""

import re
from collections.abc import Iterator

import anydoc

_TABLE = re.compile(r"(?m)(?:^\|.*\|$\n?)+")
_CELL_BORDER = re.compile(r"(?<!\\)\|")


def with_spans_repeated(markdown: str, document: anydoc.Document) -> str:
    tables = [block.table for block in document.blocks if block.table]
    grids = [grid for grid in (table.grid for table in tables) if any(_covered(grid))]

    def repeated(table: re.Match[str]) -> str:
        rows = [_CELL_BORDER.split(line)[1:-1] for line in table[0].rstrip("\n").split("\n")]
        # A table with no header of its own is given an empty one.
        for own_rows in (rows[:1] + rows[2:], rows[2:]):
            for index, grid in enumerate(grids):
                if _is_written_as(grid, own_rows):
                    _fill(own_rows, grids.pop(index))
                    return "".join(f"|{'|'.join(row)}|\n" for row in rows)
        return table[0]

    return _TABLE.sub(repeated, markdown) if grids else markdown


def _covered(grid: list[list[anydoc.CellSlot]]) -> Iterator[tuple[int, int, int]]:
    """Each slot below a spanning cell: its row, its column and that cell's row."""
    for row, slots in enumerate(grid):
        for column, slot in enumerate(slots):
            if slot.origin_row is not None and slot.origin_col == column:
                yield row, column, slot.origin_row


def _is_written_as(grid: list[list[anydoc.CellSlot]], rows: list[list[str]]) -> bool:
    """Whether these rows are that grid: they have its words, and are empty where it is covered."""
    if not rows or len(rows) > len(grid):
        return False
    for row, slots in enumerate(grid):
        cells = rows[row] if row < len(rows) else []
        for column, slot in enumerate(slots):
            written = cells[column].strip() if column < len(cells) else ""
            if slot.cell is None and written:
                return False
            if slot.cell and _first_word(slot.cell) not in written:
                return False
    return True


def _first_word(cell: anydoc.Cell) -> str:
    inlines = (inline for block in cell.blocks for inline in block.content or ())
    text = next((inline.text for inline in inlines if inline.kind == "text"), None)
    word = re.search(r"[^\W_]+", text or "")
    return word[0] if word else ""


def _fill(rows: list[list[str]], grid: list[list[anydoc.CellSlot]]) -> None:
    in_use = {index for index, cells in enumerate(rows) if "".join(cells).strip()}
    for row, column, origin_row in _covered(grid):
        if row in in_use and column < len(rows[row]):
            rows[row][column] = rows[origin_row][column]
