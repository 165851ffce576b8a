"""An Outlook .msg file as a mail. For the decoder's process."""

import io
from collections.abc import Iterator
from dataclasses import replace
from email.header import decode_header, make_header
from email.utils import format_datetime

import compressed_rtf
import olefile
from oxmsg import Message
from oxmsg.attachment import Attachment
from oxmsg.storage import Storage

from hearthd.documents.mail import Body, File, Mail, Part, Unread

# Property ids, from [MS-OXPROPS].
_RECIPIENT_TYPE = 0x0C15
_RTF_COMPRESSED = 0x1009
_DISPLAY_NAME = 0x3001
_SHORT_FILE_NAME = 0x3704
_CONTENT_ID = 0x3712
_RECIPIENT_HEADERS = {"To": 1, "Cc": 2, "Bcc": 3}
_EMBEDDED_MESSAGE = "__substg1.0_3701000D"
_PROPERTIES = "__properties_version1.0"
_OTHER_ITEMS = {
    "IPM.Appointment": "the appointment's time and place",
    "IPM.Schedule": "the meeting's time and place",
    "IPM.Contact": "the contact's details",
    "IPM.Task": "the task's dates",
}


def parse(data: bytes) -> Mail:
    return _mail(Storage.from_ole(olefile.OleFileIO(io.BytesIO(data))))


def _mail(storage: Storage) -> Mail:
    message = Message(storage)
    headers = {"From": _decoded(message.sender or "")}
    for header, kind in _RECIPIENT_HEADERS.items():
        headers[header] = ", ".join(
            f"{recipient.name} <{recipient.email_address}>"
            for recipient in message.recipients
            if recipient.properties.int_prop_value(_RECIPIENT_TYPE) == kind
        )
    headers["Date"] = format_datetime(message.sent_date) if message.sent_date else ""
    headers["Subject"] = message.subject
    parts = [*_body(message), *map(_attachment, storage.iter_attachment_storages())]
    # Strings of single bytes keep the zero that ends them.
    return Mail({name: value.replace("\0", "") for name, value in headers.items()}, parts)


def _decoded(header: str) -> str:
    return str(make_header(decode_header(header))) if header.isascii() else header


def _body(message: Message) -> Iterator[Part]:
    try:
        html = message.html_body
    except (UnicodeError, LookupError):
        html = None  # The plain body has the same words.
    rich_text = message.properties.binary_prop_value(_RTF_COMPRESSED)
    if html:
        yield Body(html, is_html=True)
    elif message.body:
        yield Body(message.body.rstrip("\0"))
    elif rich_text:
        yield File("message.rtf", compressed_rtf.decompress(rich_text))
    for prefix, phrase in _OTHER_ITEMS.items():
        if message.message_class.startswith(prefix):
            yield Unread(phrase)


def _attachment(storage: Storage) -> Part:
    attachment = Attachment(storage)
    text_of = attachment.properties.str_prop_value
    name = attachment.file_name or text_of(_SHORT_FILE_NAME) or text_of(_DISPLAY_NAME) or "unnamed"
    name = name.rstrip("\0")
    if attachment.file_bytes is not None:
        return File(name, attachment.file_bytes, is_inline=bool(text_of(_CONTENT_ID)))
    try:
        [embedded] = [inner for inner in storage.storages if inner.name == _EMBEDDED_MESSAGE]
        return _mail(_as_top_level(embedded))
    except Exception:
        return Unread(f"the attachment {name}")


def _as_top_level(embedded: Storage) -> Storage:
    """The header of an embedded message's properties is 8 bytes shorter than oxmsg expects."""
    streams = [
        replace(stream, bytes_=stream.bytes_[:24] + bytes(8) + stream.bytes_[24:])
        if stream.name == _PROPERTIES
        else stream
        for stream in embedded.streams
    ]
    return replace(embedded, streams=tuple(streams))
