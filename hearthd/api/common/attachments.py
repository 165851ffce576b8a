"""Pictures and documents as the dialects send them. They are decoded later, away from this process."""

import binascii
from urllib.parse import unquote_to_bytes

from hearthd import limits
from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.protocol.attachments import TIFF_STARTS, Attachment, unreadable

_PICTURE_NAMES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".heic", ".heif", ".avif", ".bmp")
_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")  # Apps label files wrongly, or not at all.
_DOCUMENT_STARTS = (b"%PDF-", *TIFF_STARTS)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_attachment(data: str, *, picture: bool = False, name: str = "", media_type: str = "") -> Attachment:
    """`data` is base64, bare or in a data: URL."""
    head = "base64"
    encoded = data.lstrip()
    if encoded[:5].lower() == "data:":
        head, _, encoded = encoded[5:].partition(",")
    elif not encoded or ":" in encoded[:16]:
        return unreadable(
            "hearthd does not fetch addresses or stored files. Send the file's own data, as base64."
        )
    try:
        raw = unquote_to_bytes(encoded) if "%" in encoded else encoded.encode()
        if "base64" in head.lower():
            raw = binascii.a2b_base64(raw.translate(_URL_SAFE) + b"==")
    except ValueError:
        return unreadable("A file's base64 is damaged. Encode it again.")
    return checked_attachment(raw, picture=picture, name=name, media_type=media_type or head)


def uploaded(request: Request) -> tuple[str, Attachment]:
    """For the page's routes, whose body is the file itself. Returns its name too."""
    name = " ".join(request.args.get("name", "").split())[:200] or "unnamed"
    if not request.body:
        raise HearthError(
            f"{name} is empty. Choose another file.", code="invalid_attachment", fields={"file": name}
        )
    attachment = checked_attachment(request.body, name=name, media_type=request.content_type)
    if attachment.problem:
        raise HearthError(attachment.problem, code="invalid_attachment")
    return name, attachment


def checked_attachment(
    raw: bytes, *, picture: bool = False, name: str = "", media_type: str = ""
) -> Attachment:
    if len(raw) > limits.ATTACHMENT_BYTES:
        return unreadable(
            f"A picture or file may have {limits.ATTACHMENT_BYTES >> 20} MiB. Send a smaller one."
        )
    if not raw and name.lower().endswith(".pdf"):
        return unreadable(f"{name[:200]!r} is empty. Save it again, and send that.")
    labelled = picture or media_type.lower().startswith("image/") or name.lower().endswith(_PICTURE_NAMES)
    picture = raw.startswith(_PICTURE_STARTS) or (labelled and not raw.startswith(_DOCUMENT_STARTS))
    return Attachment(raw, picture, "" if picture else " ".join(name.split())[:200])
