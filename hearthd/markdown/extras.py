"""What models write beyond CommonMark: task lists, <br> in a table's cell, and list markers that matter."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from hearthd.markdown.literal import NUMBER

_TASK = re.compile(r"\[([ xX])\] ")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)


def install(parser: MarkdownIt) -> None:
    parser.core.ruler.push("extras", _extras)


def _extras(state: StateCore) -> None:
    tokens = state.tokens
    items: dict[int, list[Token]] = {}  # The items of each open list, by their level.
    signed: set[int] = set()  # The levels of the open lists whose bullets could be signs.
    for index, token in enumerate(tokens):
        if token.type == "list_item_open":
            items.setdefault(token.level, []).append(token)
            if _could_be_sign(token.markup, tokens[index + 1 : index + 3]):
                signed.add(token.level)
        elif token.type == "ordered_list_close":
            numbered = items.pop(token.level + 1)
            _keep_numbers(numbered)
            _keep_markers(numbered)
        elif token.type == "bullet_list_close":
            bulleted = items.pop(token.level + 1)
            if token.level + 1 in signed:
                signed.remove(token.level + 1)
                _keep_markers(bulleted)
        elif token.children and tokens[index - 1].tag in ("td", "th"):
            token.children = [part for child in token.children for part in _broken(child)]
        elif token.children and tokens[index - 2].type == "list_item_open":
            first = token.children[0]
            task = _TASK.match(first.content) if first.type == "text" else None
            if task:
                first.content = first.content[task.end() :]
                tokens[index - 2].attrs["class"] = "task-open" if task[1] == " " else "task-done"


def _could_be_sign(marker: str, following: list[Token]) -> bool:
    """`following` is the item's first two tokens: a paragraph's opening and its text, or a code block."""
    text = following[0].content.lstrip() or following[1].content
    if not NUMBER.match(text):
        return False
    if marker == "*":  # "* 3" may multiply, but "* 3 eggs" is how many models write a recipe.
        return not any(character.isalpha() for character in text.partition("\n")[0])
    return marker in ("-", "+")


def _keep_markers(items: list[Token]) -> None:
    """The page shows these in place of its own, so nobody has to tell a bullet from a minus."""
    for item in items:
        item.attrs["data-marker"] = item.info + item.markup


def _keep_numbers(items: list[Token]) -> None:
    """For clients that ignore `data-marker`. Items that all have the same number are counted up."""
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
