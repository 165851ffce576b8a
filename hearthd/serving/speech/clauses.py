"""Cuts text that is still being written into pieces to say, and leaves out what is only for the eye."""

import re
import unicodedata
from collections.abc import Iterator

_OPENING = 60  # Characters. Until this many are spoken a comma ends a piece, so that speech starts soon.
_LONG = 120  # A comma also ends a piece that is longer than this.
_LONGEST = 300

_INDENT = r"[ \t>]*(?:(?:[-*+]|\d+[.)]) +)?"  # A fence may open on a list item's own line.
_FENCE = re.compile(_INDENT + r"(`{3,}(?=[^`]*$)|~{3,})")
_MAY_BE_FENCE = re.compile(_INDENT + r"(`{0,2}|~{0,2}|```.*|~~~.*)")
_LINE_MARKS = re.compile(r"^\s*(#{1,6}\s+|>\s*|[-*+]\s+(\[[ xX]\]\s+)?)*")
_CLOSERS = r"""["'”’)\]*_]*"""
_BREAK = re.compile(rf"(?P<end>[.!?…]{_CLOSERS}\s|[。！？।]|\n)|[,;:]{_CLOSERS}\s|[，；：]")
_NO_END = re.compile(r"(^\W*\d+|\b(Mr|Mrs|Ms|Dr|St|Prof|vs|No|[A-Za-z]\.[A-Za-z]|[A-HJ-Z]))$")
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
    def __init__(self, *, markdown: bool) -> None:
        self._markdown = markdown
        self._text = ""
        self._at_line_start = True
        self._fence = ""  # What began the block of code that the text is in.
        self._spoken = 0

    def add(self, text: str) -> Iterator[str]:
        """The pieces that are now whole. A line break at the very end brings out the rest."""
        self._text += text
        while length := self._next_length():
            piece = self._text[:length]
            self._text = self._text[length:]
            spoken = self._without_markup(piece) if self._markdown else piece
            spoken = " ".join(spoken.split())
            self._at_line_start = piece.endswith("\n")
            if any(map(str.isalnum, spoken)):
                self._spoken += len(spoken)
                needs_full_stop = self._at_line_start and spoken[-1].isalnum()
                yield spoken + "." if needs_full_stop else spoken

    def _next_length(self) -> int:
        """The length of the next piece, or 0 until a piece is whole."""
        line, line_break, _ = self._text.partition("\n")
        if self._markdown and self._at_line_start and (self._fence or _MAY_BE_FENCE.fullmatch(line)):
            return len(line) + 1 if line_break else 0
        for mark in _BREAK.finditer(self._text, 0, _LONGEST):
            before = self._text[: mark.start()]
            if mark[0].endswith("\n"):
                return mark.end()
            if _UNCLOSED.search(before) or (mark[0].startswith(".") and _NO_END.search(before)):
                continue
            if mark["end"] or self._spoken < _OPENING or len(before) > _LONG:
                return mark.end()
        if len(self._text) <= _LONGEST:
            return 0
        last_space = self._text.rfind(" ", 0, _LONGEST)
        return last_space + 1 if last_space >= 0 else _LONGEST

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
        # Unicode's "other symbols" hold the emoji, but also the degree sign, which is spoken.
        return "".join(char for char in piece if char == "°" or unicodedata.category(char) != "So")
