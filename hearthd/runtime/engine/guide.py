"""What the engine needs from the layer above to constrain and end one answer."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Guide(Protocol):
    """Called on the engine thread, so each call must be quick. An exception fails this answer alone."""

    def is_free(self) -> bool:
        """Whether the next token is sure to have no mask."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """One flag per token of the vocabulary: may it come next? None allows all."""

    def invited(self) -> NDArray[np.bool_] | None:
        """Further tokens that may come next, but only if the model picks one with no mask at all."""

    def forced(self) -> Sequence[int]:
        """Tokens that must come next. The engine may feed them through `take` without sampling."""

    def likely(self) -> Sequence[int] | None:
        """Tokens that will probably come next, to be checked like any draft. None while unconstrained."""

    def take(self, token: int) -> bool:
        """Record the next token of the answer, end tokens included. True ends the answer."""
