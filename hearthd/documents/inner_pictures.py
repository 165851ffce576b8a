"""Decides which pictures inside a document are read as scans, and names the rest as unread."""

import binascii
import re
from collections.abc import Iterator
from contextlib import suppress

from hearthd.documents.common import Extras, counted
from hearthd.protocol.attachments import Page, Scan

ICON_PIXELS = 64 * 64  # Bullets, spacers and tracking pixels are no larger.
LOGO_PIXELS = 300 * 200
_CAPTION_LETTERS = 100  # A document with no more text than this is there for its pictures.
_PASTED = re.compile(r"data:(\w+)/[\w.+-]+(?:;[\w-]+=[\w-]+)*;base64,([A-Za-z0-9+/]+)=*")


def pixels_in(picture: bytes) -> int | None:
    """None if it cannot be opened, as with Windows' vector formats."""
    from hearthd.documents.pictures import open_picture

    try:
        image = open_picture(picture, 0, ICON_PIXELS)
    except Exception:
        return None
    return image.width * image.height


def take_pasted(text: str, extras: Extras) -> str:
    """The text without the files that were pasted into it as `data:` URLs."""

    def take(url: re.Match[str]) -> str:
        if url[1] == "image":
            with suppress(binascii.Error):
                extras.pictures.append(binascii.a2b_base64(url[2] + "=="))
                return ""
        extras.unread["embedded file"] += 1
        return ""

    return _PASTED.sub(take, text)


def pages_beside(body: str, extras: Extras) -> Iterator[Page]:
    """The pages that follow a document's body: its other text, its scans, and what was not read."""
    if extras.lines:
        yield Page("\n\n" + "\n\n".join(extras.lines))
    has_text = len(re.sub(r"[\W_]+", "", body)) > _CAPTION_LETTERS
    unread = extras.unread.copy()
    for number, picture in enumerate(dict.fromkeys(extras.pictures), 1):
        pixels = pixels_in(picture)
        if pixels and pixels > LOGO_PIXELS and not has_text:
            yield Page("", heading=f"Picture {number}", scan=True, inner=Scan(picture))
        elif pixels is None or pixels > ICON_PIXELS:
            unread["picture"] += 1
    for noun, count in unread.items():
        if count:
            yield Page("", unread=counted(count, noun))
