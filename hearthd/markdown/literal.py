"""Keeps text that only looks like Markdown as it is: products, file names, Windows paths and addresses."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote, lheading, list_block
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter

_OPERAND_END = re.compile(r"[A-Za-z0-9)\]}²³π]")
_OPERAND_START = re.compile(r"[A-Za-z0-9(\[{π]|[-.][0-9]")
_COMPARISON = re.compile(r">[=\d]")
_NUMBER = re.compile(r"\d+[.)]")
_YEAR = re.compile(r"\d{4}")
_RULE = re.compile(r"[-=_]{3,}")
_TERM = re.compile(r"[-+*]? *[$€£]?\d[\d.,]*")
_STARS = re.compile(r"\*+")
_GLOB = re.compile(r"\*+(?=\.\w|\.\*|/\*)")
_DUNDER = re.compile(r"__([a-z][a-z0-9_]*|[A-Z][A-Z0-9_]*)__")
_ESCAPABLE = set("*_`~|#$<>")
_PATH_OR_PATTERN = re.compile(r"\\[\w\\.](?<!_)|[A-Za-z]:\\|\.\\")
_SCHEME = re.compile(r"(?<![A-Za-z0-9])https?$", re.IGNORECASE)
# An address ends at a space, a quote, bold, or where Chinese, Japanese or Arabic prose goes on.
_ADDRESS = re.compile(
    r'://(?:(?!\*\*|(?<=[A-Za-z0-9])[\u3040-\u9fff])[^\s<>"`“”‘’«»…،؛؟\u3000-\u303f\uff00-\uff65])+'
)
# Beside these, CommonMark needs a space on the other side of **, which Chinese and Japanese do not write.
_BOLD_STARTS_WITH = tuple("“「『（【《")
_BOLD_ENDS_WITH = tuple("”」』）】》：。，！？:)!?")


def install(parser: MarkdownIt) -> None:
    parser.disable("entity")  # "Write &lt; for <" must not become "Write < for <".
    parser.block.ruler.at("blockquote", _quote, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    parser.block.ruler.at("list", _list, {"alt": ["paragraph", "reference", "blockquote"]})
    parser.block.ruler.at("lheading", _underlined)
    parser.inline.ruler.before("escape", "bare_link", _bare_link)
    parser.inline.ruler.before("escape", "literal", _literal)
    parser.inline.ruler.before("emphasis", "tight_bold", _tight_bold)


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A line may begin with a comparison: >=18, or >65."""
    position = state.bMarks[start] + state.tShift[start]
    return not _COMPARISON.match(state.src, position) and blockquote(state, start, end, silent)


def line_at(state: StateBlock, number: int) -> str:
    if not 0 <= number < state.lineMax:
        return ""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """No list begins with an answer such as "14400.", with a year, or with a term of a column sum."""
    above = line_at(state, start - 1)
    line = line_at(state, start)
    below = line_at(state, start + 1)
    if state.listIndent < 0 and _TERM.fullmatch(line) and not line[0].isdigit():
        goes_on = _RULE.fullmatch(below) or (_TERM.fullmatch(below) and below[0] != line[0])
        if line[0] == "+" or _TERM.fullmatch(above) or goes_on:
            return False
    has_content = below and state.sCount[start + 1] > state.sCount[start]
    if state.listIndent < 0 and (_YEAR.match(line) or (_NUMBER.fullmatch(line) and not has_content)):
        return False
    return list_block(state, start, end, silent)


