"""Markdown to HTML, in a child process.

One slow regular expression in a thread would hold the GIL, and so stop every stream, and could not be
interrupted. The child starts on first use and leaves when idle, so an idle server holds neither library.
"""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from hearthd.child import Channel, Child
from hearthd.errors import HearthError, unavailable

_CPU_SECONDS = 1.0  # For each attempt: with highlighting, then without.
_WAIT_SECONDS = 15
_IDLE_SECONDS = 300
_REPLY_BYTES = 4 << 20


class Renderer:
    """The server's side. Only the one thread touches the child, so a cancelled request cannot mix replies."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._child: Child | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def render(self, text: str) -> bytes:
        """The JSON of what `to_html` returns."""
        loop = asyncio.get_running_loop()
        if self._idle:
            self._idle.cancel()
        self._idle = loop.call_later(_IDLE_SECONDS, self._thread.submit, self._dismiss)
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                reply = await loop.run_in_executor(self._thread, self._exchange, text)
        except (TimeoutError, OSError) as error:
            raise unavailable("Markdown cannot be rendered now. Try again shortly.", "server_busy") from error
        if reply == b"null":
            raise HearthError("This Markdown is too complex. Show it as plain text.", code="too_complex")
        return reply

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
            await asyncio.wrap_future(self._thread.submit(self._dismiss))

    def _exchange(self, text: str) -> bytes:
        if self._child is None or self._child.process.poll() is not None:
            self._dismiss()
            self._child = Child(__name__)
        self._child.channel.send(text)
        try:
            return bytes(self._child.channel.receive())
        except EOFError:
            self._dismiss()
            raise BrokenPipeError from None

    def _dismiss(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


class _OutOfTime(BaseException):
    """Not an Exception, so that no library swallows it."""


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _within_limits(text: str) -> str:
    from hearthd.markdown.html import to_html

    for colours in (True, False):
        # Any lexer of hundreds may fail on some input. Its message could quote the text, so it is not logged.
        with suppress(_OutOfTime, Exception):
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            try:
                reply = json.dumps(to_html(text, colours=colours))
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            if len(reply) <= _REPLY_BYTES:
                return reply
    return "null"


def serve(channel: Channel) -> None:
    """The child's side: JSON out for each text in."""
    signal.signal(signal.SIGPROF, _interrupt)
    from hearthd.markdown.html import to_html

    to_html("$x$\n```text\nImports happen here, outside the time limit.")
    while True:
        text = channel.receive()
        signal.alarm(_WAIT_SECONDS)  # Ends the process, should some call never notice the interruption.
        channel.send(_within_limits(text).encode())
        signal.alarm(0)
