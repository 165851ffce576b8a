"""Lets parsers and grammars treat a marker alike whether it is one special token or ordinary text."""

import json
import re
from collections.abc import Iterable, Mapping

from hearthd.runtime.llama.vocab import Vocab

# Stand-ins are lone surrogates. Decoded text never holds those, so spelling a marker cannot forge it.
_FIRST = 0xD800
_STAND_IN = re.compile("([\ud800-\ud8ff])")


def ordinary_tokens(vocab: Vocab, special: frozenset[int], text: str) -> list[int]:
    """Tokens that spell the text, with no special token and no added space."""
    tokens = [token for chunk in vocab.chunks(text, special=False, continued=True) for token in chunk]
    if special.isdisjoint(tokens) or len(text) == 1:
        return tokens
    half = len(text) // 2
    return ordinary_tokens(vocab, special, text[:half]) + ordinary_tokens(vocab, special, text[half:])


class MarkerCharacters:
    """Maps each marker that is a special token to one stand-in character, in the text that parsers read."""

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
        """Text fit for the user. A stray control token is dropped, and any other marker is spelt out."""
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
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else json.dumps(part) for part in parts
        )
