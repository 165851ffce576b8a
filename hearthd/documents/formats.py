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
    """Tells the format from the bytes, as names are often wrong. An error's words follow the file's name."""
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
    else:
        yield from _pages_of_text(_text(data), name)


def _pages_of_text(text: str, name: str) -> Iterator[Page]:
    if _HTML_START.match(text[:2000]) or name.lower().endswith((".html", ".htm")):
        from hearthd.documents import html

        yield from _sections(html.to_markdown(text))
    elif name.lower().endswith(".md"):
        yield from _sections(text)
    else:
        yield Page(text)


def _text(data: bytes) -> str:
    import chardet

    sample = data.replace(b"\x1b[", b"  ")  # A log's colour codes would make it look binary.
    detected = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    if not detected["encoding"]:
        raise HearthError("is neither a document nor text. Save it as a PDF, a Word file or text")
    return data.decode(detected["encoding"], errors="replace")


def _sections(markdown: str) -> Iterator[Page]:
    """A sheet's name and a slide's title are headings too. Joined, the sections are the text again."""
    headings = {0: ""} | {match.start(): match[1] for match in _HEADING.finditer(markdown)}
    starts = list(headings)
    ends = [*starts[1:], len(markdown)]
    for start, end in zip(starts, ends, strict=True):
        yield Page(markdown[start:end], heading=headings[start].strip("*_ \r")[:_HEADING_CHARACTERS])
