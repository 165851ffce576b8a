"""The calls of a model that runs one at a time, the most urgent first."""

import queue
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from hearthd.errors import HearthError
from hearthd.protocol.messages import Cancel, Result, Stop

T = TypeVar("T")

# Priorities. The lowest goes first.
_STOP = -1
_URGENT = 0
_BACKGROUND = 1


class CallQueue(Generic[T]):
    """`run` gets an operation, and a function that says whether to give up.

    A run that gives up returns None, and is repeated later unless its call was cancelled.
    """

    def __init__(
        self, run: Callable[[T, Callable[[], bool]], object], send: Callable[[object], None]
    ) -> None:
        self._run = run
        self._send = send
        self._queue: queue.PriorityQueue[tuple[int, int, T | None]] = queue.PriorityQueue()
        self._wanted: set[int] = set()  # The calls in the queue that have not been cancelled.

    def put(self, call_id: int, operation: T, *, urgent: bool) -> None:
        self._wanted.add(call_id)
        self._queue.put((_URGENT if urgent else _BACKGROUND, call_id, operation))

    def receive(self, message: Any) -> None:
        match message:
            case Cancel(call_id):
                self._wanted.discard(call_id)
            case Stop():
                self._queue.put((_STOP, 0, None))

    def serve(self) -> None:
        while True:
            priority, call_id, operation = self._queue.get()
            if operation is None:
                return
            if not self._finish(priority, call_id, operation):
                self._queue.put((priority, call_id, operation))

    def _finish(self, priority: int, call_id: int, operation: T) -> bool:
        def give_up() -> bool:
            with self._queue.mutex:
                overtaken = bool(self._queue.queue) and self._queue.queue[0][0] < priority
            return overtaken or call_id not in self._wanted

        try:
            result = self._run(operation, give_up) if call_id in self._wanted else None
        except HearthError as error:
            result = error.copy()
        if result is None and call_id in self._wanted:
            return False
        self._wanted.discard(call_id)
        self._send(Result(call_id, result))
        return True
