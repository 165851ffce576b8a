"""What a PDF's page holds: its text, a scan, or the answers on a form. For the decoder's child."""

import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

_LIGATURE = re.compile("[\ufb00-\ufb06]")
_AMOUNT_CELL = re.compile(r"\S {3,}[^\w\s]{0,2}\d[\d.,']*( ?\S{1,3})?( {3}|$)")


def text_of(page: Any, *, tables: bool) -> str:
    """Of a pypdf page. In a table, only its column says what an amount means, so that keeps its layout."""
    text: str = page.extract_text()
    if tables:
        with suppress(Exception):  # The layout mode fails on more files than the plain one.
            laid_out = page.extract_text(extraction_mode="layout", layout_mode_space_vertically=False)
            lines = laid_out.splitlines()
            rows = sum(bool(_AMOUNT_CELL.search(line)) for line in lines)
            # It would mix up columns of prose, and it splits or drops words in some fonts.
            if rows >= max(2, len(lines) / 4) and sorted(laid_out.split()) == sorted(text.split()):
                text = laid_out
    return (
        _LIGATURE.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), text).lstrip("\n").rstrip()
    )


def filled_in(page: Any) -> Iterator[str]:
    """The values of a pypdf page's form fields, and text that was typed onto it."""
    for reference in page.annotations or ():
        note = reference.get_object()
        if not isinstance(note, dict):
            continue
        field = note if "/T" in note else note.get("/Parent", note).get_object()
        if note.get("/Subtype") == "/FreeText" and "/Contents" in note:
            yield str(note["/Contents"])
        elif note.get("/Subtype") == "/Widget" and "/V" in field and note.get("/AS") != "/Off":
            value = field["/V"]
            if text := ", ".join(
                each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
            ):
                yield f"{field.get('/TU', field.get('/T', ''))}: {text.removeprefix('/')}"


class Drawings:
    """Pages as they look.

    Scanners store one as strips, layers or turned, so its pictures alone will not do.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data

    @cached_property
    def _document(self) -> Any:
        import pypdfium2  # type: ignore[import-untyped]

        return pypdfium2.PdfDocument(self._data)

    def is_scan(self, index: int, *, has_text: bool) -> bool:
        """With no text, anything that is drawn counts, such as letters that were made into outlines."""
        from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE  # type: ignore[import-untyped]

        page = self._document[index]
        if not has_text:
            return any(True for _ in page.get_objects())
        boxes = map(_bounds_on_page, page.get_objects([FPDF_PAGEOBJ_IMAGE]))
        covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
        return bool(covered > math.prod(page.get_size()) / 3)

    def render(self, index: int, pixels: int) -> Any:
        page = self._document[index]
        return page.render(math.sqrt(pixels / math.prod(page.get_size()))).to_pil()


def _bounds_on_page(drawn: Any) -> Any:
    """A scan that was fitted to the paper lies in a form, which has coordinates of its own."""
    bounds = drawn.get_bounds()
    while drawn := drawn.container:
        bounds = drawn.get_matrix().on_rect(*bounds)
    return bounds
