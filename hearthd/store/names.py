"""What may name a person, a key or a library."""

import re
import unicodedata

from hearthd.errors import HearthError

# Persian and Sinhala spell with the two joiners.
_NAME = re.compile(r"\w[\w .@'’&+!?:#/\u200c\u200d–-]{0,63}")


def marks_as_letters(name: str) -> str:
    """For matching a name. Many scripts write their vowels as marks, which are not word characters."""
    return "".join("a" if unicodedata.category(char).startswith("M") else char for char in name)


def check_name(name: str, what: str) -> str:
    if not _NAME.fullmatch(marks_as_letters(name[:65])):
        raise HearthError(
            f"{name[:80]!r} cannot name a {what}: use up to 64 letters, digits, spaces or "
            ". @ ' & + ! ? : # / - _"
        )
    return name


def folded(name: str) -> str:
    """The same for names that differ only in case, or in how their accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()
