"""Threads for calls that may never return, such as those that touch a network share.

asyncio's pool has only a few threads, which keys and chats need. And Python waits for the threads of every
ThreadPoolExecutor when it exits, so one stalled call there would keep the server from stopping.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_Calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]  # None ends the thread.


class OwnThread(Executor):
    """Runs calls in order. The thread starts with the first call, and ends once this object is dropped."""

    def __init__(self) -> None:
        self._calls: _Calls = SimpleQueue()
        self._started = False
        weakref.finalize(self, self._calls.put, None)

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Cancelling the future drops a call that has not begun."""
        return asyncio.get_running_loop().run_in_executor(self, partial(function, *args, **kwargs))

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not self._started:
            threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
            self._started = True
        result: Future[T] = Future()
        self._calls.put((result, partial(function, *args, **kwargs)))
        return result


async def in_own_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like asyncio.to_thread, with a new thread for this one call."""
    return await OwnThread().run(function, *args, **kwargs)


def _serve(calls: _Calls) -> None:
    while item := calls.get():
        result, call = item
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)
        del item, result, call  # They may hold a large file.
