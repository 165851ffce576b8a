"""What models write beyond CommonMark: task lists, <br> in a table's cell, and lists that skip numbers."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_TASK = re.compile(r"\[([ xX])\] ")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)


def install(parser: MarkdownIt) -> None:
    parser.core.ruler.push("extras", _extras)


def _extras(state: StateCore) -> None:
    tokens = state.tokens
    items: dict[int, list[Token]] = {}  # The items of each open ordered list, by their level.
    for index, token in enumerate(tokens):
        if token.type == "list_item_open" and token.info:
            items.setdefault(token.level, []).append(token)
        elif token.type == "ordered_list_close":
            _keep_numbers(items.pop(token.level + 1))
        elif token.children and tokens[index - 1].tag in ("td", "th"):
            token.children = [part for child in token.children for part in _broken(child)]
        elif token.children and tokens[index - 2].type == "list_item_open":
            first = token.children[0]
            task = _TASK.match(first.content) if first.type == "text" else None
            if task:
                first.content = first.content[task.end() :]
                tokens[index - 2].attrs["class"] = "task-open" if task[1] == " " else "task-done"


def _keep_numbers(items: list[Token]) -> None:
    """Items that all have the same number are counted up. Otherwise each keeps its written number."""
    numbers = [int(item.info) for item in items]
    if len(set(numbers)) == 1:
        return
    for item, number, before in zip(items[1:], numbers[1:], numbers, strict=False):
        if number != before + 1:
            item.attrs["value"] = number


def _broken(token: Token) -> list[Token]:
    if token.type != "text":
        return [token]
    first, *rest = [Token("text", "", 0, content=line) for line in _BREAK.split(token.content)]
    parts = [first]
    for line in rest:
        parts += [Token("hardbreak", "br", 0), line]
    return parts
