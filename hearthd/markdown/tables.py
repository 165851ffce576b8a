"""Keeps all of a table's text.

Models leave a bar in code or maths unescaped, and write rows with more cells than the head has.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine, table

_SPAN = re.compile(r"`(?! *\|)[^`\n]+`|(?<!\w)\$(?![\s$])(?:(?! \| )[^$\n])+(?<!\s)\$(?!\d)")
_HIDDEN = "\0"  # Stands in for a bar. The parser has already replaced any NUL in the text.


def install(parser: MarkdownIt) -> None:
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    source = state.src
    first = len(state.tokens)
    if "bars_hidden" not in state.env:
        state.env["bars_hidden"] = _SPAN.sub(lambda span: re.sub(r"(?<!\\)\|", _HIDDEN, span[0]), source)
    state.src = state.env["bars_hidden"]
    is_table = table(state, start, end, silent)
    _keep_extra_cells(state, first)
    state.src = source
    for token in state.tokens[first:]:
        token.content = token.content.replace(_HIDDEN, "|")
    return is_table


def _keep_extra_cells(state: StateBlock, first: int) -> None:
    """Cells beyond the head's columns join their row's last cell."""
    tokens = state.tokens[first:]
    columns = sum(token.type == "th_open" for token in tokens)
    for index, token in enumerate(tokens):
        if token.type == "tr_open" and token.map:
            cells = escapedSplit(getLine(state, token.map[0]).strip().removeprefix("|"))
            last = tokens[index + 3 * columns - 1]  # A cell is three tokens, with its text in the middle.
            extra = [cell.strip() for cell in cells[columns:] if cell.strip()]
            last.content = " | ".join([last.content, *extra])
