"""A mail's headers, body and attachments as pages. For the decoder's process."""

import email
import email.policy
import mimetypes
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from email.message import EmailMessage

from bs4 import UnicodeDammit

from hearthd import limits
from hearthd.documents import html
from hearthd.documents.common import HEADING_CHARACTERS, LOCKED, Extras, one_line
from hearthd.documents.inner_pictures import ICON_PIXELS, LOGO_PIXELS, pages_beside, pixels_in
from hearthd.errors import HearthError
from hearthd.protocol.attachments import Page, Scan

Reader = Callable[[bytes, str], Iterator[Page]]

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_SIGNATURES = ("pgp-signature", "pkcs7-signature", "x-pkcs7-signature")
_BANNER_PIXELS = 600 * 400  # A picture in a mail's body that is no larger belongs to its design.
_MAILBOX_SEPARATOR = re.compile(rb"(?m)^From \S+ +\w{3} \w{3} .*\d{4}.*\n")


@dataclass(frozen=True)
class Body:
    text: str
    is_html: bool = False


@dataclass(frozen=True)
class File:
    name: str
    data: bytes = field(repr=False)
    is_inline: bool = False


@dataclass(frozen=True)
class Unread:
    phrase: str


@dataclass(frozen=True)
class Mail:
    headers: dict[str, str]
    parts: list["Part"]


Part = Body | File | Unread | Mail


def parse(data: bytes) -> Iterator[Mail]:
    """The one mail of an .eml file, or each of a mailbox."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    sources = _MAILBOX_SEPARATOR.split(data) if data.startswith(b"From ") else [data]
    for source in filter(None, sources):
        yield _mail(email.message_from_bytes(source, policy=email.policy.default))


def pages_of(mails: Iterable[Mail], read: Reader) -> Iterator[Page]:
    """`read` gives the pages of an attachment."""
    room = limits.DOCUMENT_CHARACTERS // 2  # For attachments. The rest is kept for the mails' own text.
    for mail in mails:
        for part in _flattened(mail):
            if isinstance(part, Page):
                yield part
                continue
            pages = _pages_of_file(part, read, room)
            room -= sum(len(page.text) for page in pages)
            yield from pages


def _mail(message: EmailMessage) -> Mail:
    headers = {name: _header(message, name) for name in _HEADERS}
    return Mail(headers, list(_parts(message)))


def _header(message: EmailMessage, name: str) -> str:
    """As plain text, since the parsers of addresses and dates drop what breaks the standard."""
    values = [value for key, value in message.raw_items() if key.lower() == name.lower()]
    return ", ".join(email.policy.default.header_fetch_parse("Subject", value) for value in values)


def _parts(part: EmailMessage) -> Iterator[Part]:
    kind = part.get_content_type()
    payload = part.get_payload() if part.is_multipart() else []
    children = [child for child in payload if isinstance(child, EmailMessage)]
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        yield Unread("the encrypted or sealed message")
    elif kind == "multipart/alternative" and children:
        yield from _best_alternative([list(_parts(child)) for child in children])
    elif kind == "message/delivery-status":
        yield Body("\n".join(f"{name}: {value}" for child in children for name, value in child.items()))
    elif part.get_content_maintype() == "message":
        yield from map(_mail, children)
    elif children:
        for child in children:
            yield from _parts(child)
    elif part.get_content_subtype() not in _SIGNATURES:
        yield _leaf(part)


def _best_alternative(alternatives: list[list[Part]]) -> Iterator[Part]:
    """A mail program shows the last body. An invitation or a file may be filed among the others."""
    with_text = (
        parts
        for parts in reversed(alternatives)
        if any(isinstance(part, Body) and part.text.strip() for part in parts)
    )
    shown = next(with_text, None)
    for parts in alternatives:
        yield from (part for part in parts if parts is shown or not isinstance(part, Body))


def _leaf(part: EmailMessage) -> Body | File:
    kind = part.get_content_type()
    payload = part.get_payload(decode=True)
    data = payload if isinstance(payload, bytes) else b""
    name = part.get_filename()
    is_text = kind in ("text/plain", "text/html") or kind.startswith("multipart/")
    if is_text and not name and not part.is_attachment():
        is_html = kind == "text/html"
        declared = [charset for charset in [part.get_content_charset()] if charset]
        return Body(UnicodeDammit(data, declared, is_html=is_html).unicode_markup or "", is_html)
    is_inline = not part.is_attachment() and ("Content-ID" in part or "Content-Location" in part)
    return File(name or "unnamed" + (mimetypes.guess_extension(kind) or ""), data, is_inline)


def _flattened(mail: Mail) -> Iterator[Page | File]:
    """The mail's own pages and its files, in order, with those of the mails that it forwards."""
    heading = one_line(mail.headers.get("Subject", ""))[:HEADING_CHARACTERS]
    # The headers go with the first body, so that its passage says who wrote it and when.
    lead = "".join(f"{name}: {one_line(value)}\n" for name, value in mail.headers.items() if value.strip())
    extras = Extras()
    bodies = [part for part in mail.parts if isinstance(part, Body)]
    texts = [html.to_markdown(body.text, extras) if body.is_html else body.text for body in bodies]
    text = "\n\n".join(each.replace("\r\n", "\n").strip() for each in texts)
    yield Page(f"{lead}\n{text}".strip() + "\n\n", heading=heading)
    yield from pages_beside(text, extras)
    for part in mail.parts:
        if isinstance(part, Mail):
            yield from _flattened(part)
        elif isinstance(part, Unread):
            yield Page("", heading=heading, unread=part.phrase)
        elif isinstance(part, File):
            yield part


