"""TeX between $, $$, \\( \\) or \\[ \\], as MathML."""

import re
from functools import partial
from html import escape, unescape
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from hearthd.markdown.literal import line_at

_INLINE = re.compile(
    r"(?<!\$)\$\$(?![),])(?P<dollars>[^$`]{1,4000})\$\$(?!\$)"
    r"|\\\[(?P<brackets>[^`]{1,4000}?)\\\]"
    r"|\\\((?P<round>[^`]{1,4000}?)\\\)"
    # As in Pandoc, so that prices and shell variables stay text.
    r'|(?<![A-Za-z0-9/])\$(?P<dollar>(?![\s,.;:!?)])(?:\\.|[^$\\`\n]){1,1000}(?<![\s(/:,"]))\$'
    r"(?:(?=th\b)|(?![A-Za-z0-9${]))"
    r"|\$ (?P<spaced>(?=[^$`\n]{0,1000}?(?:\\[a-z]{2}|\w\^))[^$`\n]{1,1000}) \$(?!\w)"
)
_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{3,} [A-Za-z]{3,}|[\u3040-\u9fff]")
_WORD = re.compile(r" [A-Za-z]{3,} ")
_PRICE = re.compile(r"\d[\d.,]*[kKmM]? \(?[a-z]{2,} ")
# One amount after the first $ and another before the second, with no variable or command between them.
_TWO_PRICES = re.compile(r"-?[\d.,]++(?: [A-Za-z]{2,}|[^A-Za-z\\^_{])++(?<=\d)")
_SIGNS = re.compile(r"[\\^_=+<>]")
_UNDRAWN = re.compile(r"\\(hline|not)\b")  # Chromium would leave out the line or the stroke.
_COMMAND = re.compile(r"\\[A-Za-z]")
_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|stretchy|fence|form|accent|accentunder|linethickness"
    "|[lr]space|(min|max)size|width|height|depth|movablelimits|columnalign|notation"
)


def install(parser: MarkdownIt) -> None:
    parser.block.ruler.before("fence", "maths", _block, {"alt": ["paragraph", "blockquote", "list"]})
    parser.inline.ruler.after("text", "maths", _inline)
    parser.add_render_rule("maths", _render)


def _inline(state: StateInline, silent: bool) -> bool:
    match = _INLINE.match(state.src, state.pos, state.posMax)
    if not match or not match.lastgroup:
        return False
    kind = match.lastgroup
    tex = match[kind]
    if _is_plain_text(kind, tex):
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content = tex
        token.markup = match[0]
        token.block = kind in ("dollars", "brackets")
    state.pos = match.end()
    return True


def _is_plain_text(kind: str, tex: str) -> bool:
    """Whether the text between delimiters only looks like maths. `kind` names a group of `_INLINE`."""
    if kind == "dollar" and _TWO_PRICES.fullmatch(tex):
        return True
    padded = tex != tex.strip()
    if kind == "brackets":
        if not padded and not _SIGNS.search(tex):  # "\[1\]" is a citation.
            return True
    elif "\\" not in tex and _PROSE.search(tex):
        return True
    if kind == "round":  # "\(a\|b\)" is a pattern.
        return (tex.count("\\|") % 2 == 1 and not padded) or ".*" in tex
    # "$5 for tea and 6$" is a sentence.
    return bool(_WORD.search(tex) or _PRICE.match(tex)) and not _SIGNS.search(tex)


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Lines of TeX can look like lists and headings.

    An open block ends at a blank line, as a paragraph does.
    """
    line = partial(line_at, state)
    first = line(start)
    closer = _CLOSERS.get(first[:2])
    begun = first[2:]
    if not closer or state.is_code_block(start) or (begun and (closer in begun or not _SIGNS.search(begun))):
        return False
    if silent:
        return True
    last = start + 1
    closed = False
    while not closed and last < end and line(last) and state.sCount[last] >= state.blkIndent:
        closed = closer in line(last)
        last += 1
    source = "\n".join(map(line, range(start, last)))
    tex, _, after = source[2:].partition(closer)
    state.push("paragraph_open", "p", 1).map = [start, last]
    token = state.push("maths", "math", 0)
    token.content = tex if closed else ""
    token.markup = source[: len(source) - len(after)]
    if after:
        token = state.push("inline", "", 0)
        token.content = after
        token.children = []
    state.push("paragraph_close", "p", -1)
    state.line = last
    return True


def _render(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """What cannot be converted is shown as it was written."""
    token = tokens[at]
    # The converter knows align* but not aligned, which means the same.
    tex = re.sub(r"\\(begin|end)\{(aligned|align|gathered)\}", r"\\\1{align*}", token.content)
    tex = re.sub(r"(?<!\\)%", r"\\%", tex)  # A model means per cent, and not a comment.
    tex = re.sub(r"\\not *=", r"\\neq ", tex)
    tex = re.sub(r"\\not *\\in\b", r"\\notin ", tex)
    try:
        if tex.strip() and not _UNDRAWN.search(tex):
            tree = convert_to_element(tex, display="block" if token.block else "inline")
            # The converter passes an unknown command on as text.
            if not _COMMAND.search("".join(tree.itertext())):
                return _markup(tree)
    except Exception:  # The converter has a dozen errors of its own, with no common base.
        pass
    return escape(token.markup).replace("\n", "<br>")


def _markup(element: Element) -> str:
    """The converter's own writer leaves text unescaped."""
    attributes = "".join(
        f' {name}="{escape(value)}"' for name, value in element.items() if _ATTRIBUTES.fullmatch(name)
    )
    text = re.sub(r"\\([%$&#_])", r"\1", element.text or "")  # The converter leaves these in \text.
    inside = escape(unescape(text)) + "".join(map(_markup, element))
    # Chromium lacks menclose, so the page's style draws `notation`.
    tag = element.tag.replace("menclose", "mrow")
    return f"<{tag}{attributes}>{inside}</{tag}>"
