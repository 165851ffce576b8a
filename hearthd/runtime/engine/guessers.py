"""What can guess an answer's next tokens. `drafts.py` chooses among them, and `llama/` has the models."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from hearthd.runtime.engine.tokens import TOKEN_BYTES

WIDEST = 15


@dataclass(frozen=True)
class Chat:
    sequence: int
    tokens: array[int]  # The model has not seen the last one. A picture's cells are negative.
    position: int  # Of the last one.
    # It fills in a schema. Those values are mostly the prompt's own words, and too short for a long match.
    extracting: bool = False


@dataclass(frozen=True)
class Prior:
    """What is believed of one kind of guess, until an answer shows otherwise."""

    odds: float  # That the next guessed token is right.
    doubt: float = 1.0  # The guesser's own, on average.
    weight: float = 2.0  # As a number of guesses.
    kept: float = 0.8  # Of the evidence, at each guess. An answer may start and stop quoting at any time.


@dataclass
class History:
    """How a guesser has done in all its answers, the latest counting most."""

    right: float = 2.0
    tried: float = 3.0
    answers_since_trial: int = 0


@dataclass(frozen=True)
class Offer:
    prior: Prior
    guesses: Iterator[tuple[int, float]]  # Each token and its guesser's doubt. Taking one does the work.
    seconds: float = 0.0  # For each guess.
    reading_seconds: float = 0.0  # Before the first.
    history: History | None = None


class Guesser(Protocol):
    def offer(self, chat: Chat) -> Offer | None: ...


_MATCHES = ((8, Prior(0.85)), (3, Prior(0.45)), (1, Prior(0.5)))


class Lookup:
    """Guesses from where an answer's last few tokens appeared before."""

    def __init__(self) -> None:
        self._text = bytearray()

    def offer(self, chat: Chat) -> Offer | None:
        self._text += chat.tokens[len(self._text) // TOKEN_BYTES :].tobytes()
        for length, prior in _MATCHES:
            if (length > 1 or chat.extracting) and (start := self._after(length)):
                guess = takewhile(lambda token: token >= 0, chat.tokens[start : start + WIDEST])
                return Offer(prior, ((token, 1.0) for token in guess))
        return None

    def _after(self, length: int) -> int:
        """The position after the latest earlier occurrence of the last `length` tokens, or 0."""
        tail = self._text[-length * TOKEN_BYTES :]
        end = len(self._text) - TOKEN_BYTES
        while (at := self._text.rfind(tail, 0, end)) >= 0:
            if at % TOKEN_BYTES == 0:
                return at // TOKEN_BYTES + length
            end = at + len(tail) - 1
        return 0
