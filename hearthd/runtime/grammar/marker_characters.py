"""Lets parsers and grammars treat a marker alike whether it is one special token or ordinary text."""

import json
import re
from collections.abc import Iterable, Mapping

from hearthd.runtime.llama.vocab import Vocab

_FIRST = 0xD800  # Lone surrogates: decoded text never holds one, so a marker cannot be forged by spelling it.
_STAND_IN = re.compile("([\ud800-\ud8ff])")


def ordinary_tokens(vocab: Vocab, special: frozenset[int], text: str) -> list[int]:
    """Tokens that spell the text without a special one or an added space."""
    tokens = [token for chunk in vocab.chunks(text, special=False, continued=True) for token in chunk]
    if special.isdisjoint(tokens) or len(text) == 1:
        return tokens
    half = len(text) // 2
    return ordinary_tokens(vocab, special, text[:half]) + ordinary_tokens(vocab, special, text[half:])


class MarkerCharacters:
    """In the text that parsers read, each marker that is a special token is one stand-in character."""

    def __init__(self, vocab: Vocab, special: Mapping[str, int], in_use: Iterable[str]) -> None:
        self._vocab = vocab
        self._special = frozenset(special.values())
        phrases = "\n".join(in_use)
        markers = sorted((text for text in special if text in phrases), key=len, reverse=True)
        self._stand_ins = {text: chr(_FIRST + index) for index, text in enumerate(markers)}
        self._tokens = {char: special[text] for text, char in self._stand_ins.items()}
        self.stand_ins = {token: char for char, token in self._tokens.items()}
        self._strays = {
            ord(char): "" if special[text] in vocab.control_tokens else text
            for text, char in self._stand_ins.items()
        }

    def spell(self, phrase: str) -> str:
        """A syntax's phrase as its parser will see it."""
        for text, char in self._stand_ins.items():
            phrase = phrase.replace(text, char)
        return phrase

    def plain(self, text: str) -> str:
        """Text fit for the user: a control token out of its place is dropped, any other is spelt out."""
        return text if text.isascii() else text.translate(self._strays)

    def is_token(self, marker: str) -> bool:
        return marker in self._stand_ins

    def before_first_token(self, phrase: str) -> str:
        """As much of a phrase's start as is ordinary text."""
        return _STAND_IN.split(self.spell(phrase))[0]

    def tokens(self, spelt: str) -> list[int]:
        tokens: list[int] = []
        for part in _STAND_IN.split(spelt):
            if part in self._tokens:
                tokens.append(self._tokens[part])
            else:
                tokens += ordinary_tokens(self._vocab, self._special, part)
        return tokens

    def lark(self, phrase: str) -> str:
        """A syntax's phrase as part of a grammar rule."""
        parts = filter(None, _STAND_IN.split(self.spell(phrase)))
        return " ".join(f"<[{self._tokens[p]}]>" if p in self._tokens else json.dumps(p) for p in parts)
