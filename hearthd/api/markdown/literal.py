"""Keeps text that only looks like Markdown as it is: products, file names, Windows paths and addresses."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

_OPERAND_END = re.compile(r"[A-Za-z0-9)\]}²³π]")
_OPERAND_START = re.compile(r"[A-Za-z0-9(\[{π]|[-.][0-9]")
_STARS = re.compile(r"\*+")
_GLOB = re.compile(r"\*+(?=\.\w|\.\*|/\*)")
_DUNDER = re.compile(r"__[a-z][a-z0-9_]*__")
_ESCAPABLE = set("*_`~|#$<>")
_PATH_OR_PATTERN = re.compile(r"\\[\w\\.](?<!_)|[A-Za-z]:\\|\.\\")
_SCHEME = re.compile(r"(?<![A-Za-z0-9])https?$", re.IGNORECASE)
# It ends at a space, a quote, or the punctuation of Chinese, Japanese or Arabic.
_ADDRESS = re.compile(r'://[^\s<>"`“”‘’«»…،؛؟\u3000-\u303f\uff00-\uff65]+')


def install(parser: MarkdownIt) -> None:
    parser.disable("entity")  # "Write &lt; for <" must not become "Write < for <".
    parser.inline.ruler.before("escape", "bare_link", _bare_link)
    parser.inline.ruler.before("escape", "literal", _literal)


def _literal(state: StateInline, silent: bool) -> bool:
    length = _literal_length(state)
    if length and not silent:
        state.pending += state.src[state.pos : state.pos + length]
    state.pos += length
    return length > 0


def _literal_length(state: StateInline) -> int:
    text, at = state.src, state.pos
    before = text[at - 1 : at] if at else ""
    if text[at] == "\\":
        word = text[max(0, at - 100) : at].rsplit(" ", 1)[-1] + text[at : at + 100].split(" ", 1)[0]
        is_escape = text[at + 1 : at + 2] in _ESCAPABLE and not _PATH_OR_PATTERN.search(word)
        return 0 if is_escape else 1
    if stars := _STARS.match(text, at):
        is_operator = _OPERAND_END.match(before) and _OPERAND_START.match(text, stars.end())
        opens_nothing = not before or before in " \n/\\("
        is_glob = (
            (opens_nothing and _GLOB.match(text, at))
            or before in ("/", "\\")
            or text[max(0, at - 2) : at] == "*."
        )
        # A run that closes emphasis is left to the parser, as in **src/**.
        closes = (
            not before.isspace()
            and sum(each.marker == ord("*") and (each.open - each.close) for each in state.delimiters[-50:])
            > 0
        )
        return len(stars[0]) if is_operator or (is_glob and not closes) else 0
    return len(dunder[0]) if (dunder := _DUNDER.match(text, at)) else 0


def _bare_link(state: StateInline, silent: bool) -> bool:
    scheme = _SCHEME.search(state.pending[-6:]) if state.src[state.pos] == ":" else None
    found = scheme and _ADDRESS.match(state.src, state.pos, state.posMax)
    if silent or state.linkLevel or not (scheme and found):
        return False
    rest = _without_closing(found[0])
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
        address = address.rstrip("'.,;:!?*~")
        opener = {")": "(", "]": "["}.get(address[-1:])
        if not opener or address.count(opener) >= address.count(address[-1]):
            return address
        address = address[:-1]
