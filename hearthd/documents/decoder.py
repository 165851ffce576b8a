"""The helper process that decodes files. Files come from anyone, so it has limits on memory and time."""

import io
import logging
import os
import resource
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from hearthd import limits
from hearthd.child import Channel
from hearthd.errors import HearthError
from hearthd.helper import run_calls
from hearthd.protocol.attachments import Attachment, Document, Scan

WAIT_SECONDS = 1200  # Processor time is the real limit. This one ends a process that is stuck.
CRASHED = "is damaged, or takes too much time or memory to read. Save it again, or send a part of it"


@dataclass(frozen=True)
class Pixels:
    width: int
    height: int
    rgb: bytes = field(repr=False)


def serve(channel: Channel) -> None:
    # A model's threads wait for each other, so any core that this takes slows them all.
    set_limits(address_space=limits.DECODER_BYTES, niceness=5)
    run_calls(channel)


def set_limits(*, address_space: int, niceness: int) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        os.nice(niceness)
    logging.disable()  # The libraries' complaints quote the file.
    warnings.simplefilter("ignore")


def read_document(data: bytes, name: str) -> Document:
    from hearthd.documents.formats import pages_of

    pages = []
    characters = 0
    try:
        with limited():
            for page in pages_of(data, name):
                characters += len(page.text)
                if characters > limits.DOCUMENT_CHARACTERS:
                    raise HearthError(
                        f"has over {limits.DOCUMENT_CHARACTERS:,} characters. Send a part of it"
                    )
                # A lone surrogate could pose as a placeholder.
                pages.append(replace(page, text=page.text.encode(errors="replace").decode()))
    except HearthError as error:
        return Document(problem=error.message)
    return Document(tuple(pages))


def read_picture(picture: Attachment, most_pixels: int) -> Pixels:
    from hearthd.documents.pictures import open_picture, scaled

    try:
        with limited():
            image = scaled(open_picture(picture.data, picture.page, most_pixels), most_pixels)
            return Pixels(image.width, image.height, image.tobytes())
    except HearthError as error:
        raise HearthError(picture.sentence(error.message), code="invalid_attachment") from None


def draw_for_ocr(scan: Scan, most_pixels: int) -> bytes:
    """A JPEG of it. An error's words follow the file's name."""
    from hearthd.documents.pictures import open_picture, scaled

    with limited():
        jpeg = io.BytesIO()
        scaled(open_picture(scan.data, scan.number, most_pixels), most_pixels).save(jpeg, "JPEG", quality=92)
        return jpeg.getvalue()


@contextmanager
def limited(seconds: float = limits.DECODER_SECONDS) -> Iterator[None]:
    """Limits processor time, and turns every failure into words that can follow the file's name."""
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, even in C.
    try:
        yield
    except HearthError:
        raise
    except MemoryError:
        raise HearthError("takes too much memory to read. Send a smaller one") from None
    except Exception:
        raise HearthError("is damaged or cut short. Save it again, and send that") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
