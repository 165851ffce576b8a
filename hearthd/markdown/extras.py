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
    numbers: dict[int, int | None] = {}  # The last one written in each open list, by its items' level.
    for at, token in enumerate(tokens):
        if token.type == "ordered_list_open":
            numbers[token.level + 1] = None
        elif token.type == "list_item_open" and token.info:
            before, numbers[token.level] = numbers[token.level], int(token.info)
            if before is not None and int(token.info) not in (before, before + 1):
                token.attrs["value"] = int(token.info)
        elif token.children and tokens[at - 1].tag in ("td", "th"):
            token.children = [each for child in token.children for each in _broken(child)]
        elif token.children and tokens[at - 2].type == "list_item_open":
            first = token.children[0]
            if first.type == "text" and (task := _TASK.match(first.content)):
                first.content = first.content[task.end() :]
                tokens[at - 2].attrs["class"] = "task-open" if task[1] == " " else "task-done"


def _broken(token: Token) -> list[Token]:
    if token.type != "text":
        return [token]
    lines = [Token("text", "", 0, content=line) for line in _BREAK.split(token.content)]
    return [each for line in lines for each in (Token("hardbreak", "br", 0), line)][1:]
