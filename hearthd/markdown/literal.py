"""Keeps text that only looks like Markdown as it is: products, file names, Windows paths and addresses."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote, lheading, list_block
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter

_CURRENCY = r"[$¢-¥฿\u20a0-\u20cf]"
# The start of a number or an amount, in bold or not: 5, -5, (.5), ½, US$ 5.
NUMBER = re.compile(rf"[*_(]*[-+−±~≈]?(?:[A-Z]{{0,2}}{_CURRENCY} ?-?)?\.?[\d¼-¾⅐-⅞]")

_OPERAND_END = re.compile(rf"[A-Za-z0-9)\]}}²³π%]|{_CURRENCY}")
_OPERAND_START = re.compile(rf"[A-Za-z0-9(\[{{π]|(?:[-.]|{_CURRENCY})[0-9]")
_COMPARISON = re.compile(rf">=|>+ *(?!\d+[.)] +\S){NUMBER.pattern}")
_MARKER = re.compile(r"[-+*]|\d+[.)]")
_TERM = re.compile(rf"(?:[-+−*×÷/=] *)?{NUMBER.pattern}")
_UNDERLINE = re.compile(r"-{3,}|={3,}")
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
    """A line may begin with a comparison: >=18, or > 65. A quoted numbered list is none."""
    return not _COMPARISON.match(line_at(state, start)) and blockquote(state, start, end, silent)


def line_at(state: StateBlock, number: int) -> str:
    if not 0 <= number < state.lineMax:
        return ""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A marker begins a list if it is the first on its line, has content, and continues no column sum."""
    line = line_at(state, start)
    is_inside_block = state.sCount[start] >= state.blkIndent
    if not is_inside_block:  # The next item of a list that has begun.
        return list_block(state, start, end, silent)
    line_start = state.bMarks[start]
    follows_marker = state.src[line_start : line_start + state.tShift[start]].strip()
    has_content_below = line_at(state, start + 1) and state.sCount[start + 1] > state.sCount[start]
    is_empty = _MARKER.fullmatch(line) and not has_content_below
    interrupts = silent and state.parentType == "paragraph"
    continues_sum = interrupts and _TERM.match(line_at(state, start - 1)) and _TERM.match(line)
    return not (follows_marker or is_empty or continues_sum) and list_block(state, start, end, silent)


def _underlined(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A heading is one line that begins with no number, so the rule under a column sum makes none."""
    is_heading = _UNDERLINE.fullmatch(line_at(state, start + 1)) and not _TERM.match(line_at(state, start))
    return bool(is_heading) and lheading(state, start, min(start + 2, end), silent)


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
