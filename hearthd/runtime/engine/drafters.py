"""What can guess an answer's next tokens. `drafts.py` chooses among them, and `llama/` has the models."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Protocol

from hearthd.runtime.engine.tokens import TOKEN_BYTES

WIDEST = 15  # The most tokens in a draft.

_EXPECTED_WEIGHT = 4  # The expected rate counts as this many guesses.


class Acceptance:
    """The running share of one kind of guess that has proved right.

    The rate starts at `expected`, and reflects about the latest `memory` guesses. Each guess is also
    recorded in `part_of`.
    """

    def __init__(self, expected: float, memory: int, part_of: Acceptance | None = None) -> None:
        self._expected = expected
        self._memory = memory
        self._part_of = part_of
        self._right = 0.0
        self._tried = 0.0

    @property
    def rate(self) -> float:
        return (self._right + _EXPECTED_WEIGHT * self._expected) / (self._tried + _EXPECTED_WEIGHT)

    def record(self, *, right: bool) -> None:
        self.forget(1 / self._memory)
        self._right += right
        self._tried += 1
        if self._part_of:
            self._part_of.record(right=right)

    def forget(self, share: float) -> None:
        """Moves the rate back towards the expected one."""
        self._right *= 1 - share
        self._tried *= 1 - share


class Guess(NamedTuple):
    token: int
    acceptance: Acceptance  # Shared by all guesses of this kind.


@dataclass(frozen=True)
class Chat:
    sequence: int
    tokens: array[int]  # The model has not seen the last token. A picture's cells are negative.
    position: int  # The last token's position.


@dataclass(frozen=True)
class Proposal:
    """A drafter's guesses, which take time to make."""

    guesses: Iterator[Guess]  # Lazy: each guess is computed when it is taken.
    acceptance: Acceptance  # Covers all this drafter's guesses.
    seconds: float  # The time for each guess.
    reading_seconds: float = 0.0  # The time to read the chat, before the first guess.


class Drafter(Protocol):
    def propose(self, chat: Chat) -> Proposal | None: ...


# How often the next token repeats too, after a match of at least this many tokens. The longest comes first.
_EXPECTED_AFTER_MATCH = {8: 0.85, 3: 0.45, 2: 0.25, 1: 0.12}
# A schema's values are mostly the prompt's own words, and too short for a long match.
_EXPECTED_IN_A_SCHEMA = 0.5
_LOOKUP_MEMORY = 10  # Short, since an answer may start and stop quoting at any time.


class Lookup:
    """Guesses from where one answer's last few tokens appeared before."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._after_match = {
            length: Acceptance(expected, _LOOKUP_MEMORY) for length, expected in _EXPECTED_AFTER_MATCH.items()
        }
        self._in_a_schema = Acceptance(_EXPECTED_IN_A_SCHEMA, _LOOKUP_MEMORY)

    def guesses(self, tokens: array[int], *, in_a_schema: bool) -> list[Guess]:
        self._text += tokens[len(self._text) // TOKEN_BYTES :].tobytes()
        for length in self._after_match:
            if start := self._after(length):
                following = takewhile(lambda token: token >= 0, tokens[start : start + WIDEST])
                return [
                    Guess(token, self._acceptance(matched, in_a_schema=in_a_schema))
                    for matched, token in enumerate(following, start=length)
                ]
        return []

    def _acceptance(self, matched: int, *, in_a_schema: bool) -> Acceptance:
        length = next(length for length in self._after_match if length <= matched)
        if in_a_schema and _EXPECTED_AFTER_MATCH[length] < _EXPECTED_IN_A_SCHEMA:
            return self._in_a_schema
        return self._after_match[length]

    def _after(self, length: int) -> int:
        """The position after the latest earlier occurrence of the last `length` tokens, or 0."""
        tail = self._text[-length * TOKEN_BYTES :]
        end = len(self._text) - TOKEN_BYTES
        while True:
            offset = self._text.rfind(tail, 0, end)
            if offset < 0:
                return 0
            if offset % TOKEN_BYTES == 0:
                return offset // TOKEN_BYTES + length
            end = offset + len(tail) - 1  # That match straddled token boundaries, so search further back.
