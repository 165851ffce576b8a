"""Keeps banned strings out of an answer, by masking every token that would complete one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from hearthd.runtime.grammar.token_mask import Mask
from hearthd.runtime.llama.vocab import Vocab

_GAP = b"\xff"  # Never part of UTF-8 text.


class SortedVocab:
    """A vocabulary's pieces in order, for searching. Built on first use: it takes some megabytes."""

    def __init__(self, vocab: Vocab) -> None:
        pieces = [vocab.piece(token) for token in range(vocab.size)]
        order = sorted(range(vocab.size), key=pieces.__getitem__)
        self.tokens = np.array(order, dtype=np.int32)
        self._pieces = [pieces[token] for token in order]
        self._joined = _GAP.join(self._pieces)
        self._ends = list(accumulate(len(piece) + 1 for piece in self._pieces))

    def starting_with(self, data: bytes) -> slice:
        return slice(bisect_left(self._pieces, data), bisect_left(self._pieces, data + _GAP * 2))

    def holding(self, data: bytes) -> Iterator[int]:
        start = 0
        while (at := self._joined.find(data, start)) >= 0:
            index = bisect_right(self._ends, at)
            yield index
            start = self._ends[index]


class BannedStrings:
    """Shared by a request's choices. Each keeps its own `tail`: its text that may begin a banned string."""

    def __init__(self, sorted_vocab: SortedVocab, strings: Iterable[str], exempt: Iterable[int]) -> None:
        self._sorted = sorted_vocab
        self._strings = sorted({string.encode() for string in strings if string})
        self._exempt = list(exempt)
        self._base = np.ones(len(sorted_vocab.tokens), dtype=np.bool_)
        for string in self._strings:
            self._base[sorted_vocab.tokens[list(sorted_vocab.holding(string))]] = False

    def allowed(self, tail: bytes) -> Mask:
        mask = self._base.copy()
        for start in range(len(tail)):
            for string in self._beginning_with(tail[start:]):
                completing = self._sorted.starting_with(string[len(tail) - start :])
                mask[self._sorted.tokens[completing]] = False
        mask[self._exempt] = True
        return mask

    def extend(self, tail: bytes, piece: bytes) -> bytes:
        tail += piece
        while tail and not self._beginning_with(tail):
            tail = tail[1:]
        return tail

    def _beginning_with(self, data: bytes) -> list[bytes]:
        return self._strings[bisect_left(self._strings, data) : bisect_left(self._strings, data + _GAP)]
