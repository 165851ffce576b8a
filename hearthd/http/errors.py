"""Turns any exception into an error that is fit to send."""

from sanic import SanicException

from hearthd import limits
from hearthd.errors import HearthError, for_the_user


def explain(error: BaseException) -> HearthError:
    if not isinstance(error, SanicException) or error.status_code == 500:
        return for_the_user(error)
    known = {
        404: ("not_found", "There is no such route. GET / lists them."),
        405: ("method_not_allowed", "This route does not take that method. GET / lists the routes."),
        408: ("timeout", f"The request's headers took more than {limits.HEADER_SECONDS} seconds to arrive."),
        413: (
            "too_large",
            f"The request is too large. Its body may have {limits.BODY_BYTES >> 20} MiB, and its headers "
            f"{limits.HEADER_BYTES >> 10} KiB.",
        ),
    }
    code, message = known.get(error.status_code, ("invalid_request", str(error)))
    return HearthError(message, status=error.status_code, code=code)
