"""Guesses an answer's next tokens from where its last few appeared before.

A guess is only a hint of what to compute early. Every token is still sampled from the model's own
logits, and a guess is kept only if it equals the sample, so the output's distribution is unchanged.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from hearthd.runtime.engine.tokens import TOKEN_BYTES, common_prefix

WIDEST = 15

# For each length of match: how often the next guessed token is right, before an answer shows otherwise.
_FIRST_ODDS = {8: 0.85, 3: 0.45, 1: 0.5}
_EVIDENCE_KEPT = 0.8  # At each guess. An answer may start and stop quoting at any time.
_WORTHWHILE = 1.05  # A draft that only breaks even is not worth the risk.


@dataclass
class _Odds:
    right: float
    tried: float


class Drafter:
    def __init__(self) -> None:
        self._text = bytearray()
        self._odds = {match: _Odds(2 * odds, 2) for match, odds in _FIRST_ODDS.items()}
        self._last: tuple[_Odds, int, array[int]] | None = None

    def propose(
        self,
        tokens: array[int],
        limit: int,
        slowdown: Callable[[int], float],
        *,
        sequences: int,
        extracting: bool,
    ) -> array[int]:
        """The draft that promises the most tokens a second, for all the `sequences` in the step together.

        `slowdown` is how many times longer the step takes with that many more rows. An answer that is
        `extracting` fills in a schema. Its values are mostly the prompt's own words, and too short for a
        long match, so one token is evidence enough.
        """
        self._text += tokens[len(self._text) // TOKEN_BYTES :].tobytes()
        self._learn(tokens)
        for match, odds in self._odds.items():
            if (match > 1 or extracting) and (start := self._after(match)):
                # A picture's cells are no tokens.
                guess = array("i", takewhile(lambda token: token >= 0, tokens[start : start + WIDEST]))
                self._last = odds, len(tokens), guess
                return guess[
                    : _best_width(odds.right / odds.tried, min(limit, len(guess)), slowdown, sequences)
                ]
        return array("i")

    def _learn(self, tokens: array[int]) -> None:
        """The last guess is judged even if it was not drafted, so that drafting can start again."""
        if self._last and len(tokens) > self._last[1]:
            odds, start, guess = self._last
            right = common_prefix(guess, tokens[start:])
            wrong = right < min(len(guess), len(tokens) - start)
            odds.right = _EVIDENCE_KEPT * odds.right + right
            odds.tried = _EVIDENCE_KEPT * odds.tried + right + wrong
        self._last = None

    def _after(self, length: int) -> int:
        """The position after the latest earlier occurrence of the last `length` tokens, or 0."""
        tail = self._text[-length * TOKEN_BYTES :]
        end = len(self._text) - TOKEN_BYTES
        while (at := self._text.rfind(tail, 0, end)) >= 0:
            if at % TOKEN_BYTES == 0:
                return at // TOKEN_BYTES + length
            end = at + len(tail) - 1
        return 0


def _best_width(odds: float, limit: int, slowdown: Callable[[int], float], sequences: int) -> int:
    best, best_gain, expected = 0, 1 + (_WORTHWHILE - 1) / sequences, float(sequences)
    for width in range(1, limit + 1):
        expected += odds**width
        if (gain := expected / sequences / slowdown(width)) > best_gain:
            best, best_gain = width, gain
    return best
