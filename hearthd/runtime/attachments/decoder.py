"""Decodes files in a child process, under limits on memory and time, because they come from anyone."""

import io
import logging
import math
import re
import resource
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hearthd.child import Channel
from hearthd.errors import HearthError
from hearthd.protocol.attachments import MOST_ATTACHMENTS, Attachment
from hearthd.runtime import limits
from hearthd.runtime.attachments.pdf import Drawings, filled_in, text_of

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "HEIF")
# Unicode, and the commonest of what Windows writes. More Latin ones would be mistaken for each other.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]
_STAMP_CHARACTERS = 200  # A scan may have this much text: a scanner's name, a fax's header.
_TABLE_PAGES = 100  # Looking for tables doubles a page's time.
_ASPECT = 50  # Encoders refuse a sliver, or round its short side to nothing.


@dataclass(frozen=True)
class DecodeRequest:
    attachment: Attachment
    most_pixels: int  # 0 if the model cannot see.


@dataclass(frozen=True)
class Pixels:
    width: int
    height: int
    rgb: bytes = field(repr=False)


Part = str | Pixels


def serve(channel: Channel) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (limits.DECODER_BYTES, limits.DECODER_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable()  # The libraries' complaints quote the file.
    warnings.simplefilter("ignore")
    while True:
        request: DecodeRequest = channel.receive()
        try:
            channel.send(list(_decode(request)))
        except HearthError as error:
            channel.send(error)
        except MemoryError:
            channel.send(_refusal(request.attachment, "takes too much memory to read. Send a smaller one"))
        except Exception:
            channel.send(
                _refusal(request.attachment, "is damaged or cut short. Save it again, and send that")
            )


def _refusal(attachment: Attachment, problem: str) -> HearthError:
    unnamed = "A picture" if attachment.is_picture else "A file"
    what = f"The file {attachment.name!r}" if attachment.name else unnamed
    return HearthError(f"{what} {problem}.", code="invalid_attachment")


def _decode(request: DecodeRequest) -> Iterator[Part]:
    attachment = request.attachment
    if attachment.is_picture:
        yield _picture(attachment, request.most_pixels)
        return
    yield f"[File: {attachment.name or 'unnamed'}]\n"
    yield from (
        _pages(request) if re.search(rb"(?m)^\W*%PDF-", attachment.data[:1024]) else [_text(attachment)]
    )
    yield "\n[End of file]"


def _text(attachment: Attachment) -> str:
    import chardet

    data = attachment.data
    sample = data.replace(b"\x1b[", b"  ")  # A log's colour codes would make it look binary.
    if not (
        encoding := chardet.detect(sample, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    ):
        raise _refusal(attachment, "is neither a PDF nor text. Save it as one of those")
    return _checked_length(attachment, data.decode(encoding, errors="replace"))


def _checked_length(attachment: Attachment, text: str, before: int = 0) -> str:
    if before + len(text) > limits.DOCUMENT_CHARACTERS:
        raise _refusal(attachment, f"has over {limits.DOCUMENT_CHARACTERS:,} characters. Send a part of it")
    return text.encode(errors="replace").decode()  # A lone surrogate could pose as a placeholder.


def _pages(request: DecodeRequest) -> Iterator[Part]:
    import pypdf

    attachment = request.attachment
    try:
        pages = list(pypdf.PdfReader(io.BytesIO(attachment.data)).pages)
    except pypdf.errors.FileNotDecryptedError:
        raise _refusal(attachment, "is locked. Remove its password, or print it to a new PDF") from None
    if len(pages) > limits.DOCUMENT_PAGES:
        raise _refusal(attachment, f"has over {limits.DOCUMENT_PAGES} pages. Send a part of it")
    characters = scans = 0
    drawings = Drawings(attachment.data)
    for number, page in enumerate(pages, 1):
        text = "\n".join(filter(None, [text_of(page, tables=number <= _TABLE_PAGES), *filled_in(page)]))
        characters += len(text := _checked_length(attachment, text, characters))
        yield f"{chr(10) * (number > 1)}[Page {number}]\n{text}"
        if len(" ".join(text.split())) > _STAMP_CHARACTERS or not drawings.is_scan(
            number - 1, has_text=bool(text)
        ):
            continue
        if request.most_pixels and scans < MOST_ATTACHMENTS:
            scans += 1
            yield _scaled(attachment, drawings.render(number - 1, request.most_pixels), request.most_pixels)
        elif request.most_pixels and not text:
            raise _refusal(attachment, f"has over {MOST_ATTACHMENTS} scanned pages. Send a part of it")
        else:
            yield "\n" * bool(text) + "[This page is a scan, which the model cannot see.]"
    if not characters and not scans:
        fix = (
            "If it is a scan, use a model that can see" if not request.most_pixels else "Send it as pictures"
        )
        error = _refusal(attachment, f"holds no text. {fix}")
        error.code = "unsupported_content"
        raise error


def _picture(attachment: Attachment, most_pixels: int) -> Pixels:
    from PIL import Image, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = None  # The limit below is lower, and has a better message.
    if is_heif := attachment.data[4:8] == b"ftyp":
        import pi_heif  # type: ignore[import-untyped]

        pi_heif.register_heif_opener(decode_threads=1)
    try:
        image = Image.open(io.BytesIO(attachment.data), formats=_FORMATS if is_heif else _FORMATS[:-1])
    except UnidentifiedImageError:
        raise _refusal(
            attachment, "is damaged, or is not JPEG, PNG, WebP, GIF or HEIC. Send one of those"
        ) from None
    return _scaled(attachment, image, most_pixels)


def _scaled(attachment: Attachment, image: Any, most_pixels: int) -> Pixels:
    """Upright, on white, and within the budget."""
    from PIL import Image, ImageOps

    scale = min(1.0, math.sqrt(most_pixels / (image.width * image.height)))
    size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
    image.draft("RGB", size)  # A JPEG is then decoded at a fraction of its size.
    if image.width * image.height > limits.PICTURE_PIXELS:
        raise _refusal(attachment, f"has over {limits.PICTURE_PIXELS // 10**6} megapixels. Scale it down")
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value * (1 / 257))  # Converting would clip 16 bits.
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image = image.resize(size, Image.Resampling.BICUBIC)
    with suppress(Exception):  # It turns the picture before it rewrites the EXIF, which cameras get wrong.
        ImageOps.exif_transpose(image, in_place=True)
    least = max(2, max(image.size) // _ASPECT)
    page = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    page.paste(image, mask=image if image.mode == "RGBA" else None)
    return Pixels(page.width, page.height, page.tobytes())
