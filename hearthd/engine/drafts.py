"""Guesses an answer's next tokens from where its last few appeared before.

A guess is only a hint of what to compute early. Every token is still sampled from the model's own
logits, and a guess is kept only if it equals the sample, so the output's distribution is unchanged.
"""

from __future__ import annotations

from array import array

from hearthd.engine.tokens import TOKEN_BYTES

WIDEST = 15
_STRONG_MATCH = 8
_WEAK_MATCH = 3
_PROVEN_WIDTH = 7
_VALUE_WIDTH = 2
_LONGEST_REST = 32


class Drafter:
    """`wide_only` is for machines where a short draft takes longer than it can save."""

    def __init__(self, *, wide_only: bool) -> None:
        self._wide_only = wide_only
        self._text = bytearray()
        self._width = 1
        self._misses = 0
        self._rest = 0

    def propose(self, tokens: array[int], limit: int, *, crowded: bool, extracting: bool) -> array[int]:
        """A wrong token costs about a third of a step, and in a crowded batch it costs everyone.

        An answer that is `extracting` fills in a schema. Its values are mostly the prompt's own words, and
        too short for a long match, so one token is evidence enough.
        """
        self._text += tokens[len(self._text) // TOKEN_BYTES :].tobytes()
        self._rest -= 1
        if limit < 1 or self._rest >= 0:
            return array("i")
        width = self._width
        start = self._after(_STRONG_MATCH)
        if start:
            width = width if self._misses and not self._wide_only else max(width, _PROVEN_WIDTH)
        elif not (crowded or self._wide_only):
            start = self._after(_WEAK_MATCH)
            if extracting and not start:
                start, width = self._after(1), min(width, _VALUE_WIDTH)
        return tokens[start : start + min(width, limit)] if start else array("i")

    def learn(self, proposed: int, accepted: int) -> None:
        if accepted == proposed:
            self._width = min(WIDEST, max(self._width, 2 * accepted + 1))
        else:
            self._width = max(1, accepted // 2)
        self._misses = 0 if accepted else self._misses + 1
        self._rest = min(_LONGEST_REST, 2**self._misses - 2)

    def _after(self, length: int) -> int:
        """The position after the latest earlier occurrence of the last `length` tokens, or 0."""
        tail = self._text[-length * TOKEN_BYTES :]
        end = len(self._text) - TOKEN_BYTES
        while (at := self._text.rfind(tail, 0, end)) >= 0:
            if at % TOKEN_BYTES == 0:
                return at // TOKEN_BYTES + length
            end = at + len(tail) - 1
        return 0
