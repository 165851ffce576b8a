"""A bar in a cell's code or maths does not end the cell.

Models leave it unescaped, and the row would lose its end.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table

_SPAN = re.compile(r"`(?! *\|)[^`\n]+`|(?<!\w)\$(?![\s$])(?:(?! \| )[^$\n])+(?<!\s)\$(?!\d)")
_HIDDEN = "\0"  # The parser has already replaced any in the text.


def install(parser: MarkdownIt) -> None:
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    source, first = state.src, len(state.tokens)
    if "bars_hidden" not in state.env:
        state.env["bars_hidden"] = _SPAN.sub(lambda span: re.sub(r"(?<!\\)\|", _HIDDEN, span[0]), source)
    state.src = state.env["bars_hidden"]
    found = table(state, start, end, silent)
    state.src = source
    for token in state.tokens[first:]:
        token.content = token.content.replace(_HIDDEN, "|")
    return found
