"""Markdown to HTML. Only the renderer's child imports this."""

from contextlib import suppress
from functools import lru_cache
from html import escape
from typing import Any

import pygments  # type: ignore[import-untyped]
from markdown_it import MarkdownIt
from pygments.formatters.html import HtmlFormatter  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
from pygments.util import ClassNotFound  # type: ignore[import-untyped]

from hearthd.markdown import extras, literal, maths, tables


def to_html(text: str, *, colours: bool = True) -> dict[str, Any]:
    """`settled` is the first `lines` lines, which no added text can change. `rest` is the others."""
    parser = _parser(colours)
    tokens = parser.parse(text)
    for token in tokens:
        if style := token.attrs.pop("style", None):  # The page's policy forbids inline styles.
            token.attrs["class"] = style.removeprefix("text-").replace(":", "-")
    # A block whose first line is still growing may yet join the one before: "2" becomes "2." in a list.
    whole_lines = text.replace("\r\n", "\n").replace("\r", "\n").count("\n")
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    cut, lines = max((start for start in starts if start[1] < whole_lines), default=(0, 0))
    settled = parser.renderer.render(tokens[:cut], parser.options, {})
    rest = parser.renderer.render(tokens[cut:], parser.options, {})
    return {"settled": settled, "lines": lines, "rest": rest}


@lru_cache
def _parser(colours: bool) -> Any:
    options = {"html": False, "breaks": True, "highlight": _highlight if colours else None}
    # A reference lets a later line change an earlier block, and a small text become a huge one.
    parser = MarkdownIt("js-default", options).disable("reference")
    for extend in (literal.install, maths.install, extras.install, tables.install):
        extend(parser)
    parser.validateLink = _is_address  # type: ignore[method-assign]
    parser.add_render_rule("image", _image_as_link)
    return parser


def _is_address(url: str) -> bool:
    """`rows[i](x)` is no link."""
    return url.lower().startswith(("http://", "https://", "mailto:"))


def _image_as_link(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """Loading an image would tell its host what the model chose to put in the address."""
    address = tokens[at].attrs["src"]
    label = renderer.renderInlineAsText(tokens[at].children, options, env) or address
    return f'<a href="{escape(address)}">{escape(label)}</a>'


def _highlight(code: str, language: str, _: str) -> str:
    """An empty result leaves the code plain."""
    lexer = _lexer(language.lower()) if language else None
    return str(pygments.highlight(code, lexer, _formatter())) if lexer else ""


@lru_cache
def _lexer(language: str) -> Any:
    with suppress(ClassNotFound):
        return get_lexer_by_name(language, stripnl=False)
    return None


@lru_cache
def _formatter() -> Any:
    return HtmlFormatter(nowrap=True, classprefix="t-")
