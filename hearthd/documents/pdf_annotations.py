"""What was added onto a PDF page: the answers on a form, typed text and comments."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

from hearthd.documents.common import comment, one_line, tick
from hearthd.documents.pdf_geometry import upright
from hearthd.documents.pdf_tables import Box

_MARKS = {
    raw.FPDF_ANNOT_HIGHLIGHT: "Highlighted",
    raw.FPDF_ANNOT_UNDERLINE: "Underlined",
    raw.FPDF_ANNOT_SQUIGGLY: "Underlined",
    raw.FPDF_ANNOT_STRIKEOUT: "Struck out",
}
_UNREAD = {
    raw.FPDF_ANNOT_INK: "handwriting",
    raw.FPDF_ANNOT_STAMP: "stamps",
    raw.FPDF_ANNOT_FILEATTACHMENT: "attached files",
    raw.FPDF_ANNOT_SOUND: "recordings",
    raw.FPDF_ANNOT_MOVIE: "recordings",
    raw.FPDF_ANNOT_SCREEN: "recordings",
    raw.FPDF_ANNOT_RICHMEDIA: "recordings",
}
_WORDLESS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)  # A pop-up repeats its parent's comment.
_TICKS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)


@dataclass(frozen=True)
class Answer:
    box: Box
    name: str = ""  # Its field's, for when the page has no label near it.
    is_tick: bool = False


@dataclass
class Annotations:
    answers: list[Answer] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


def annotations_of(page: Any, textpage: Any, form: Any) -> Annotations:
    found = Annotations()
    rectangle = raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(note)
        if kind not in _WORDLESS and not raw.FPDFAnnot_GetFlags(note) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            raw.FPDFAnnot_GetRect(note, rectangle)
            left, right = sorted((rectangle.left, rectangle.right))
            bottom, top = sorted((rectangle.bottom, rectangle.top))
            box = upright(left, bottom, right, top, page.get_rotation())
            contents = one_line(_string(raw.FPDFAnnot_GetStringValue, note, b"Contents"))
            if kind == raw.FPDF_ANNOT_WIDGET:
                found.answers.append(_answer(note, form, box))
            elif kind == raw.FPDF_ANNOT_FREETEXT:
                found.answers.append(Answer(box._replace(text=contents)))
            elif kind in _MARKS:
                marked = one_line(textpage.get_text_bounded(left, bottom, right, top))
                remark = comment(None, contents) if contents else ""
                found.comments.append(one_line(f"{_MARKS[kind]}: {marked}{remark}"))
            elif contents:
                found.comments.append(f"Comment: {contents}")
            if kind in _UNREAD:
                found.unread.append(_UNREAD[kind])
        raw.FPDFPage_CloseAnnot(note)
    found.answers = [answer for answer in found.answers if answer.box.text]
    return found


def _answer(widget: Any, form: Any, box: Box) -> Answer:
    own = partial(_string, raw.FPDFAnnot_GetStringValue, widget)
    state = own(b"AS")
    if form:
        value = _chosen(widget, form) or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        name = _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
        is_tick = raw.FPDFAnnot_GetFormFieldType(form, widget) in _TICKS
    else:  # Without a form, only a field that is its own widget can be read.
        value = own(b"V")
        label = own(b"TU")
        name = own(b"T")
        is_tick = bool(state)
    text = tick((state or value) not in ("", "Off")) if is_tick else one_line(value)
    return Answer(box._replace(text=text), label or name, is_tick)


def _chosen(widget: Any, form: Any) -> str:
    """A list shows its options' labels, while its value may be a code."""
    options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
    chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]
    return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen)


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")
