"""What a PDF's pages hold: text, scans, and what cannot be given. For the decoder's process."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw

from hearthd.documents.common import LOCKED, counted, one_line, page_numbers
from hearthd.documents.pdf_annotations import annotations_of
from hearthd.documents.pdf_geometry import bounds_on_page, turn_upright
from hearthd.documents.pdf_text import text_of
from hearthd.errors import HearthError
from hearthd.protocol.attachments import Page

if TYPE_CHECKING:
    from PIL.Image import Image

_STAMP_CHARACTERS = 200  # A scan may have this much text: a scanner's name, a fax's header.
_MARGIN = 0.12  # Of the page's height. Stamps of any length go there.
_LOGO_SHARE = 0.03  # Of the page's area.


def pages_of(data: bytes) -> Iterator[Page]:
    document = _open(data)
    for number in page_numbers(len(document)):
        yield _read(document, number)
    if document.count_attachments():
        yield Page("", unread=counted(document.count_attachments(), "attached file"))
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield Page("", unread="an XFA form, which only Adobe's programs show")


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


def _read(document: Any, number: int) -> Page:
    page = document[number - 1]
    textpage = turn_upright(page)
    annotations = annotations_of(page, textpage, document.formenv)
    found = text_of(page, textpage, annotations.answers)
    text = "\n".join(filter(None, [found.text, *annotations.comments]))
    pictures = [bounds_on_page(picture) for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    areas = [(right - left) * (top - bottom) for left, bottom, right, top in pictures]
    covered = sum(areas) / math.prod(page.get_size())
    is_scan = found.undecoded > len(found.text) / 4 or _is_scan(page, textpage, pictures, covered)
    unread = annotations.unread
    if found.undecoded and not is_scan:
        unread.append("words in an undecodable font")
    if covered > _LOGO_SHARE and not is_scan and not _has_text_layer(page):
        unread.append("pictures")
    page.close()
    comments = "\n".join(annotations.comments) if is_scan else ""
    return Page(text, number, scan=is_scan, comments=comments, unread="; ".join(dict.fromkeys(unread)))


def _is_scan(page: Any, textpage: Any, pictures: list[Any], covered: float) -> bool:
    """With no text, anything that is drawn counts, such as letters that were made into outlines."""
    printed = one_line(textpage.get_text_range())
    if not printed:
        return any(True for _ in page.get_objects())
    if len(printed) <= _STAMP_CHARACTERS:
        return covered > 1 / 3
    if covered <= 0.6:
        return False
    lefts, bottoms, rights, tops = zip(*pictures, strict=True)
    _, page_bottom, _, page_top = page.get_bbox()
    margin = _MARGIN * (page_top - page_bottom)
    bottom = max(min(bottoms), page_bottom + margin)
    top = min(max(tops), page_top - margin)
    over_pictures = textpage.get_text_bounded(min(lefts), bottom, max(rights), top)
    return len(one_line(over_pictures)) <= _STAMP_CHARACTERS


def _has_text_layer(page: Any) -> bool:
    """A scanner that recognizes a picture's words lays them over it, unseen."""
    modes = map(raw.FPDFTextObj_GetTextRenderMode, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    return raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes
