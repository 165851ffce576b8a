"""An error in OpenAI's shape, which the routes that belong to no dialect use too."""

from hearthd.api.common.fields import Json
from hearthd.errors import HearthError


def error_body(error: HearthError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    body: Json = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if "context_length" in error.fields:
        body["message"] += f" ({error.code})"  # LangChain looks for the code here.
    return {"error": body | error.fields}
