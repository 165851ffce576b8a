"""The text in an office file's XML, and the check that none of it is missing from the converted body."""

import re
from collections.abc import Iterable, Iterator

from hearthd.documents.common import Extras, one_line
from hearthd.documents.office_package import Element, local_name

Paragraph = list[str]  # Its runs.

_PARAGRAPHS = ("p", "h")
_SPACES = ("tab", "ptab", "br", "cr", "s", "line-break")
# A second copy for older programs, text that was removed, and what anydoc writes in another form.
_SKIPPED = (
    *("Fallback", "del", "moveFrom", "tracked-changes", "oMath", "math"),
    *("note-citation", "title", "desc", "binary-data", "pPr"),
)


def paragraphs(root: Element) -> Iterator[Paragraph]:
    """Each paragraph below `root`. One in a text box comes before the paragraph that holds the box."""
    for child in root:
        if local_name(child) in _PARAGRAPHS:
            yield from paragraphs(child)
            yield list(_runs(child))
        elif local_name(child) not in _SKIPPED:
            yield from paragraphs(child)


def text_of(root: Element | None) -> str:
    if root is None:
        return ""
    return one_line(" ".join("".join(paragraph) for paragraph in paragraphs(root)))


def _runs(element: Element) -> Iterator[str]:
    # Microsoft's formats keep text in `t` elements, and settings in the others.
    is_mixed = "urn:oasis" in str(element.tag)
    if is_mixed or local_name(element) == "t":
        yield element.text or ""
    for child in element:
        if local_name(child) in _SPACES:
            yield " "
        elif local_name(child) not in _PARAGRAPHS and local_name(child) not in _SKIPPED:
            yield from _runs(child)
        if is_mixed:
            yield child.tail or ""


def add_missing(expected: Iterable[Paragraph], body: str, extras: Extras) -> None:
    """Adds each paragraph that the conversion passed over, wherever in the file it was."""
    given = _letters(re.sub(r"&(amp|lt|gt|#\d+);|<br>", "", body))
    position = 0
    for paragraph in expected:
        for run in filter(None, map(_letters, paragraph)):
            # Most runs come soon after the last, and searching there first keeps a long file quick.
            found = given.find(run, position, position + len(run) + 2000)
            if found < 0:
                found = given.find(run)
            if found < 0:
                extras.add("Other text", "".join(paragraph))
                break
            position = found


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text)
