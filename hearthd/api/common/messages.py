"""Parts of messages, tools and calls, as several dialects write them."""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn

import orjson
from pydantic import Field

from hearthd.api.common.fields import Json
from hearthd.errors import HearthError
from hearthd.http.body import Body, parse_json
from hearthd.protocol.requests import Tool, ToolCall

log = logging.getLogger(__name__)


class Part(Body):
    type: str = "text"
    text: str = ""
    refusal: str = ""


def join_parts(content: str | Sequence[Part]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in ("text", "refusal", "input_text", "output_text"):
            refuse_media(part.type)
    return "\n".join(part.text or part.refusal for part in content)


class _Invocation(Body):
    name: str
    arguments: str | Json = ""


class ToolCallBody(Body):
    id: str = ""
    function: _Invocation

    def to_call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, read_arguments(self.function.arguments))


class Function(Body):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


def read_arguments(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """An earlier call's arguments. One that was cut short is kept as text, or the chat could never go on."""
    if isinstance(arguments, dict):
        return arguments
    try:
        value = parse_json(arguments.encode() or b"{}", "A tool call's arguments")
    except HearthError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def refuse_media(kind: str) -> NoReturn:
    raise HearthError(
        f"hearthd reads only text for now, and this request holds {kind[:40]!r} content. "
        "Remove images, audio and files.",
        code="unsupported_content",
    )


def whole_arguments(arguments: str) -> orjson.Fragment | None:
    """A new call's arguments as an object, digit for digit. None if the output limit cut them short."""
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return orjson.Fragment(arguments)


def skip_hosted(kinds: Iterable[str]) -> None:
    """Agents always offer tools that run at their vendor, so refusing those would refuse the agent."""
    if skipped := sorted({kind[:40] for kind in kinds})[:10]:
        log.info("Skipped tools that hearthd does not host: %a", skipped)
