"""The helper process for OCR. Importing this loads none of its libraries, so the server can name a call."""

import os
from dataclasses import dataclass

from hearthd import limits
from hearthd.child import Channel
from hearthd.documents import decoder
from hearthd.helper import run_calls


@dataclass(frozen=True)
class Reading:
    text: str = ""
    unread: str = ""


def serve(channel: Channel) -> None:
    # Each further thread would take a core from a model, and address space from the limit.
    os.environ.update(OPENCV_FOR_THREADS_NUM="1", OPENBLAS_NUM_THREADS="1")
    decoder.set_limits(address_space=limits.OCR_ADDRESS_BYTES, niceness=10)
    run_calls(channel)


def count_lines(jpeg: bytes) -> int:
    from hearthd.documents import ocr

    return ocr.count_lines(jpeg)


def read(jpeg: bytes) -> Reading:
    from hearthd.documents import ocr

    return Reading(*ocr.read(jpeg))
