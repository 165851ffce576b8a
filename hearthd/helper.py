"""A child process that runs functions for its parent. It starts on first use, and leaves when idle.

Libraries that are large, slow or exposed to anyone's files run in a helper. A thread would hold the GIL,
could not be interrupted, and would keep their memory in the server.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from hearthd.child import OTHER_VERSION, Channel, Child, describe_exit
from hearthd.errors import HearthError, shutting_down, unavailable
from hearthd.threads import OwnThread

P = ParamSpec("P")
T = TypeVar("T")

_CLOSE_SECONDS = 2.0


class HelperEndedError(Exception):
    """The child died during a call, or was killed for taking too long."""


class BlockingHelper:
    """For one thread. `module` has a `serve` that sets the child's limits and then calls `run_calls`."""

    def __init__(self, module: str, seconds: float) -> None:
        self._module = module
        self._seconds = seconds
        self.child: Child | None = None
        self.is_retired = False  # Any thread may set it. No call begins after that.

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises what the function raised."""
        child = self._running_child()
        child.channel.send(partial(function, *args, **kwargs))
        try:
            if not child.channel.has_message(self._seconds):
                raise EOFError
            reply: T | Exception = child.channel.receive()
        except EOFError:
            self.close(patience=0.1)
            ending = f"A helper process {describe_exit(child.process.returncode)}."
            if child.process.returncode == OTHER_VERSION:
                raise unavailable(ending, "server_outdated", 60) from None
            raise HelperEndedError(ending) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _running_child(self) -> Child:
        if self.is_retired:
            raise shutting_down()
        if not self.child or self.child.process.poll() is not None:
            self.close()
            self.child = Child(self._module)
        if self.is_retired:  # It was set while the child started, so its setter found no child to kill.
            self.close()
            raise shutting_down()
        return self.child

    def close(self, patience: float = 0.0) -> None:
        child = self.child
        self.child = None
        if child:
            child.close(patience)


class Helper:
    """For the event loop. Only its one thread talks to the child, so a cancelled call cannot mix replies."""

    def __init__(self, module: str, *, seconds: float, idle_seconds: float) -> None:
        self._helper = BlockingHelper(module, seconds)
        self._thread = OwnThread()
        self._idle_seconds = idle_seconds
        self._idle: asyncio.TimerHandle | None = None

    @property
    def is_running(self) -> bool:
        return self._helper.child is not None

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await self._thread.run(partial(self._helper.run, function, *args, **kwargs))
        finally:
            if self._idle:
                self._idle.cancel()
            self._idle = loop.call_later(self._idle_seconds, self._thread.run, self._helper.close)

    async def close(self) -> None:
        """Closes the helper for good. A call that is running is cut short."""
        self._helper.is_retired = True
        if child := self._helper.child:
            child.process.kill()
            # A process that waits for a stalled disk may not die at once.
            await asyncio.wait([self._thread.run(self._helper.close)], timeout=_CLOSE_SECONDS)


def run_calls(channel: Channel) -> None:
    """The child's side."""
    while True:
        call = channel.receive()
        try:
            channel.send(call())
        except HearthError as error:
            channel.send(error.copy())
        except Exception as error:
            channel.send(error)
        del call  # The call's arguments may hold a large file.
