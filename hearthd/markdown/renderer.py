"""Markdown to HTML, in a helper process: one slow regular expression must not stop every stream."""

import asyncio
import json
import signal
from contextlib import suppress
from typing import NoReturn

from hearthd.child import Channel
from hearthd.errors import HearthError, unavailable
from hearthd.helper import Helper, HelperEndedError, run_calls

_CPU_SECONDS = 1.0  # For each attempt: with highlighting, then without.
_WAIT_SECONDS = 15
_IDLE_SECONDS = 300
_REPLY_BYTES = 4 << 20


class Renderer:
    def __init__(self) -> None:
        self._helper = Helper(__name__, seconds=_WAIT_SECONDS, idle_seconds=_IDLE_SECONDS)

    async def render(self, text: str) -> bytes:
        """The JSON of what `to_html` returns."""
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                reply = await self._helper.run(_within_limits, text)
        except (TimeoutError, OSError, HelperEndedError) as error:
            raise unavailable("Markdown cannot be rendered now. Try again shortly.", "server_busy") from error
        if reply == "null":
            raise HearthError("This Markdown is too complex. Show it as plain text.", code="too_complex")
        return reply.encode()

    async def close(self) -> None:
        await self._helper.close()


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
    signal.signal(signal.SIGPROF, _interrupt)
    from hearthd.markdown.html import to_html

    to_html("$x$\n```text\nImports happen here, outside the time limit.")
    run_calls(channel)
