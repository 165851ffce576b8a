"""What the readers of several formats share."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.protocol.attachments import Page

LOCKED = "is locked. Remove its password, or print it to a new PDF"
SWELLS = "swells to too much when it is unpacked. Send a part of it"
RAISED = str.maketrans("0123456789+-−n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻ⁿ")
LOWERED = str.maketrans("0123456789+-−", "₀₁₂₃₄₅₆₇₈₉₊₋₋")
SCRIPT = r"[-+−]?\d+[-+]?|n"  # What is written raised or lowered. The "th" of a date is not.
OLE_START = b"\xd0\xcf\x11\xe0"  # The container of old Office files, locked ones, and Outlook's messages.

_HEADING = re.compile(r"(?m)^#{1,3} +(.+)")
HEADING_CHARACTERS = 80
_PAGE_NUMBER = re.compile(r"(?i)\W*(page\W*)?(\d{1,3}\W*)?(of\W*)?(?<!\d)(\d{1,3}\W*)?")


@dataclass
class Extras:
    """What a document holds outside its body."""

    lines: list[str] = field(default_factory=list)
    pictures: list[bytes] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)  # By a noun whose plural ends in s.

    def add(self, label: str, text: str) -> None:
        """A header that every section repeats is given once."""
        line = f"{label}: {one_line(text)}"
        if text.strip() and line not in self.lines:
            self.lines.append(line)

    def add_margin(self, label: str, text: str) -> None:
        """A header or a footer that only numbers the page says nothing."""
        if not _PAGE_NUMBER.fullmatch(one_line(text)):
            self.add(label, text)


def is_pdf(data: bytes) -> bool:
    return bool(re.search(rb"(?m)^\W*%PDF-", data[:1024]))


def page_numbers(count: int) -> range:
    if count > limits.DOCUMENT_PAGES:
        raise HearthError(f"has over {limits.DOCUMENT_PAGES} pages. Send a part of it")
    return range(1, count + 1)


def one_line(text: str) -> str:
    return " ".join(text.split())


def tick(is_ticked: bool) -> str:
    return "☒" if is_ticked else "☐"


def comment(author: str | None, text: str) -> str:
    """A comment, to be set in the text where it was made."""
    label = f"Comment by {author}" if author else "Comment"
    return f" ({label}: {one_line(text)}) "


def header_text(coded: str) -> str:
    """An Excel header or footer without its codes for places, fonts, colours and page numbers."""
    code = r'&(&|[LCR]|"[^"]*"|K[0-9A-F+-]{6}|\d+|[A-Z])'
    return re.sub(code, lambda match: {"&": "&", "L": " ", "C": " ", "R": " "}.get(match[1], ""), coded)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def sections(markdown: str) -> Iterator[Page]:
    """A sheet's name and a slide's title are headings too. Joined, the sections are the text again."""
    headings = {0: ""} | {match.start(): match[1] for match in _HEADING.finditer(markdown)}
    starts = list(headings)
    ends = [*starts[1:], len(markdown)]
    for start, end in zip(starts, ends, strict=True):
        yield Page(markdown[start:end], heading=headings[start].strip("*_ \r")[:HEADING_CHARACTERS])
