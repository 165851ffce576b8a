"""What the readers of several formats share."""

import re

from hearthd import limits
from hearthd.errors import HearthError

LOCKED = "is locked. Remove its password, or print it to a new PDF"
RAISED = str.maketrans("0123456789+-−n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻ⁿ")
LOWERED = str.maketrans("0123456789+-−", "₀₁₂₃₄₅₆₇₈₉₊₋₋")
SCRIPT = r"[-+−]?\d+[-+]?|n"  # What is written raised or lowered. The "th" of a date is not.


def is_pdf(data: bytes) -> bool:
    return bool(re.search(rb"(?m)^\W*%PDF-", data[:1024]))


def page_numbers(count: int) -> range:
    if count > limits.DOCUMENT_PAGES:
        raise HearthError(f"has over {limits.DOCUMENT_PAGES} pages. Send a part of it")
    return range(1, count + 1)
