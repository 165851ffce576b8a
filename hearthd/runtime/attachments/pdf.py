"""What a PDF's page holds beside its text: a scan, or the answers on a form. For the decoder's child."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any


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
        boxes = (each.get_bounds() for each in page.get_objects([FPDF_PAGEOBJ_IMAGE]))
        covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
        return bool(covered > math.prod(page.get_size()) / 3)

    def render(self, index: int, pixels: int) -> Any:
        page = self._document[index]
        return page.render(math.sqrt(pixels / math.prod(page.get_size()))).to_pil()
