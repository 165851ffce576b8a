"""Gathers a fast model's tokens, because each time the web process wakes it takes a core from the model."""

import time
from collections.abc import Callable

_HOLD_SECONDS = 0.03  # Two frames of a screen.


class TokenCoalescer:
    """`flush` delivers every event that has been emitted."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._sent_at = 0.0

    def send_if_due(self, step_seconds: float) -> None:
        """Send the events, unless they can wait for another step of this length."""
        if time.monotonic() + step_seconds > self._sent_at + _HOLD_SECONDS:
            self.send()

    def send(self) -> None:
        self._flush()
        self._sent_at = time.monotonic()
