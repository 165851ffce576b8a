"""Word, Excel, PowerPoint, OpenDocument, RTF and EPUB files. For the decoder's process.

anydoc reads a file's body. Each format's module first writes into the body what anydoc would pass over
there, such as ticks and comments, and gathers what lies outside it.
"""

import re
from collections.abc import Iterator

import anydoc

from hearthd import limits
from hearthd.documents.common import LOCKED, OLE_START, SWELLS, Extras, sections
from hearthd.documents.inner_pictures import pages_beside, take_pasted
from hearthd.documents.office_spans import with_spans_repeated
from hearthd.errors import HearthError
from hearthd.protocol.attachments import Page

_UNSUPPORTED = "is an archive, or in a format that hearthd cannot read. Save it as a PDF"
_SPAN = re.compile(rb"vMerge|mergeCell|row[sS]pan|rows-spanned")


def pages_of(data: bytes) -> Iterator[Page]:
    extras = Extras()
    try:
        if data.startswith(b"PK"):
            body = _read_zipped(data, extras)
        elif data.startswith(OLE_START):
            body = _read_binary(data, extras)
        else:
            from hearthd.documents import office_rtf

            body = _convert(office_rtf.prepare(data, extras), extras)
    except anydoc.EncryptedError:
        raise HearthError(LOCKED) from None
    except anydoc.ResourceLimitError as error:
        if error.limit in ("max_xml_nodes", "max_grid_slots"):
            raise HearthError("has too many cells or paragraphs. Send a part of it") from None
        raise HearthError(SWELLS) from None
    except anydoc.UnsupportedError:
        raise HearthError(_UNSUPPORTED) from None
    yield from sections(body)
    yield from pages_beside(body, extras)


def _read_zipped(data: bytes, extras: Extras) -> str:
    from hearthd.documents import office_excel, office_open_document, office_slides, office_word
    from hearthd.documents.office_package import Package
    from hearthd.documents.office_text import add_missing

    package = Package(data)
    match anydoc.format_from_bytes(data):
        case "docx":
            expected = office_word.prepare(package, extras)
        case "pptx":
            expected = office_slides.prepare(package, extras)
        case "xlsx":
            expected = office_excel.prepare(package, extras)
        case "odt" | "ods" | "odp":
            expected = office_open_document.prepare(package, extras)
        case "epub":
            from hearthd.documents import office_epub

            expected = office_epub.prepare(package, extras)
        case _:
            expected = []
    # Repeating spans parses the file again, which doubles the memory that a large sheet takes.
    has_spans = any(
        name.endswith("workbook.bin") or _SPAN.search(part) for name, part in package.parts.items()
    )
    prepared = package.zipped()
    body = anydoc.to_markdown_bytes(prepared)
    if has_spans and "|  |" in body:
        body = with_spans_repeated(body, anydoc.to_document(prepared))
    body = _tidied(body, extras)
    add_missing(expected, body, extras)
    return body


def _read_binary(data: bytes, extras: Extras) -> str:
    from hearthd.documents import office_binary, office_doc

    streams = office_binary.Streams(data)
    if streams.read("EncryptedPackage"):
        raise HearthError(LOCKED)
    body = _convert(data, extras)
    if streams.read("WordDocument"):
        return office_doc.complete(body, streams, extras, lambda marked: _convert(marked, Extras()))
    office_binary.gather(streams, extras)
    return body


def _convert(data: bytes, extras: Extras) -> str:
    """For a format that is not zipped, whose pictures only anydoc can find."""
    markdown = anydoc.to_markdown_bytes(data)
    if len(markdown) > limits.DOCUMENT_CHARACTERS:
        return markdown  # It will be refused for its length.
    document = anydoc.to_document(data)
    for asset in document.assets:
        if asset.media_type.startswith("image/"):
            extras.pictures.append(asset.data)
        else:
            extras.unread["embedded file"] += 1
    return _tidied(with_spans_repeated(markdown, document), extras)


def _tidied(markdown: str, extras: Extras) -> str:
    return take_pasted(re.sub(r'<a id="[^"]*"></a>\n*', "", markdown), extras).strip()
