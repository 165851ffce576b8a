"""A file's pages, by its format. For the decoder's process, which imports only the library that it needs."""

import io
import re
from collections.abc import Iterator

from hearthd.documents.common import is_pdf, page_numbers
from hearthd.errors import HearthError
from hearthd.protocol.attachments import TIFF_STARTS, Page

_OFFICE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")
_HTML_START = re.compile(
    r"\W*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*<(!doctype html|html)", re.IGNORECASE | re.DOTALL
)
_HEADING = re.compile(r"(?m)^#{1,3} +(.+)")
_HEADING_CHARACTERS = 80


def pages_of(data: bytes, name: str) -> Iterator[Page]:
    """Goes by the bytes, since names are often wrong. Errors follow the file's name in a sentence."""
    if data.startswith(_OFFICE_STARTS):
        from hearthd.documents.office import to_markdown

        yield from _sections(to_markdown(data))
    elif is_pdf(data):
        from hearthd.documents import pdf

        yield from pdf.pages_of(data)
    elif data.startswith(TIFF_STARTS):
        from PIL import Image

        count = getattr(Image.open(io.BytesIO(data), formats=["TIFF"]), "n_frames", 1)
        yield from (Page("", number, scan=True) for number in page_numbers(count))
    elif _HTML_START.match((text := _text(data))[:2000]) or name.lower().endswith((".html", ".htm")):
        from hearthd.documents import html

        yield from _sections(html.to_markdown(text))
    else:
        yield from _sections(text) if name.lower().endswith(".md") else [Page(text)]


def _text(data: bytes) -> str:
    import chardet

    sample = data.replace(b"\x1b[", b"  ")  # A log's colour codes would make it look binary.
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    if not found["encoding"]:
        raise HearthError("is neither a document nor text. Save it as a PDF, a Word file or text")
    return data.decode(found["encoding"], errors="replace")


def _sections(markdown: str) -> Iterator[Page]:
    """A sheet's name and a slide's title are headings too. Joined, the sections are the text again."""
    starts = {0: ""} | {each.start(): each[1] for each in _HEADING.finditer(markdown)}
    for start, end in zip(starts, [*list(starts)[1:], len(markdown)], strict=True):
        yield Page(markdown[start:end], heading=starts[start].strip("*_ \r")[:_HEADING_CHARACTERS])