def _underlined(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The rule under a column sum does not turn the sum into a heading."""
    last = start
    while _TERM.fullmatch(line_at(state, last)):
        last += 1
    is_column_sum = last > start + 1 and _RULE.fullmatch(line_at(state, last))
    return not is_column_sum and lheading(state, start, end, silent)


def _literal(state: StateInline, silent: bool) -> bool:
    length = _literal_length(state)
    if length and not silent:
        state.pending += state.src[state.pos : state.pos + length]
    state.pos += length
    return length > 0


def _literal_length(state: StateInline) -> int:
    text = state.src
    pos = state.pos
    if text[pos] == "\\":
        word_start = text[max(0, pos - 100) : pos].rsplit(" ", 1)[-1]
        word_end = text[pos : pos + 100].split(" ", 1)[0]
        following = text[pos + 1 : pos + 2]
        is_escape = following in _ESCAPABLE and not _PATH_OR_PATTERN.search(word_start + word_end)
        return 0 if is_escape else 1
    if stars := _STARS.match(text, pos):
        return len(stars[0]) if _are_plain(state, stars.end()) else 0
    dunder = _DUNDER.match(text, pos)
    return len(dunder[0]) if dunder else 0


def _are_plain(state: StateInline, end: int) -> bool:
    """Whether the stars up to `end` are an operator or a wildcard."""
    text = state.src
    pos = state.pos
    before = text[pos - 1 : pos] if pos else ""
    after = text[end : end + 1]
    count = end - pos
    # A run that closes emphasis is left to the parser, as in **src/** and **N**ational.
    opened = _open_stars(state)
    closes = not before.isspace() and opened > 0
    if _OPERAND_END.match(before) and _OPERAND_START.match(text, end):
        return not (count == 2 and opened == 2 and not after.isdigit())
    if before + after == "()":
        return True
    if closes:
        return count == 1 and opened == 2 and before.isalnum() and after.isalnum()
    if count == 2 and text.endswith("**/", 0, pos):
        return False
    return bool(
        (count == 1 and before.isalnum() and after.isalnum())
        or (before in " \n/\\(" and _GLOB.match(text, pos))
        or before in ("/", "\\")
        or text.endswith("*.", 0, pos)
    )


def _open_stars(state: StateInline) -> int:
    """How many stars have opened emphasis that is still open."""
    stars = [delimiter for delimiter in state.delimiters[-50:] if delimiter.marker == ord("*")]
    count = 0
    index = 0
    while index < len(stars):
        run = stars[index]
        if run.close and count:
            count -= min(count, run.length)
        elif run.open:
            count += run.length
        index += run.length
    return count


def _tight_bold(state: StateInline, silent: bool) -> bool:
    text = state.src
    pos = state.pos
    stars = _STARS.match(text, pos)
    if silent or not stars or stars[0] != "**":
        return False
    closes = _open_stars(state) == 2
    is_tight = (
        text.endswith(_BOLD_ENDS_WITH, 0, pos) if closes else text.startswith(_BOLD_STARTS_WITH, pos + 2)
    )
    if not is_tight:
        return False
    for _ in range(2):
        state.push("text", "", 0).content = "*"
        state.delimiters.append(Delimiter(ord("*"), 2, len(state.tokens) - 1, -1, not closes, closes))
    state.pos += 2
    return True


def _bare_link(state: StateInline, silent: bool) -> bool:
    scheme = _SCHEME.search(state.pending[-6:]) if state.src[state.pos] == ":" else None
    address = scheme and _ADDRESS.match(state.src, state.pos, state.posMax)
    if silent or state.linkLevel or not (scheme and address):
        return False
    rest = _without_closing(address[0])
    if len(rest) <= len("://"):
        return False
    state.pending = state.pending[: -len(scheme[0])]
    state.push("link_open", "a", 1).attrs = {"href": state.md.normalizeLink(scheme[0] + rest)}
    state.push("text", "", 0).content = scheme[0] + rest
    state.push("link_close", "a", -1)
    state.pos += len(rest)
    return True


def _without_closing(address: str) -> str:
    """A closing bracket belongs to the address only if the address opened it."""
    while True:
        address = address.rstrip("'.,;:!?*~_")
        opener = {")": "(", "]": "["}.get(address[-1:])
        if not opener or address.count(opener) >= address.count(address[-1]):
            return address
        address = address[:-1]
