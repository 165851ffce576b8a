"""Where things are on a PDF page when its text is upright: boxes, pictures and a table's rules."""

import ctypes
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

from hearthd.documents.pdf_tables import Box

Bounds = tuple[float, float, float, float]  # Left, bottom, right and top, as PDFium has them.

_MOST_PATHS = 3000  # A page with more is a drawing, and tracing them all would be slow.
_MOST_SEGMENTS = 400
_RULE_WIDTH = 3  # In points.
_RULE_HEIGHT = 5


def turn_upright(page: Any) -> Any:
    """Turns the page so that most of its text is level, as PDFium orders text as the page is shown.

    Returns its text page. The file's own rotation says how to show the paper, and not how the text runs.
    """
    page.set_rotation(0)
    textpage = page.get_textpage()
    count = textpage.count_chars()
    samples = [
        index for index in range(0, count, count // 50 + 1) if not raw.FPDFText_IsGenerated(textpage, index)
    ]
    angles = (math.degrees(raw.FPDFText_GetCharAngle(textpage, index)) for index in samples)
    turns = Counter(-round(angle / 90) % 4 * 90 for angle in angles)
    rotation = max(turns, key=turns.__getitem__, default=0)
    if not rotation:
        return textpage
    textpage.close()
    page.set_rotation(rotation)
    return page.get_textpage()


def upright(left: float, bottom: float, right: float, top: float, rotation: int) -> Box:
    """A rectangle of the page, after the page is turned clockwise by that many degrees."""
    box = Box(left, right, bottom, top)
    for _ in range(rotation // 90):
        box = Box(left=box.bottom, right=box.top, bottom=-box.right, top=-box.left)
    return box


def bounds_on_page(drawn: Any, bounds: Bounds | None = None) -> Bounds:
    """A scan that was fitted to the paper lies in a form, which has coordinates of its own."""
    placed: Bounds = bounds or drawn.get_bounds()
    while drawn := drawn.container:
        placed = drawn.get_matrix().on_rect(*placed)
    return placed


class Rules:
    """The page's vertical lines. They part a table's columns however close the words are."""

    def __init__(self, page: Any) -> None:
        rotation = page.get_rotation()
        paths = islice(page.get_objects([raw.FPDF_PAGEOBJ_PATH]), _MOST_PATHS)
        boxes = (upright(*bounds_on_page(path, line), rotation) for path in paths for line in _lines(path))
        rules = [box for box in boxes if box.right - box.left < _RULE_WIDTH and box.height > _RULE_HEIGHT]
        self._rules = sorted(rules, key=_centre)
        self._centres = [_centre(rule) for rule in self._rules]

    def between(self, left: float, right: float, level: Box) -> list[float]:
        """Where the rules are that cross the middle of that box's line, from left to right."""
        middle = (level.bottom + level.top) / 2
        rules = self._rules[bisect_left(self._centres, left) : bisect_right(self._centres, right)]
        return [_centre(rule) for rule in rules if rule.bottom < middle < rule.top]

    def widened(self, cells: list[Box]) -> list[Box]:
        """Each cell out to its rules, so that an amount on the right lies under a heading on the left."""
        widened: list[Box] = []
        for cell in cells:
            before = self.between(-math.inf, cell.left + 1, cell)
            after = self.between(cell.right - 1, math.inf, cell)
            if not before or not after:
                return cells
            wide = cell._replace(left=before[-1] + 1, right=after[0] - 1)
            if widened and widened[-1].gap_to(wide) < 0 and not cell.apart:
                widened[-1] = widened[-1].joined(wide, " ")
            else:
                widened.append(wide)
        is_grid = len(widened) > 1 and all(one.gap_to(other) > 0 for one, other in pairwise(widened))
        return list(map(self._in_first_column, widened)) if is_grid else cells

    def _in_first_column(self, cell: Box) -> Box:
        """Markdown has no spans, so a cell ends at the first rule that a nearby row has within it."""
        first = bisect_left(self._centres, cell.left + _RULE_WIDTH)
        last = bisect_right(self._centres, cell.right - _RULE_WIDTH)
        reach = 3 * cell.height
        for rule in self._rules[first:last]:
            if rule.bottom < cell.top + reach and rule.top > cell.bottom - reach:
                return cell._replace(right=_centre(rule) - 1)
        return cell


def _centre(box: Box) -> float:
    return (box.left + box.right) / 2


def _lines(path: Any) -> Iterator[Bounds]:
    """The bounds of each straight line that the path strokes, or else of the whole path."""
    is_stroked = ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, ctypes.c_int(), is_stroked)
    count = raw.FPDFPath_CountSegments(path)
    if not is_stroked.value or count > _MOST_SEGMENTS:
        yield path.get_bounds()
        return
    matrix = path.get_matrix()
    x = ctypes.c_float()
    y = ctypes.c_float()
    previous = (0.0, 0.0)
    for index in range(count):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        if raw.FPDFPathSegment_GetType(segment) == raw.FPDF_SEGMENT_LINETO:
            yield matrix.on_rect(*previous, x.value, y.value)
        previous = (x.value, y.value)
