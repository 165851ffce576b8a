"""Parts of messages, tools and calls, as several dialects write them."""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn

import orjson
from pydantic import Field

from hearthd.api.common.attachments import read_attachment
from hearthd.api.common.fields import Json
from hearthd.errors import HearthError
from hearthd.http.body import Body, parse_json
from hearthd.protocol.attachments import PLACE, Attachment
from hearthd.protocol.requests import Message, Role, Tool, ToolCall

log = logging.getLogger(__name__)


class _File(Body):
    url: str = ""
    file_data: str = ""
    filename: str = ""


class Part(Body):
    """In OpenAI's chat form, or the flatter one of Responses."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: str | _File = ""
    file: _File | None = None
    file_data: str = ""
    file_url: str = ""
    filename: str = ""

    def content(self) -> str | Attachment:
        match self.type:
            case "text" | "refusal" | "input_text" | "output_text":
                return self.text or self.refusal
            case "image_url" | "input_image":
                return read_attachment(
                    self.image_url if isinstance(self.image_url, str) else self.image_url.url, picture=True
                )
            case "file" | "input_file":
                file = self.file or self
                return read_attachment(file.file_data or self.file_url, name=file.filename)
        return refuse_media(self.type)


def contents(content: str | Sequence[Part]) -> list[str | Attachment]:
    return [content] if isinstance(content, str) else [part.content() for part in content]


def message_of(role: Role, parts: Sequence[str | Attachment], **fields: Any) -> Message:
    """Parts go on lines of their own, but a picture needs no line break."""
    text, after_picture = "", True
    for part in parts:
        is_picture = isinstance(part, Attachment) and part.is_picture
        text += ("" if is_picture or after_picture else "\n") + (part if isinstance(part, str) else PLACE)
        after_picture = is_picture
    return Message(
        role, text, attachments=tuple(part for part in parts if isinstance(part, Attachment)), **fields
    )


def pictures_of(images: Iterable[str]) -> list[Attachment]:
    return [read_attachment(image, picture=True) for image in images if image]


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
        f"hearthd reads text, pictures and documents, and this request holds {kind[:40]!r} content. "
        "Remove it.",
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
