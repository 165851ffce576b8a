"""Pictures and documents as the dialects send them. They are decoded later, away from this process."""

import binascii
from urllib.parse import unquote_to_bytes

from hearthd.errors import HearthError
from hearthd.http import limits
from hearthd.http.context import Request
from hearthd.models.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS, Attachment
from hearthd.protocol.requests import GenerationRequest

_PICTURE_NAMES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".heic", ".heif")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_attachment(data: str, *, picture: bool = False, name: str = "", media_type: str = "") -> Attachment:
    """`data` is base64, bare or in a data: URL."""
    head, encoded = "base64", data.lstrip()
    if encoded[:5].lower() == "data:":
        head, _, encoded = encoded[5:].partition(",")
    elif not encoded or ":" in encoded[:16]:
        raise HearthError(
            "hearthd does not fetch addresses or stored files. Send the file's own data, as base64.",
            code="unsupported_content",
        )
    try:
        raw = unquote_to_bytes(encoded) if "%" in encoded else encoded.encode()
        raw = binascii.a2b_base64(raw.translate(_URL_SAFE) + b"==") if "base64" in head.lower() else raw
    except ValueError:
        raise HearthError("A file's base64 is damaged. Encode it again.", code="invalid_attachment") from None
    return checked_attachment(raw, picture=picture, name=name, media_type=media_type or head)


def checked_attachment(
    raw: bytes, *, picture: bool = False, name: str = "", media_type: str = ""
) -> Attachment:
    if len(raw) > limits.ATTACHMENT_BYTES:
        message = f"A picture or file may have {limits.ATTACHMENT_BYTES >> 20} MiB. Send a smaller one."
        raise HearthError(message, code="invalid_attachment")
    picture = picture or media_type.lower().startswith("image/") or name.lower().endswith(_PICTURE_NAMES)
    return Attachment(raw, picture, "" if picture else " ".join(name.split())[:200])


def check_attachments(request: Request, model: Model, wanted: GenerationRequest) -> None:
    """A picture in an earlier turn becomes a note for a text model, or the chat could never go on."""
    messages = wanted.messages
    if len(wanted.attachments) + sum(len(each.attachments) for each in messages) > MOST_ATTACHMENTS:
        raise HearthError(f"A request may hold {MOST_ATTACHMENTS} pictures and files. Send fewer.")
    answered = max((at for at, each in enumerate(messages[:-1]) if each.role == "assistant"), default=-1)
    newest = [*wanted.attachments, *(one for each in messages[answered + 1 :] for one in each.attachments)]
    if not model.sees and any(each.is_picture for each in newest):
        seeing = [other.name for other in request.allowed.in_order() if other.sees and not other.problem]
        fix = (
            f"Ask {' or '.join(seeing[:3])}, which can."
            if seeing
            else (
                "No model here can. The owner can add one with `python app.py model add "
                "HuggingFaceTB/SmolVLM-256M-Instruct`."
            )
        )
        raise HearthError(
            f"{model.name} reads only text, and cannot see a picture. {fix}", code="unsupported_content"
        )
