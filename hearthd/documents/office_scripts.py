"""Spells raised and lowered digits in a zipped office file. anydoc drops that look, so 3² would be 32."""

import re
from functools import partial

from hearthd.documents.common import LOWERED, RAISED, SCRIPT

# A run of raised or lowered digits: in Word and Excel, in PowerPoint, and in an EPUB.
_TO_WORD_TEXT = r'"\s*/>(?:<(?!/?(?:w:)?[rt][ >])[^>]*>)*<(?:w:)?t(?: [^>]*)?>'
_SCRIPT_STARTS = (
    r'vertAlign (?:w:)?val="(?P<way>su[pb])\w+' + _TO_WORD_TEXT,
    r'w:position w:val="(?P<way>-?)[1-9]\d*' + _TO_WORD_TEXT,
    r' baseline="(?P<way>-?)[1-9]\d*"[^>]*>(?:<(?!/?a:[rt]>)[^>]*>)*<a:t>',
    r"<(?P<way>su[pb])(?: [^>]*)?>",
)
# OpenDocument names a style, which says elsewhere that it is raised or lowered.
_SCRIPT_STYLE = re.compile(
    r'<style:style style:name="([^"]+)"[^>]*><style:text-properties [^>]*text-position="(sub|-|super|[1-9])'
)


def with_scripts_spelt(part: bytes) -> bytes:
    text = part.decode(errors="surrogateescape")
    for start in _SCRIPT_STARTS:
        text = re.sub(f"{start}(?P<digits>{SCRIPT})(?= ?<)", _spelt, text)
    if styles := dict(_SCRIPT_STYLE.findall(text)):
        span = f'<text:span text:style-name="(?P<way>[^"]+)">(?P<digits>{SCRIPT})(?= ?<)'
        text = re.sub(span, partial(_spelt, styles=styles), text)
    return text.encode(errors="surrogateescape")


def _spelt(run: re.Match[str], styles: dict[str, str] | None = None) -> str:
    way = styles.get(run["way"]) if styles else run["way"]
    if way is None:
        return run[0]
    digits = run["digits"].translate(LOWERED if way in ("sub", "-") else RAISED)
    return run[0].removesuffix(run["digits"]) + digits
