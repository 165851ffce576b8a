"""Reads request bodies as people really send them, within limits, and says exactly what is wrong."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.http.request import Request

M = TypeVar("M", bound=BaseModel)

_LATIN = re.compile(r'charset="?(iso-8859-1|latin-?1|windows-1252)\b', re.IGNORECASE)  # Windows PowerShell's
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes: +1 opens, -1 closes.


class Body(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return without_nulls(data) if isinstance(data, dict) else data


def without_nulls(data: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if value is not None}


def read_object(request: Request, *, nulls: bool = False) -> dict[str, Any]:
    """The body as a JSON object whatever its content type claims. Its nulls are dropped unless asked for."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HearthError("Compressed request bodies are not supported. Send plain JSON.", status=415)
    encoding: str = json.detect_encoding(request.body)
    if encoding == "utf-8" and _LATIN.search(request.headers.get("content-type", "")):
        encoding = "cp1252"
    try:
        text = request.body.decode(encoding, "surrogatepass")
    except UnicodeError as error:
        raise HearthError(f"The request body is not valid {encoding.upper()}. Send it as UTF-8.") from error
    data = parse_json(text.encode(errors="backslashreplace"), "The request body")
    if not isinstance(data, dict):
        raise HearthError("The request body must be a JSON object.", code="invalid_json")
    return data if nulls else without_nulls(data)


def parse_json(data: bytes, what: str) -> Any:
    _check_shape(data, what)
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        problem = (
            f"{error.msg} at line {error.lineno}, column {error.colno}" if data.strip() else "it is empty"
        )
    try:
        # Clients that cut text by UTF-16 units leave half an emoji, which only the slower parser takes.
        value = json.loads(data.decode(), parse_constant=_refuse)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except ValueError:
        raise HearthError(f"{what} is not valid JSON: {problem}.", code="invalid_json") from None


def validate(model: type[M], data: Any, names: Mapping[str, str] | None = None) -> M:
    """`names` gives the client's own word for a field. Errors never quote a value: it may be private."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # Of a union's failures, the deepest is the alternative that the client meant.
        problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    path = [str(part) for part in problem["loc"] if isinstance(part, int) or _is_field(part)]
    if path and names:
        path[0] = names.get(path[0], path[0])
    param = ".".join(path) if path else None
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    words = f"{param}: {message}." if param else f"{message}."
    raise HearthError(words, param=param, fields={"reason": f"{message}."})


def _is_field(part: str) -> bool:
    """Pydantic also puts the names of a union's types in a path."""
    return part.isidentifier() and part.islower() and part not in ("str", "int", "float", "bool")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _check_shape(data: bytes, what: str) -> None:
    """Checked before parsing: a few megabytes of brackets become hundreds of megabytes of objects."""
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    values = bare.count(b'"') // 4  # A value has at most four quotes: its name and its string.
    if values <= limits.JSON_VALUES:
        skeleton = b"".join(bare.split(b'"')[::2])  # All that is outside strings.
        brackets = skeleton.translate(_BRACKET_STEPS, _NOT_BRACKETS)
        values = skeleton.count(b",") + len(brackets) // 2
    if values > limits.JSON_VALUES:
        raise HearthError(
            f"{what} holds more than {limits.JSON_VALUES:,} values. Send less at once.", status=413
        )
    depths = accumulate(memoryview(brackets).cast("b"))
    if max(depths, default=0) > limits.JSON_DEPTH:
        raise HearthError(f"{what} is nested more than {limits.JSON_DEPTH} levels deep. Flatten it.")
