"""Pictures and documents as the dialects send them. They are decoded later, away from this process."""

import binascii
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote_to_bytes

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.http.context import Request
from hearthd.protocol.attachments import MOST_ATTACHMENTS, Attachment
from hearthd.protocol.requests import GenerationRequest, Message

_PICTURE_NAMES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".heic", ".heif")
_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")  # Apps label files wrongly, or not at all.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def unreadable(problem: str) -> Attachment:
    """It is refused in the newest turn.

    In an earlier one it becomes a note, or the chat could never go on.
    """
    return Attachment(b"", False, problem=problem)


def read_attachment(data: str, *, picture: bool = False, name: str = "", media_type: str = "") -> Attachment:
    """`data` is base64, bare or in a data: URL."""
    head, encoded = "base64", data.lstrip()
    if encoded[:5].lower() == "data:":
        head, _, encoded = encoded[5:].partition(",")
    elif not encoded or ":" in encoded[:16]:
        return unreadable(
            "hearthd does not fetch addresses or stored files. Send the file's own data, as base64."
        )
    try:
        raw = unquote_to_bytes(encoded) if "%" in encoded else encoded.encode()
        raw = binascii.a2b_base64(raw.translate(_URL_SAFE) + b"==") if "base64" in head.lower() else raw
    except ValueError:
        return unreadable("A file's base64 is damaged. Encode it again.")
    return checked_attachment(raw, picture=picture, name=name, media_type=media_type or head)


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
    picture = raw.startswith(_PICTURE_STARTS) or (labelled and not raw.startswith(b"%PDF-"))
    return Attachment(raw, picture, "" if picture else " ".join(name.split())[:200])


def with_usable_attachments(request: Request, model: Model, wanted: GenerationRequest) -> GenerationRequest:
    """Those of the newest turn must be readable.

    Earlier ones become notes if they are not, or are too many.
    """
    messages, start = list(wanted.messages), _newest_turn(wanted.messages)
    newest = [*wanted.attachments, *(one for each in messages[start:] for one in each.attachments)]
    if len(newest) > MOST_ATTACHMENTS:
        raise HearthError(f"A request may hold {MOST_ATTACHMENTS} pictures and files. Send fewer.")
    if problem := next(filter(None, (each.problem for each in newest)), None):
        raise HearthError(problem, code="unsupported_content")
    _check_sight(request, model, newest)
    room = MOST_ATTACHMENTS - len(newest)
    for at in reversed([at for at in range(start) if messages[at].attachments]):
        own = messages[at].attachments
        room -= len(own)
        kept = (each if room >= 0 else unreadable("There are too many.") for each in own)
        messages[at] = replace(messages[at], attachments=tuple(replace(each, optional=True) for each in kept))
    return replace(wanted, messages=tuple(messages))


def _newest_turn(messages: Sequence[Message]) -> int:
    """Where it starts: at the user's last message, or at the results of calls just before it."""
    start = max((at for at, each in enumerate(messages) if each.role in ("user", "tool")), default=0)
    while start and messages[start - 1].role == "tool":
        start -= 1
    return start


def _check_sight(request: Request, model: Model, newest: Sequence[Attachment]) -> None:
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