def _pages_of_file(file: File, read: Reader, room: int) -> list[Page]:
    """An attachment that cannot be read is named, and the rest of the mail is still given."""
    name = one_line(file.name)[:HEADING_CHARACTERS]
    if file.data.startswith(b"-----BEGIN PGP MESSAGE"):
        return [Page("", unread=f"the encrypted attachment {name}")]
    try:
        pages = list(read(file.data, file.name))
    except Exception as error:
        is_locked = isinstance(error, HearthError) and error.message == LOCKED
        return [Page("", unread=f"the {'locked ' if is_locked else ''}attachment {name}")]
    if sum(len(page.text) for page in pages) > room:
        return [Page("", unread=f"the long attachment {name}")]
    if pages == [Page("", scan=True)]:
        return _pages_of_picture(file, name)
    pages = [_within(page, file, name) for page in pages]
    if not pages or pages[0].scan:  # OCR replaces a scan's text.
        return [_label(name), *pages]
    first = pages[0]
    return [replace(first, text=f"Attachment: {name}\n\n{first.text}"), *pages[1:]]


def _label(name: str) -> Page:
    return Page(f"Attachment: {name}\n\n", heading=name)


def _pages_of_picture(file: File, name: str) -> list[Page]:
    pixels = pixels_in(file.data)
    if pixels and pixels > (_BANNER_PIXELS if file.is_inline else LOGO_PIXELS):
        return [_label(name), Page("", heading=name, scan=True, inner=Scan(file.data))]
    if pixels and pixels <= ICON_PIXELS:
        return []
    return [Page("", unread=f"the picture {name}")]


def _within(page: Page, file: File, name: str) -> Page:
    """An attachment's page as a page of the mail, which has no page numbers of its own."""
    place = f"page {page.number}" if page.number else page.heading
    return Page(
        text=page.text.strip("\n") + "\n\n" if page.text else "",
        heading=f"{name}, {place}" if place else name,
        scan=page.scan,
        comments=page.comments,
        inner=page.inner or (Scan(file.data, page.number) if page.scan else None),
        unread=f"{page.unread} in {name}" if page.unread else "",
    )
