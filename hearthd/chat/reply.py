"""Turns one answer's tokens into pieces."""

import codecs
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hearthd.chat.finder import Finder
from hearthd.chat.pieces import Piece, Text
from hearthd.engine.vocab import Vocab


class Reply:
    def __init__(self, vocab: Vocab, stops: Finder) -> None:
        self.stop_string: str | None = None
        self.called = False
        self.reasoning_tokens = 0
        self._vocab = vocab
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._pieces: list[Piece] = []

    def allowed(self) -> NDArray[np.bool_] | None:
        return None

    def forced(self) -> Sequence[int]:
        return ()

    def take(self, token: int) -> bool:
        if token in self._vocab.end_tokens:
            self.close()
            return True
        if token not in self._vocab.control_tokens:
            text = self._held + self._decoder.decode(self._vocab.piece(token))
            at, self.stop_string = self._stops.find(text)
            self._held = "" if self.stop_string else text[at:]
            if at:
                self._pieces.append(Text(text[:at]))
        return self.stop_string is not None

    def drain(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def close(self) -> None:
        if self._held:
            self._pieces.append(Text(self._held))
        self._held = ""
