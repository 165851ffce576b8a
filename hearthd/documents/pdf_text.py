"""A PDF page's text in reading order. PDFium gives the characters and where they are.

It leaves three things to do: raised and lowered digits, lines that run from right to left, and tables.
"""

import ctypes
import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

from hearthd.documents.common import LOWERED, RAISED
from hearthd.documents.pdf_tables import Box, lay_out

_RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_SHAPED = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")  # Ligatures, and Arabic letters' forms.
_SOFT_HYPHENS = "\x02\ufffe"  # PDFium's, where a word was broken at a line's end.


@dataclass
class _Word:
    box: Box
    first: int  # Its characters' indices on the page.
    last: int
    line_break: bool  # PDFium has put a line break before the word.


def text_of(textpage: Any) -> str:
    lines: list[list[_Word]] = []
    page = _Characters(textpage)
    for word in page.words():
        # PDFium also breaks a line after a raised digit.
        if not lines or (word.line_break and not lines[-1][-1].box.runs_on_to(word.box)):
            lines.append([])
        lines[-1].append(word)
    text = lay_out([page.cells(_in_reading_order(line)) for line in lines])
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # An emoji comes in halves.
    text = _SHAPED.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), text)
    return text.translate(dict.fromkeys(map(ord, _SOFT_HYPHENS + "\0")))


def _in_reading_order(line: list[_Word]) -> list[_Word]:
    """Words in the other direction, with their numbers, run backwards within the line."""
    backwards = [bool(_RIGHT_TO_LEFT.search(word.box.text)) for word in line]
    if not any(backwards):
        return line
    forwards = [any(map(str.isalpha, word.box.text)) for word in line]
    from_right = 2 * sum(backwards) >= sum(forwards)
    ordered: list[_Word] = []
    placed = sorted(line, key=lambda word: word.box.left, reverse=from_right)
    for is_backwards, group in groupby(placed, lambda word: bool(_RIGHT_TO_LEFT.search(word.box.text))):
        run = list(group)
        has_letters = any(map(str.isalpha, "".join(word.box.text for word in run)))
        ordered += run[::-1] if is_backwards != from_right and has_letters else run
    return ordered


class _Characters:
    def __init__(self, textpage: Any) -> None:
        self._page = textpage.raw
        self._rectangle = raw.FS_RECTF()
        self._text = textpage.get_text_range()
        count = textpage.count_chars()
        if len(self._text) != count:  # The indices must be PDFium's.
            self._text = "".join(chr(raw.FPDFText_GetUnicode(self._page, index)) for index in range(count))

    def words(self) -> list[_Word]:
        words: list[_Word] = []
        for match in re.finditer(r"(\s*)(\S+)", self._text):
            space, text = match.groups()
            first = match.start(2)
            last = match.end() - 1
            start = self._box(first)
            end = self._box(last)
            # A word that was broken at a line's end is placed by its first letter.
            box = start.joined(end, "") if start.is_level_with(end) else start
            if _RIGHT_TO_LEFT.match(text) and _RIGHT_TO_LEFT.match(text[-1]) and start.left < end.left:
                text = text[::-1]
            elif re.search(r"[0-9]", text):
                text = self._with_scripts(text, first, words[-1].last if words else first)
            words.append(_Word(box._replace(text=text), first, last, "\n" in space))
        return words

    def cells(self, line: list[_Word]) -> list[Box]:
        """A wide gap parts two cells. So does a narrow gap with no space, if the words were drawn apart."""
        cells = [line[0].box]
        for before, word in pairwise(line):
            gap = before.box.gap_to(word.box) / max(before.box.height, word.box.height)
            if gap > 1:
                cells.append(word.box._replace(apart=True))
            elif gap > 0.1 and self._is_drawn_apart(*sorted((before, word), key=lambda side: side.first)):
                cells.append(word.box)
            else:
                cells[-1] = cells[-1].joined(word.box, "" if word.line_break and gap < 0.1 else " ")
        return cells

    def _with_scripts(self, text: str, first: int, previous: int) -> str:
        """Spells raised and lowered digits. `previous` is the index of the character before the word."""
        letters = list(text)
        base = self._box(previous)
        for index, letter in enumerate(text):
            box = self._box(first + index)
            is_script = box.height < 0.9 * base.height and base.runs_on_to(box, within=0.2)
            rise = (box.bottom - base.bottom) / base.height
            if is_script and letter in "0123456789+-−" and not -0.02 < rise < 0.2:
                letters[index] = letter.translate(RAISED if rise > 0 else LOWERED)
                base = base._replace(right=box.right)
            else:
                base = box
        return "".join(letters)

    def _box(self, index: int) -> Box:
        """A character's box, which is as high as the font, whatever the letter."""
        box = self._rectangle
        raw.FPDFText_GetLooseCharBox(self._page, index, box)
        return Box(box.left, box.right, box.bottom, box.top)

    def _is_drawn_apart(self, before: _Word, word: _Word) -> bool:
        if raw.FPDFText_IsGenerated(self._page, before.last + 1) != 1:
            return False
        left = raw.FPDFText_GetTextObject(self._page, before.last)
        right = raw.FPDFText_GetTextObject(self._page, word.first)
        return ctypes.cast(left, ctypes.c_void_p).value != ctypes.cast(right, ctypes.c_void_p).value
