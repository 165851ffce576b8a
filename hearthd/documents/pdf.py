"""What a PDF's pages hold: text, scans, and the answers on a form. For the decoder's process."""

import ctypes
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw

from hearthd.documents.common import LOCKED, page_numbers
from hearthd.documents.pdf_text import text_of
from hearthd.errors import HearthError
from hearthd.protocol.attachments import Page

if TYPE_CHECKING:
    from PIL.Image import Image

_STAMP_CHARACTERS = 200  # A scan may have this much text: a scanner's name, a fax's header.


def pages_of(data: bytes) -> Iterator[Page]:
    document = _open(data)
    for number in page_numbers(len(document)):
        page = document[number - 1]
        text = "\n".join(filter(None, [text_of(page.get_textpage()), *_filled_in(page, document.formenv)]))
        has_little_text = len(" ".join(text.split())) <= _STAMP_CHARACTERS
        yield Page(text, number, scan=has_little_text and _is_scan(page, text))
        page.close()


def render(data: bytes, number: int, pixels: int) -> "Image":
    """Draws the whole page. Scanners store it as strips, as layers or turned, so its pictures will not do."""
    page = _open(data)[number - 1]
    image: Image = page.render(math.sqrt(pixels / math.prod(page.get_size()))).to_pil()
    return image


def _open(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise HearthError(LOCKED) from None
        raise
    document.init_forms()
    return document


def _filled_in(page: Any, form: Any) -> Iterator[str]:
    """The values of the page's form fields, and text that was typed onto the page."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(note)
        note_value = partial(raw.FPDFAnnot_GetStringValue, note)
        if kind == raw.FPDF_ANNOT_FREETEXT:
            yield _string(note_value, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and _string(note_value, b"AS") != "Off":
            if form:
                value = _string(raw.FPDFAnnot_GetFormFieldValue, form, note)
                label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, note)
                name = _string(raw.FPDFAnnot_GetFormFieldName, form, note)
            else:  # Without a form, only a field that is its own widget can be read.
                value = _string(note_value, b"V")
                label = _string(note_value, b"TU")
                name = _string(note_value, b"T")
            yield f"{label or name}: {value}" if value else ""
        raw.FPDFPage_CloseAnnot(note)


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")


def _is_scan(page: Any, text: str) -> bool:
    """With no text, anything that is drawn counts, such as letters that were made into outlines."""
    if not text:
        return any(True for _ in page.get_objects())
    boxes = map(_bounds_on_page, page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(covered > math.prod(page.get_size()) / 3)


def _bounds_on_page(drawn: Any) -> Any:
    """A scan that was fitted to the paper lies in a form, which has coordinates of its own."""
    bounds = drawn.get_bounds()
    while drawn := drawn.container:
        bounds = drawn.get_matrix().on_rect(*bounds)
    return bounds
