"""Puts the lines that OCR has read in order: side by side in a row, and one column of prose after another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hearthd.documents.pdf_tables import Box, lay_out

_LETTERS_SHARE = 0.75  # Of a line's box, which has a margin.
_PROSE_ASPECT = 10  # A line that is this many times as wide as it is high has several words.
_COLUMN_LINES = 5


@dataclass(frozen=True)
class Line:
    text: str
    confidence: float
    corners: Any  # Clockwise from its top left, as an array of x and y.
    aspect: float  # Its width over its height.


def along_and_across(points: Any, direction: complex) -> tuple[Any, Any]:
    """The points' places on the upright page: from the left, and from the top."""
    turned = (points[:, 0] + 1j * points[:, 1]) / direction
    return turned.real, turned.imag


def lay_out_lines(lines: list[Line], direction: complex) -> str:
    if not lines:
        return ""
    blocks = _columns(_upright(lines, direction))
    return "\n\n".join(lay_out(_rows(block)) for block in blocks)


def _upright(lines: list[Line], direction: complex) -> list[Box]:
    """In a photo taken at an angle, the lines' slope changes down the page. That is taken out too."""
    places = np.array([along_and_across(line.corners, direction) for line in lines])
    xs = places[:, 0] - places[:, 0].mean()
    ys = places[:, 1]
    widths = (xs[:, 1] - xs[:, 0]).clip(min=1)
    middles = ys.mean(axis=1)
    is_long = np.array([line.aspect > 4 for line in lines])
    slopes = np.zeros(len(lines))
    if is_long.sum() >= _COLUMN_LINES:
        measured = (ys[:, 1] - ys[:, 0]) / widths
        slopes = np.polyval(np.polyfit(middles[is_long], measured[is_long], 1, w=widths[is_long]), middles)
    levels = middles - slopes * xs.mean(axis=1)
    boxes = []
    for line, x, width, level in zip(lines, xs, widths, levels, strict=True):
        height = width / line.aspect
        margin = height * (1 - _LETTERS_SHARE) / 2
        half = height / 2
        boxes.append(Box(x.min() + margin, x.max() - margin, -level - half, -level + half, line.text))
    return sorted(boxes, key=lambda box: -box.top - box.bottom)


def _columns(boxes: list[Box]) -> list[list[Box]]:
    """Splits the page, in reading order, where lines of prose stand on both sides of a gutter."""
    prose = [box for box in boxes if box.right - box.left > _PROSE_ASPECT * box.height]

    def flanking(gutter: float) -> int:
        left = [box for box in prose if box.right <= gutter]
        right = [box for box in prose if box.left > gutter]
        return min(len(left), len(right))

    gutter = max((box.left - box.height for box in prose), key=flanking, default=0.0)
    if flanking(gutter) < _COLUMN_LINES:
        return [boxes]
    bands: list[list[Box]] = [[]]  # A line that crosses the gutter, such as a heading, is a band of its own.
    for box in boxes:
        if box.left <= gutter < box.right:
            bands += [[box], []]
        else:
            bands[-1].append(box)
    blocks: list[list[Box]] = []
    for band in filter(None, bands):
        left = [box for box in band if box.right <= gutter]
        right = [box for box in band if box.left > gutter]
        if _is_prose(left, prose) and _is_prose(right, prose):
            blocks += [*_columns(left), *_columns(right), []]
        elif blocks:
            blocks[-1] = blocks[-1] + band
        else:
            blocks.append(band)
    return list(filter(None, blocks))


def _is_prose(column: list[Box], prose: list[Box]) -> bool:
    """A table's side has many short cells."""
    long_lines = sum(box in prose for box in column)
    return long_lines >= max(3, 0.7 * len(column))


def _rows(boxes: list[Box]) -> list[list[Box]]:
    """`boxes` come from the top down. Each joins the last row if it is level with its neighbour there."""
    rows: list[list[Box]] = []
    for box in boxes:
        neighbour = min(rows[-1], key=box.gap_to) if rows else None
        if neighbour and _is_beside(neighbour, box):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [_cells(sorted(row, key=lambda box: box.left)) for row in rows]


def _is_beside(one: Box, other: Box) -> bool:
    overlap = min(one.top, other.top) - max(one.bottom, other.bottom)
    return one.gap_to(other) > -other.height and overlap > min(one.height, other.height) / 2


def _cells(row: list[Box]) -> list[Box]:
    cells = [row[0]]
    for box in row[1:]:
        if cells[-1].gap_to(box) > box.height:
            cells.append(box._replace(apart=True))
        else:
            cells[-1] = cells[-1].joined(box, " ")
    return cells
