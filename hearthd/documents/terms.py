"""The terms by which a search matches a question to a passage, in any language."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any

from hearthd.store.search import UNSPACED, words_of

# A word's first letters stand in for its stem. That needs no knowledge of the passage's language.
_PREFIX_LETTERS = 5
_HANGUL = re.compile("[\uac00-\ud7a3]+")
_HEBREW_PARTICLES = re.compile("^ו?ש?[בלמכ]?ה?(?=[\u05d0-\u05ea]{3})")
_LETTERS_OR_DIGITS = re.compile(r"\d+|\D+")
_CODE_LETTER = re.compile(r"\d-?([a-z])\b")  # The B of HX48213B is a word in some languages.
_SNOWBALL = {"LATIN": "english", "CYRILLIC": "russian", "ARABIC": "arabic", "DEVANAGARI": "hindi"}
# Published lists for English hold words like "bill" and "home", which a household asks about.
_ENGLISH = """
a about am an and any are as at be been by can could did do does for from get had has have he her him his how
i if in is it its many me much my of on or our please say says she should tell that the their them there they
this to us was we were what whats when where which who whom whose why will with would you your
"""


@dataclass(frozen=True)
class QuestionWord:
    terms: tuple[str, ...]  # The word itself, and its looser forms.
    is_common: bool  # It is in most questions of its language, so it shows no subject.


def terms_of(text: str) -> list[str]:
    return [term for word in _words(text) for term in _forms(word)]


def question_words(question: str) -> list[QuestionWord]:
    words = list(dict.fromkeys(_words(question)))
    common = max(_common_words(), key=lambda language: sum(word in language for word in words))
    common -= set(_CODE_LETTER.findall(question.lower()))
    return [QuestionWord(_forms(word), word in common) for word in words]


def _words(text: str) -> list[str]:
    """Scripts without spaces go by pairs of characters. So does Korean, which joins particles to words."""
    words = []
    for folded in words_of(text):
        for word in _HANGUL.sub(r" \g<0> ", unicodedata.normalize("NFC", folded)).split():
            if UNSPACED.match(word) or _HANGUL.match(word):
                words += [word[start : start + 2] for start in range(max(1, len(word) - 1))]
            elif word.isalpha() or not any(map(str.isdigit, word)):
                words.append(word)
            else:  # HX48213B is also written HX-48213-B.
                words += _LETTERS_OR_DIGITS.findall(word)
    return words


def _forms(word: str) -> tuple[str, ...]:
    if len(word) < 3 or word.isdigit():
        return (word,)
    language = _SNOWBALL.get(unicodedata.name(word[0], " ").partition(" ")[0])
    stem = _stemmer(language).stemWord(word) if language else _HEBREW_PARTICLES.sub("", word)
    if len(word) < _PREFIX_LETTERS:
        return (stem,)
    return stem, f"{stem[:_PREFIX_LETTERS]}0"  # No word mixes letters and digits, so this is no word.


@cache
def _stemmer(language: str) -> Any:
    import Stemmer  # type: ignore[import-not-found]

    return Stemmer.Stemmer(language)


@cache
def _common_words() -> list[frozenset[str]]:
    """For each language. English comes first, and so wins a tie."""
    import stopwordsiso

    languages = [frozenset(_ENGLISH.split())]
    for language in sorted(stopwordsiso.langs() - {"en"}):
        languages.append(frozenset(_words(" ".join(stopwordsiso.stopwords(language)))))
    return languages
