"""Rewrites an RTF file so that anydoc gives its headers, footers, comments, answers and raised digits."""

import re

from hearthd.documents.common import LOWERED, RAISED, Extras, tick

_ASIDE = re.compile(r"\{(?:\\\*)?\\(header|footer|annotation)[lrf]?(?![a-z]) ?")
_FIELD = re.compile(r"\{\\field(?![a-z])")
_SCRIPT = re.compile(
    r"(\\(super|sub|up[1-9]\d*|dn[1-9]\d*)(?![a-z\d])"
    r"(?:\\[a-z]+-?\d*+|\s|\{\\\*[^{}]*\})*+)"  # Other formatting, and bookmarks.
    r"([-+]?\d+[-+]?|n)(?= ?[{}\\])"
)
_WORD_ART = re.compile(r"\{\\sn gtextUNICODE\}\s*\{\\sv ([^{}]*)\}")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNSET = "25"  # As a field's result, it means that the default holds.


def prepare(data: bytes, extras: Extras) -> bytes:
    source = data.decode("latin-1")  # One character for each byte. anydoc applies the code page.
    source = _SCRIPT.sub(_spelt, source)
    source = _FIELD.sub(lambda field: _answer(field.string, field.start()) + field[0], source)
    extras.unread["embedded file"] += len(re.findall(r"\\objdata(?![a-z])", source))
    pieces = []
    margins = [f"Watermark or WordArt: {text}" for text in _WORD_ART.findall(source)]
    position = 0
    for aside in _ASIDE.finditer(source):
        if aside.start() < position:
            continue
        pieces.append(source[position : aside.start()] + "{}")  # A brace may have ended a control word.
        position = _group_end(source, aside.start())
        content = source[aside.end() : position - 1]
        if aside[1] == "annotation":
            content = re.sub(r"\\pard?(?![a-z])", " ", content)
            pieces.append(f" (Comment: {{{content}}}) ")
        elif _has_text(content):
            margins.append(f"{aside[1].capitalize()}: {{{content}}}")
    body, brace, rest = ("".join(pieces) + source[position:]).rpartition("}")
    ending = "".join(rf"\par\pard\plain {margin}" for margin in dict.fromkeys(margins))
    return (body + ending + brace + rest).encode("latin-1")


def _has_text(content: str) -> bool:
    return bool(re.sub(r"\\(?!u-?\d)[a-z]+-?\d*|[{}\s]", "", content))


def _group_end(source: str, start: int) -> int:
    depth = 0
    for token in _BRACE.finditer(source, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    return len(source)


def _answer(source: str, start: int) -> str:
    """The tick or the choice of the form field that starts there."""
    field = source[start : _group_end(source, start)]
    settings = dict(re.findall(r"\\ff(type|res|defres)(\d+)", field))
    result = settings.get("res", _UNSET)
    chosen = int(settings.get("defres", 0) if result == _UNSET else result)
    if settings.get("type") == "1":
        return _escaped(tick(bool(chosen)))
    entries = re.findall(r"\\ffl ([^{}]*)", field)
    return f"{{{entries[chosen]}}}" if chosen < len(entries) else ""


def _spelt(run: re.Match[str]) -> str:
    start, way, digits = run.groups()
    return start + _escaped(digits.translate(RAISED if way.startswith(("super", "up")) else LOWERED))


def _escaped(text: str) -> str:
    return "{\\uc1" + "".join(f"\\u{ord(character)}?" for character in text) + "}"
