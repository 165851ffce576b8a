"""Keeps banned strings out of an answer, by masking every token that would complete one."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from hearthd.runtime.grammar.token_mask import Mask
from hearthd.runtime.llama.vocab import Vocab

_GAP = b"\xff"  # Never part of UTF-8 text.


class SortedVocab:
    """A vocabulary's pieces in order, for searching. Built on first use, as it takes some megabytes."""

    def __init__(self, vocab: Vocab) -> None:
        pieces = [vocab.piece(token) for token in range(vocab.size)]
        order = sorted(range(vocab.size), key=pieces.__getitem__)
        self.positions = np.argsort(order).astype(np.int32)  # Each token's index in the sorted order.
        self.longest = max(map(len, pieces))
        self._pieces = [pieces[token] for token in order]
        self._joined = _GAP.join(self._pieces)
        self._ends = list(accumulate(len(piece) + 1 for piece in self._pieces))

    def starting_with(self, data: bytes) -> tuple[int, int]:
        return bisect_left(self._pieces, data), bisect_left(self._pieces, data + _GAP * 2)

    def holding(self, data: bytes) -> Iterator[int]:
        offset = self._joined.find(data)
        while offset >= 0:
            index = bisect_right(self._ends, offset)
            yield index
            offset = self._joined.find(data, self._ends[index])


class BannedStrings:
    """Shared by a request's choices. Each choice keeps a `tail`: its text that may begin a banned string."""

    def __init__(self, sorted_vocab: SortedVocab, strings: Iterable[str], exempt: Iterable[int]) -> None:
        self._sorted = sorted_vocab
        self._strings = sorted({string.encode() for string in strings if string})
        self._exempt = list(exempt)
        self._base = np.ones(len(sorted_vocab.positions), dtype=np.bool_)  # In the sorted order.
        # For each prefix of a banned string: the ranges of sorted tokens that would complete the string.
        # They are computed here, since computing them on the engine's thread would make every answer wait.
        self._completions: defaultdict[bytes, set[tuple[int, int]]] = defaultdict(set)
        for string in self._strings:
            self._base[list(sorted_vocab.holding(string))] = False
            for cut in range(max(1, len(string) - sorted_vocab.longest), len(string)):
                first, end = sorted_vocab.starting_with(string[cut:])
                if first < end:
                    self._completions[string[:cut]].add((first, end))

    def allowed(self, tail: bytes) -> Mask:
        in_order = self._base.copy()
        for start in range(len(tail)):
            for first, end in self._completions.get(tail[start:], ()):
                in_order[first:end] = False
        mask = in_order[self._sorted.positions]
        mask[self._exempt] = True
        return mask

    def extend(self, tail: bytes, piece: bytes) -> bytes:
        tail += piece
        while tail and not self._is_prefix(tail):
            tail = tail[1:]
        return tail

    def _is_prefix(self, data: bytes) -> bool:
        index = bisect_left(self._strings, data)
        return index < len(self._strings) and self._strings[index].startswith(data)
