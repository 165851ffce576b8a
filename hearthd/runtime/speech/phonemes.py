"""Turns text into a voice's phonemes. espeak-ng is GPL, so it runs as a program and is never imported."""

import re
import subprocess
import unicodedata
from types import MappingProxyType
from typing import Any

from hearthd.errors import HearthError

# espeak-ng drops the punctuation that makes the voice pause or ask. So it gets the text between the marks.
_PHRASE = re.compile(r"(.+?)(?:([,;:!?])[\"'”’)]*\s+|([,;:.!?])[\"'”’)]*$|$)", re.DOTALL)
# The voices know only the ASCII marks.
_OTHER_MARKS = str.maketrans(
    {"，": ", ", "、": ", ", "；": "; ", "：": ": ", "。": ". ", "！": "! ", "？": "? ", "।": ". ", "؟": "? "}
)
# espeak-ng takes control characters for commands, and double brackets for phonemes.
_NOT_TEXT = re.compile(r"[\x00-\x1f\[\]]")
_LANGUAGE_SWITCH = re.compile(r"\([a-z-]+\)")
# espeak-ng's plain Mandarin turns characters into pinyin, and then reads the pinyin as English.
_ESPEAK_VOICES = MappingProxyType({"cmn": "cmn-latn-pinyin", "zh": "cmn-latn-pinyin"})


def phonemes_of(text: str, config: dict[str, Any]) -> list[str]:
    """`config` is the voice's JSON file. Phonemes that the voice lacks are left out."""
    voice = config["espeak"]["voice"]
    text = _NOT_TEXT.sub(" ", text).translate(_OTHER_MARKS).strip()
    phrases = []
    for words, *marks in _PHRASE.findall(text):
        if sounds := _espeak(words, _ESPEAK_VOICES.get(voice, voice)):
            phrases.append(sounds + "".join(marks))
    spelling = unicodedata.normalize("NFD", " ".join(phrases))
    # A phoneme is one character, except that some voices take a diphthong as one phoneme.
    clusters = sorted(map("".join, config.get("vowel_clusters") or ()), key=len, reverse=True)
    phonemes = re.findall("|".join([*map(re.escape, clusters), "."]), spelling)
    return [phoneme for phoneme in phonemes if phoneme in config["phoneme_id_map"]]


def _espeak(words: str, voice: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-b", "1", "-v", voice, "--stdin"]
    result = subprocess.run(command, input=f"{words}\n".encode(), capture_output=True, check=False)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()
        raise HearthError(f"espeak-ng failed: {cause}", status=500, code="model_error")
    return " ".join(_LANGUAGE_SWITCH.sub("", result.stdout.decode(errors="replace")).split())
