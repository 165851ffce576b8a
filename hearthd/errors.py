"""The one exception type. Every failure makes a new object, so requests share nothing."""

import logging
import math
from collections.abc import Mapping
from typing import Any


class HearthError(Exception):
    """A failure whose message is fit for the user: it names the cause and, where there is one, the fix.

    Code decides by `code` and the other fields, and never by the message.
    """

    def __init__(
        self,
        cause: str,
        *,
        status: int = 400,
        code: str = "invalid_request",
        param: str | None = None,
        retry_after: int | None = None,
        owner_fix: str = "",
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        """`owner_fix` is a sentence with a command or a flag, which the page shows only to admins."""
        self.message = f"{cause} {owner_fix}" if owner_fix else cause
        super().__init__(self.message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after
        self.owner_fix = owner_fix
        self.fields = dict(fields or {})  # They join the error's JSON.
        if owner_fix:
            self.fields["cause"] = cause

    def copy(self) -> "HearthError":
        """For a failure that ends several requests. The copy has no traceback."""
        copy = HearthError(self.message)
        vars(copy).update(vars(self))
        return copy


def context_overflow(
    tokens: int, limit: int, *, at_least: bool = False, trimmed: bool = False
) -> HearthError:
    """`at_least` marks a count that stopped early because the prompt was plainly too long."""
    fix = (
        "Shorten the newest message and its files, or start hearthd with a larger --ctx."
        if trimmed
        else "Shorten it, or start hearthd with a larger --ctx or with --overflow trim."
    )
    return HearthError(
        f"This model's maximum context length is {limit} tokens. However, your prompt has "
        f"{'at least ' if at_least else ''}{tokens} tokens, and the answer needs room too. {fix}",
        code="context_length_exceeded",
        param="messages",
        fields={"prompt_tokens": tokens, "context_length": limit},
    )


def not_found(what: str = "chat") -> HearthError:
    return HearthError(f"There is no such {what}. It may have been deleted.", status=404, code="not_found")


def signed_out() -> HearthError:
    message = "This browser has signed out. Open a new link."
    return HearthError(message, status=401, code="invalid_api_key", fields={"key_state": "signed_out"})


def unavailable(message: str, code: str, retry_after: int = 5) -> HearthError:
    return HearthError(message, status=503, code=code, retry_after=retry_after)


def too_many(message: str, code: str, seconds: float) -> HearthError:
    return HearthError(message, status=429, code=code, retry_after=max(1, math.ceil(seconds)))


def busy() -> HearthError:
    return unavailable("The server is busy and its queue is full. Try again shortly.", "server_busy", 2)


def shutting_down() -> HearthError:
    return unavailable("The server is shutting down. Try again when it is back.", "shutting_down")


def disk_full() -> HearthError:
    return HearthError(
        "The server's disk has no room for this. Ask its owner to free some.", status=507, code="disk_full"
    )


def internal_error() -> HearthError:
    return HearthError(
        "The server failed while handling this request. Its log has the details.",
        status=500,
        code="internal_error",
    )


def for_the_user(error: BaseException) -> HearthError:
    """Any other exception is a bug, whose details go only to the log."""
    if isinstance(error, HearthError):
        return error
    logging.getLogger("hearthd").error("A request failed", exc_info=error)
    return internal_error()
