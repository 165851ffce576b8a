"""Pictures and documents in a message. It imports nothing heavy, because their decoder starts often."""

import re
from dataclasses import dataclass, field

# Stands in a message's text for its next attachment. It is a lone surrogate, which no request can hold.
PLACEHOLDER = "\udbf8"
UNSEEN = "[A picture was here, which the model cannot see.]"
UNREAD = "[An attachment was here, which the model cannot read.]"
MOST_ATTACHMENTS = 64  # In one request. Each page of a scan counts as one.
_MOST_UNREAD = 8  # Of the kinds, and of a kind's pages, that are named.
TIFF_STARTS = (b"II*\0", b"MM\0*")  # A scanner's TIFF holds many pages, so it is a document.
_RECORDING = re.compile(
    rb"RIFF....WAVE|OggS\0|fLaC[\0\x80]|ID3[\2-\4]\0|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|\x1aE\xdf\xa3|#!AMR|caff\0"
    rb"|FORM....AIF|\0...ftyp(?!hei|hev|mif|msf|avi)",
    re.DOTALL,
)


def is_recording(data: bytes) -> bool:
    """Sound, or a video that may have some."""
    return bool(_RECORDING.match(data))


@dataclass(frozen=True)
class Scan:
    """A picture, or a page of a PDF or a TIFF, that may show text."""

    data: bytes = field(repr=False)
    number: int = 0  # The page, from 1. A picture has none.


@dataclass(frozen=True)
class Page:
    """A page of a PDF, or else a sheet, a slide or a section."""

    text: str
    number: int = 0  # From 1, in a format that has pages.
    heading: str = ""  # In a format without pages.
    scan: bool = False  # Its words are in a picture.
    recognized: bool = False  # OCR has been over that picture, and `text` is what it found.
    inner: Scan | None = (
        None  # That picture, if it lies inside the file and is not a page of the file itself.
    )
    comments: str = ""  # The part of a scan's `text` that is not in its picture, and so outlasts OCR.
    unread: str = ""  # What a reader would see here and `text` lacks, such as "2 charts".


@dataclass(frozen=True)
class Document:
    pages: tuple[Page, ...] = ()
    problem: str = ""  # Why it cannot be read. It follows the file's name in a sentence.
    owner_fix: str = ""  # As in HearthError.

    @property
    def characters(self) -> int:
        return sum(len(page.text) for page in self.pages)

    @property
    def unrecognized(self) -> int:
        """The scans that OCR has not been over."""
        return sum(page.scan and not page.recognized for page in self.pages)

    @property
    def unread(self) -> list[str]:
        """What a reader of the file would see, and its text lacks. Each kind comes once, with its pages."""
        places: dict[str, list[str]] = {}
        for page in self.pages:
            is_wordless_scan = page.scan and not (page.recognized and page.text)
            scan = "a scan with no text" if page.recognized else "a scan"
            kinds = page.unread.split("; ") if page.unread else []
            if is_wordless_scan and not kinds:
                kinds = [scan if page.number else "a picture"]
            for what in kinds:
                places.setdefault(what, []).append(str(page.number or ""))
        return [_with_pages(what, numbers) for what, numbers in places.items()][:_MOST_UNREAD]

    @property
    def scans(self) -> int:
        return sum(page.scan for page in self.pages)


def _with_pages(what: str, numbers: list[str]) -> str:
    if not all(numbers):
        return what if len(numbers) == 1 else f"{what}, in {len(numbers)} places"
    if len(numbers) > _MOST_UNREAD:
        return f"{what}, on {len(numbers)} pages"
    return f"{what}, on page{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


@dataclass(frozen=True)
class Source:
    """A passage that may be given to the model: of a library's file, of an attachment, or from the web."""

    text: str
    name: str  # Of its file or web page.
    page: int = 0
    heading: str = ""
    library: str = ""  # An id.
    file: str = ""  # An id, in that library or among the chat's files.
    url: str = ""
    last_page: int = 0  # Of the model's own notes on several pages.
    unread: str = ""  # What the text of its file lacks.
    score: float = 0.0  # From 0 to 1, during a search. It is not stored.


@dataclass(frozen=True)
class Attachment:
    """A model's process gets only pictures. serving/attachments.py has made the rest into text."""

    data: bytes = field(repr=False)
    is_picture: bool
    name: str = ""
    problem: str = ""  # Why it cannot be read, if that is known already. It then has no data.
    optional: bool = False  # It is from an earlier turn. If it cannot be read, a note takes its place.
    page: int = 0  # The picture is this page of a scanned document.
    document: Document | None = field(default=None, repr=False)  # If it has been read already.

    def sentence(self, problem: str) -> str:
        if self.name:
            return f"The file {self.name!r} {problem}."
        subject = "A picture" if self.is_picture else "A file"
        return f"{subject} {problem}."


def unreadable(problem: str) -> Attachment:
    """This attachment is refused in the newest turn. In earlier turns it is a note, so the chat goes on."""
    return Attachment(b"", False, problem=problem)
