"""Limits which token may come next: it must fit at least one of the open continuations, or paths."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


class Continuation(Protocol):
    def allow(self, mask: Mask) -> None:
        """Set the flags of the tokens that stay on this path."""

    def forced(self, *, guess_end: bool = False) -> Sequence[int]:
        """The tokens that must come next.

        `guess_end` adds the likeliest tokens for the end of the forced text, which a longer token may cover.
        """

    def take(self, token: int) -> bool:
        """False if the token leaves the path."""

    def can_end(self) -> bool:
        """May the answer end here?"""

    def done(self) -> bool:
        """Has the path no further token?"""


class Phrase:
    """A path of fixed tokens, after which the answer goes on."""

    def __init__(self, tokens: list[int]) -> None:
        self._left = tokens

    def allow(self, mask: Mask) -> None:
        mask[self._left[0]] = True

    def forced(self, *, guess_end: bool = False) -> Sequence[int]:
        return self._left

    def take(self, token: int) -> bool:
        expected, *self._left = self._left
        return token == expected

    def can_end(self) -> bool:
        return False

    def done(self) -> bool:
        return not self._left


class TokenMask:
    def __init__(self, size: int, ends: frozenset[int]) -> None:
        self.paths: dict[str, Continuation] = {}  # With no path open, any token may come.
        self.must_go_on = False  # Keeps the end tokens away even with no path open.
        # The name of a path that the model may choose, but that the mask never forces it onto.
        self.voluntary: str | None = None
        self._size = size
        self._ends = list(ends)

    def allowed(self) -> Mask | None:
        if not self.paths and not self.must_go_on:
            return None
        enforced = [path for name, path in self.paths.items() if name != self.voluntary]
        mask = np.full(self._size, not self.paths)
        for path in enforced:
            path.allow(mask)
        only_voluntary = bool(self.paths) and not enforced
        mask[self._ends] = only_voluntary or any(path.can_end() for path in enforced)
        return mask

    def invited(self) -> Mask | None:
        """The tokens of the voluntary path."""
        if self.voluntary not in self.paths:
            return None
        mask = np.full(self._size, False)
        self.paths[self.voluntary].allow(mask)
        return mask

    def forced(self, *, guess_end: bool = False) -> Sequence[int]:
        if len(self.paths) != 1 or (self.voluntary in self.paths and not guess_end):
            return ()
        (path,) = self.paths.values()
        return () if path.can_end() else path.forced(guess_end=guess_end)

    def take(self, token: int) -> None:
        if self.paths:
            self.paths = {name: path for name, path in self.paths.items() if path.take(token)}
            if not self.paths:
                raise ValueError(f"token {token} was not allowed here")

    def choice(self) -> str | None:
        """The path that the answer has taken, once that is clear. The others are then closed."""
        for name, path in self.paths.items():
            if len(self.paths) == 1 or path.done():
                self.paths = {name: path}
                return name
        return None
