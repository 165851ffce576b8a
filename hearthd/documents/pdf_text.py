"""A PDF page's text in reading order. PDFium gives the characters and where they are.

It leaves these to do: raised and lowered digits, lines that run from right to left, hyphens and tables.
"""

import ctypes
import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

from hearthd.documents.common import LOWERED, RAISED
from hearthd.documents.pdf_annotations import Answer
from hearthd.documents.pdf_answers import Word, place
from hearthd.documents.pdf_geometry import Rules, upright
from hearthd.documents.pdf_tables import Box, lay_out

_RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_SHAPED = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")  # Ligatures, and Arabic letters' forms.
_LINE_END_HYPHEN = re.compile("[\x02\ufffe]")  # PDFium's, where a word was broken at a line's end.
_NOT_LETTERS = re.compile("[\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_ALEFS = "\u0622\u0623\u0625\u0627"
_LAM = "\u0644"
_SYMBOL_CHARACTERS = 3  # A word this short with no known letters is a bullet or a sign.


@dataclass(frozen=True)
class PageText:
    text: str
    undecoded: int  # How many characters were left out, because their font does not say what they are.


def text_of(page: Any, textpage: Any, answers: list[Answer]) -> PageText:
    characters = _Characters(textpage, page.get_rotation())
    words = characters.words()
    legible = characters.legible(words)
    lines: list[list[Word]] = []
    for word in legible:
        if not lines or (word.line_break and not _is_on_same_line(lines[-1][-1].box, word.box)):
            lines.append([])
        lines[-1].append(word)
    unplaced = place(answers, lines)
    rules = Rules(page)
    text = lay_out([rules.widened(characters.cells(_in_reading_order(line), rules)) for line in lines])
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # An emoji comes in halves.
    text = _SHAPED.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), text)
    text = _rejoined(text).replace("\0", "")
    undecoded = _length(words) - _length(legible)
    return PageText("\n".join(filter(None, [text, *unplaced])), undecoded)


def _is_on_same_line(before: Box, word: Box) -> bool:
    """PDFium also breaks a line after a raised digit, and at times between a table's cells."""
    is_next_cell = word.left > before.right and abs(word.bottom - before.bottom) < word.height / 10
    return is_next_cell or before.runs_on_to(word)


def _length(words: list[Word]) -> int:
    return sum(len(word.box.text) for word in words)


def _rejoined(text: str) -> str:
    """Drops the hyphen at a line's end, unless it belongs to the word, as in a code or a compound."""

    def rejoined(broken: re.Match[str]) -> str:
        head, tail = _LINE_END_HYPHEN.split(broken[0], maxsplit=1)
        tail = _LINE_END_HYPHEN.sub("", tail)
        hyphenated = f"{head}-{tail}"
        is_one_word = (head + tail).isalpha() and (head[1:] + tail).islower()
        is_kept = hyphenated.lower() in lowered or (not is_one_word and (head + tail).lower() not in lowered)
        return hyphenated if is_kept else head + tail

    lowered = text.lower()
    return re.sub(r"(?<![\w-])[\w-]*+(?:[\x02\ufffe][\w-]*)+", rejoined, text)


def _in_reading_order(line: list[Word]) -> list[Word]:
    """Words in the other direction, with their numbers, run backwards within the line."""
    backwards = [bool(_RIGHT_TO_LEFT.search(word.box.text)) for word in line]
    if not any(backwards):
        return line
    forwards = [any(map(str.isalpha, word.box.text)) for word in line]
    from_right = 2 * sum(backwards) >= sum(forwards)
    ordered: list[Word] = []
    placed = sorted(line, key=lambda word: word.box.left, reverse=from_right)
    for is_backwards, group in groupby(placed, lambda word: bool(_RIGHT_TO_LEFT.search(word.box.text))):
        run = list(group)
        has_letters = any(map(str.isalpha, "".join(word.box.text for word in run)))
        ordered += run[::-1] if is_backwards != from_right and has_letters else run
    return ordered


