"""Cuts text that is still being written into pieces to say, and leaves out what is only for the eye."""

import re
import unicodedata
from collections.abc import Iterator

_OPENING = 60  # Characters. Until this many are spoken a comma ends a piece, so that speech starts soon.
_LONG = 120  # A comma also ends a piece that is longer than this.
_LONGEST = 300

# An unfinished clause may be cut before a joining word. A longer one may be cut after any content word.
_PHRASE_WORDS = 3
_LONG_PHRASE_WORDS = 7
_CONTENT_WORD_LETTERS = 5  # In most languages, articles and prepositions are shorter.
_JOINING_WORD = re.compile(
    "and|or|but|so|because|if|when|while|that|which|who|to|for|with|without|in|at|from|by|about|as|like"
)
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=(?P<next>[^\W\d_]+) )")

_INDENT = r"[ \t>]*(?:(?:[-*+]|\d+[.)]) +)?"  # A fence may open on a list item's own line.
_FENCE = re.compile(_INDENT + r"(`{3,}(?=[^`]*$)|~{3,})")
_MAY_BE_FENCE = re.compile(_INDENT + r"(`{0,2}|~{0,2}|```.*|~~~.*)")
_LINE_MARKS = re.compile(r"^\s*(#{1,6}\s+|>\s*|[-*+]\s+(\[[ xX]\]\s+)?)*")
_CLOSERS = r"""["'”’)\]*_]*"""
_BREAK = re.compile(rf"(?P<end>[.!?…]{_CLOSERS}\s|[。！？।]|\n)|[,;:]{_CLOSERS}\s|[，；：]")
_NO_END = re.compile(r"(^\W*\d+|\b(Mr|Mrs|Ms|Dr|St|Prof|vs|No|[A-Za-z]\.[A-Za-z]|[A-HJ-Z]))$")
_DAY = re.compile(r"(?<![\w:.,])\d\d?(st|nd|rd|th)?$")
_ABBREVIATION = re.compile(
    r"\b(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Ave|Rd|Blvd|Apt|[Tt]b?sp|oz|lbs?|ft|[Mm]in|hrs?|approx)$"
)
# These languages write "3." for "third".
_DOTTED_ORDINALS = ("cs", "da", "de", "fi", "hu", "is", "lb", "lv", "no", "sk", "sl", "sr", "tr")
# Skin tones, selectors, keycaps and flags' tags. A joiner stays between letters, where some scripts need it.
_EMOJI_PARTS = re.compile(r"[\U0001f3fb-\U0001f3ff\ufe0e\ufe0f\u20e3\U000e0020-\U000e007f]|\u200d(?= )")
_UNCLOSED = re.compile(r"\[[^\]]*$|\]\([^)]*$")
_WITHOUT_MARKUP = (
    (r"!\[[^\]]*\]\([^)]*\)|\[\^?\d+\](?!\()|<br ?/?>", " "),  # Pictures, citations and breaks.
    (r"\[([^\]]*)\]\([^)]*\)", r"\1"),
    (r"<?https?://(?:www\.)?([\w.-]*\w)[^\s>]*[^\s>.,;:!?]?>?", r"\1"),
    (r"\$\$|\\[()\[\]]", " "),
    (r"\$(?=\S)([^$]*[^\s$])\$(?!\d)", r"\1"),
    (r"\\frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2"),
    (r"\\(times|cdot)\b|(?<=\d) ?\* ?(?=\d)", " × "),
    (r"\\(text|mathrm|mathbf|left|right|boxed)\b|[\\{}]", " "),
    (r"[*`]+|~~|(?<![^\W_])_+|_+(?![^\W_])", ""),
    (r"^\s*\||\|\s*$", ""),
    (r"\s*\|\s*", ", "),
)


