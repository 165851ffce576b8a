"""Word, Excel, PowerPoint, OpenDocument, RTF and EPUB files as Markdown. For the decoder's process."""

import io
import re
import zipfile
from functools import partial

import anydoc

from hearthd import limits
from hearthd.documents.common import LOCKED, LOWERED, RAISED, SCRIPT
from hearthd.errors import HearthError

_SWELLS = "swells to too much when it is unpacked. Send a part of it"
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


def to_markdown(data: bytes) -> str:
    try:
        text = anydoc.to_markdown_bytes(_with_scripts_spelt(data) if data.startswith(b"PK") else data)
    except anydoc.EncryptedError:
        raise HearthError(LOCKED) from None
    except anydoc.ResourceLimitError:
        raise HearthError(_SWELLS) from None
    except anydoc.UnsupportedError:
        raise HearthError(
            "is an archive, or in a format that hearthd cannot read. Save it as a PDF"
        ) from None
    return re.sub(r'<a id="[^"]*"></a>\n*', "", text).strip()


def _with_scripts_spelt(data: bytes) -> bytes:
    """anydoc drops raised and lowered formatting, which would make 3² into 32. Unicode can spell both."""

    def spelt(run: re.Match[str], styles: dict[str, str] | None = None) -> str:
        way = styles.get(run["way"]) if styles else run["way"]
        if way is None:
            return run[0]
        digits = run["digits"].translate(LOWERED if way in ("sub", "-") else RAISED)
        return run[0].removesuffix(run["digits"]) + digits

    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(copy, "w") as new:
        if sum(part.file_size for part in old.infolist()) > limits.UNPACKED_BYTES:
            raise HearthError(_SWELLS)
        for part in old.infolist():
            if part.flag_bits & 1:  # The part is encrypted.
                raise HearthError(LOCKED)
            content = old.read(part)
            if part.filename.endswith(("xml", "html", "htm")):
                text = content.decode(errors="surrogateescape")
                for start in _SCRIPT_STARTS:
                    text = re.sub(f"{start}(?P<digits>{SCRIPT})(?= ?<)", spelt, text)
                if styles := dict(_SCRIPT_STYLE.findall(text)):
                    span = f'<text:span text:style-name="(?P<way>[^"]+)">(?P<digits>{SCRIPT})(?= ?<)'
                    text = re.sub(span, partial(spelt, styles=styles), text)
                content = text.encode(errors="surrogateescape")
            new.writestr(part.filename, content)
    return copy.getvalue()