class _Characters:
    def __init__(self, textpage: Any, rotation: int) -> None:
        self._rotation = rotation
        self._page = textpage.raw
        self._rectangle = raw.FS_RECTF()
        self._text = textpage.get_text_range()
        count = textpage.count_chars()
        if len(self._text) != count:  # The indices must be PDFium's.
            self._text = "".join(chr(raw.FPDFText_GetUnicode(self._page, index)) for index in range(count))

    def words(self) -> list[Word]:
        words: list[Word] = []
        for match in re.finditer(r"(\s*)(\S+)", self._text):
            space, text = match.groups()
            first = match.start(2)
            last = match.end() - 1
            start = self._box(first)
            end = self._box(last)
            # A word that was broken at a line's end is placed by its first letter.
            box = start.joined(end, "") if start.is_level_with(end) else start
            if _RIGHT_TO_LEFT.match(text) and _RIGHT_TO_LEFT.match(text[-1]) and start.left < end.left:
                text = self._with_lam_first(text[::-1], range(last, first - 1, -1))
            elif _LAM in text:
                text = self._with_lam_first(text, range(first, last + 1))
            elif re.search(r"[0-9]", text):
                text = self._with_scripts(text, first, words[-1].last if words else first)
            words.append(Word(box._replace(text=text), first, last, "\n" in space))
        return words

    def legible(self, words: list[Word]) -> list[Word]:
        """The words without gibberish. For a font with no map to Unicode, PDFium gives the glyphs' codes."""
        unmapped = [word for word in words if self._is_unmapped(word)]
        codes = "".join(word.box.text for word in unmapped)
        # Some such fonts, like TeX's bitmaps, number their glyphs as ASCII does. Their words have vowels.
        is_ascii = 0.25 < sum(map(codes.count, "aeiou")) / max(len(codes), 1) < 0.5
        is_gibberish = len(unmapped) > len(words) / 2
        shortest = 1 if is_gibberish else _SYMBOL_CHARACTERS + 1
        dropped = {word.first for word in unmapped if len(word.box.text) >= shortest and not is_ascii}
        return [word for word in words if word.first not in dropped]

    def cells(self, line: list[Word], rules: Rules) -> list[Box]:
        """A rule or a wide gap parts two cells. So does a narrow gap, if the words were drawn apart."""
        cells = [line[0].box]
        for before, word in pairwise(line):
            gap = before.box.gap_to(word.box) / max(before.box.height, word.box.height)
            left, right = sorted((before.box, word.box))
            if gap > 1 or rules.between(left.right - 0.5, right.left + 0.5, word.box):
                cells.append(word.box._replace(apart=True))
            elif gap > 0.1 and self._is_drawn_apart(*sorted((before, word), key=lambda side: side.first)):
                cells.append(word.box)
            else:
                cells[-1] = cells[-1].joined(word.box, "" if word.line_break and gap < 0.1 else " ")
        return cells

    def _is_unmapped(self, word: Word) -> bool:
        text = word.box.text
        if 2 * len(_NOT_LETTERS.findall(text)) > len(text):
            return True
        errors = (
            raw.FPDFText_HasUnicodeMapError(self._page, word.first + index) for index in range(len(text))
        )
        return 2 * sum(error == 1 for error in errors) > len(text)

    def _with_lam_first(self, text: str, indices: range) -> str:
        """Lam and alef are drawn as one glyph, whose two letters get swapped when the word is reversed."""
        letters = list(text)
        for pair in re.finditer(f"[{_ALEFS}]{_LAM}", text):
            if self._box(indices[pair.start()]) == self._box(indices[pair.start() + 1]):
                letters[pair.start() : pair.end()] = reversed(pair[0])
        return "".join(letters)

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
        return upright(box.left, box.bottom, box.right, box.top, self._rotation)

    def _is_drawn_apart(self, before: Word, word: Word) -> bool:
        if before.first < 0 or raw.FPDFText_IsGenerated(self._page, before.last + 1) != 1:
            return False
        left = raw.FPDFText_GetTextObject(self._page, before.last)
        right = raw.FPDFText_GetTextObject(self._page, word.first)
        return ctypes.cast(left, ctypes.c_void_p).value != ctypes.cast(right, ctypes.c_void_p).value