class ClauseSplitter:
    def __init__(self, language: str) -> None:
        self._language = language
        self._text = ""
        self._at_line_start = True
        self._fence = ""  # What began the block of code that the text is in.
        self._spoken = 0

    def add(self, text: str) -> Iterator[str]:
        """The pieces that are now whole. A line break at the very end brings out the rest."""
        self._text += text
        while length := self._next_length():
            if spoken := self._take(length):
                yield spoken

    def take_phrase(self) -> str:
        """The start of an unfinished clause, for a listener who would otherwise wait in silence.

        It is empty until there is a place where a person might draw breath.
        """
        if self._may_be_code() or self._text.rstrip().endswith((".", "!", "?")):
            return ""
        for gap in reversed(list(_BETWEEN_WORDS.finditer(self._text))):
            before = self._text[: gap.end()]
            if self._may_pause(before.split(), gap["next"]) and not _UNCLOSED.search(before):
                spoken = self._take(gap.end())
                return spoken and spoken + ","  # The comma keeps the voice from falling as at an end.
        return ""

    def _may_pause(self, words: list[str], next_word: str) -> bool:
        if _JOINING_WORD.fullmatch(words[-1]):
            return False
        if self._language == "en" and _JOINING_WORD.fullmatch(next_word):
            return len(words) >= _PHRASE_WORDS
        is_inside_name = words[-1].istitle() and next_word.istitle()
        return (
            len(words) >= _LONG_PHRASE_WORDS
            and len(words[-1]) >= _CONTENT_WORD_LETTERS
            and not is_inside_name
        )

    def _take(self, length: int) -> str:
        """Removes the start of the text, and returns what is said for it."""
        piece = self._text[:length]
        self._text = self._text[length:]
        spoken = " ".join(self._without_markup(piece).split())
        self._at_line_start = piece.endswith("\n")
        if not any(map(str.isalnum, spoken)):
            return ""
        self._spoken += len(spoken)
        needs_full_stop = self._at_line_start and spoken[-1].isalnum()
        return spoken + "." if needs_full_stop else spoken

    def _may_be_code(self) -> bool:
        line = self._text.partition("\n")[0]
        return self._at_line_start and bool(self._fence or _MAY_BE_FENCE.fullmatch(line))

    def _next_length(self) -> int:
        """The length of the next piece, or 0 until a piece is whole."""
        line, line_break, _ = self._text.partition("\n")
        if self._may_be_code():
            return len(line) + 1 if line_break else 0
        for mark in _BREAK.finditer(self._text, 0, _LONGEST):
            before = self._text[: mark.start()]
            if mark[0].endswith("\n"):
                return mark.end()
            if _UNCLOSED.search(before) or (mark[0].startswith(".") and _NO_END.search(before)):
                continue
            if self._may_be_inside_a_phrase(before, mark[0][0], self._text[mark.end() :]):
                continue
            if mark["end"] or self._spoken < _OPENING or len(before) > _LONG:
                return mark.end()
        if len(self._text) <= _LONGEST:
            return 0
        last_space = self._text.rfind(" ", 0, _LONGEST)
        return last_space + 1 if last_space >= 0 else _LONGEST

    def _may_be_inside_a_phrase(self, before: str, mark: str, after: str) -> bool:
        """A date or an amount must stay in one piece, to be said properly. `after` may not have come yet."""
        if mark == ",":
            return bool(_DAY.search(before)) and (not after or after[0].isdigit())
        if mark != ".":
            return False
        if self._language in _DOTTED_ORDINALS and _DAY.search(before):
            return True
        return bool(_ABBREVIATION.search(before)) and not after[:1].isupper()

    def _without_markup(self, piece: str) -> str:
        fence = _FENCE.match(piece) if self._at_line_start else None
        if self._fence:
            if fence and fence[1].startswith(self._fence):
                self._fence = ""
            return ""
        if fence:
            self._fence = fence[1]
            return ""
        if self._at_line_start:
            piece = _LINE_MARKS.sub("", piece)
        for pattern, replacement in _WITHOUT_MARKUP:
            piece = re.sub(pattern, replacement, piece)
        piece = "".join(" " if _is_picture(char) else char for char in piece)
        return _EMOJI_PARTS.sub("", piece)


def _is_picture(char: str) -> bool:
    """Unicode's "other symbols" hold the emoji, but also some signs that are spoken."""
    return unicodedata.category(char) == "So" and char not in "°℃℉№"
