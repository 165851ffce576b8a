"""A file's pages, by its format. For the decoder's process, which imports only the library that it needs."""

import io
import re
from collections.abc import Iterator

from hearthd.documents.common import OLE_START, Extras, is_pdf, page_numbers, sections
from hearthd.documents.inner_pictures import pages_beside, take_pasted
from hearthd.errors import HearthError
from hearthd.protocol.attachments import TIFF_STARTS, Page

_OFFICE_STARTS = (b"PK\x03\x04", OLE_START, b"{\\rtf")
_PICTURE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|....ftyp(hei|hev|mif|msf|avi)", re.DOTALL
)
_HTML_START = re.compile(
    r"\W*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*<(!doctype html|html)", re.IGNORECASE | re.DOTALL
)
_CARDS_START = re.compile(r"\W*BEGIN:(VCARD|VCALENDAR)\s", re.IGNORECASE)
# A memo may start with "From:" too, so one of the headers must be of a kind that only programs write.
_MAIL_START = re.compile(
    rb"(\xef\xbb\xbf)?(From .*\n)?([\w-]+:.*\n([ \t].*\n)*)*?"
    rb"(MIME-Version: *1|Message-ID:\s*<|Received: (from|by) |Content-Type: *(text|multipart)/)",
    re.IGNORECASE,
)
_HEADER_START = re.compile(rb"From |[\w-]+:")


def pages_of(data: bytes, name: str) -> Iterator[Page]:
    """Tells the format from the bytes, as names are often wrong. An error's words follow the file's name."""
    if data.startswith(OLE_START) and _is_outlook_message(data):
        from hearthd.documents import mail, outlook

        yield from mail.pages_of([outlook.parse(data)], pages_of)
    elif data.startswith(_OFFICE_STARTS):
        from hearthd.documents import office

        yield from office.pages_of(data)
    elif _is_mail(data, name):
        from hearthd.documents import mail

        yield from mail.pages_of(mail.parse(data), pages_of)
    elif is_pdf(data):
        from hearthd.documents import pdf

        yield from pdf.pages_of(data)
    elif data.startswith(TIFF_STARTS):
        from PIL import Image

        count = getattr(Image.open(io.BytesIO(data), formats=["TIFF"]), "n_frames", 1)
        yield from (Page("", number, scan=True) for number in page_numbers(count))
    elif _PICTURE_START.match(data):
        yield Page("", scan=True)
    else:
        yield from _pages_of_text(_text(data), name.lower())


def _is_outlook_message(data: bytes) -> bool:
    import olefile

    return bool(olefile.OleFileIO(io.BytesIO(data)).exists("__properties_version1.0"))


def _is_mail(data: bytes, name: str) -> bool:
    start = _HEADER_START if name.lower().endswith((".eml", ".mbox")) else _MAIL_START
    return bool(start.match(data[:20_000]))


def _pages_of_text(text: str, name: str) -> Iterator[Page]:
    extras = Extras()
    if _CARDS_START.match(text[:100]):
        from hearthd.documents import cards

        yield from cards.pages_of(text, extras)
    elif name.endswith(".eml") and _is_mail(text.encode(), name):
        yield from pages_of(text.encode(), name)  # It was saved as UTF-16.
    elif _HTML_START.match(text[:2000]) or name.endswith((".html", ".htm")):
        from hearthd.documents import html

        text = html.to_markdown(text, extras)
        yield from sections(text)
    elif name.endswith((".csv", ".tsv")):
        from hearthd.documents import delimited

        yield Page(delimited.to_markdown(text))
    else:
        text = take_pasted(text, extras)
        yield from sections(text) if name.endswith(".md") else [Page(text)]
    yield from pages_beside(text, extras)


def _text(data: bytes) -> str:
    import chardet

    sample = data.replace(b"\x1b[", b"  ")  # A log's colour codes would make it look binary.
    detected = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    if not detected["encoding"]:
        raise HearthError("is neither a document nor text. Save it as a PDF, a Word file or text")
    return data.decode(detected["encoding"], errors="replace")
