"""Parts of messages, tools and calls, as several dialects write them."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NoReturn

import orjson
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from hearthd.api.common.attachments import read_attachment
from hearthd.api.common.fields import Json
from hearthd.errors import HearthError
from hearthd.http.body import Body, parse_json
from hearthd.protocol.attachments import Attachment, unreadable
from hearthd.protocol.requests import Tool, ToolCall

log = logging.getLogger(__name__)

_PART_TYPES = re.compile(
    "text|refusal|thinking|reasoning|image|file|document|audio|video|tool_|_result|_upload"
)
_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}


class _File(Body):
    url: str = ""
    file_data: str = ""
    filename: str = ""
    data: str = ""


class Part(Body):
    """In OpenAI's chat form, or the flatter one of Responses."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: str | _File = ""
    file: _File | None = None
    input_audio: _File | None = None
    file_data: str = ""
    file_url: str = ""
    filename: str = ""

    def content(self) -> str | Attachment:
        match self.type:
            case "text" | "refusal" | "input_text" | "output_text":
                return self.text or self.refusal
            case "thinking" | "reasoning" | "redacted_thinking":  # Another provider's reasoning, sent back.
                return ""
            case "image_url" | "input_image":
                return read_attachment(
                    self.image_url if isinstance(self.image_url, str) else self.image_url.url, picture=True
                )
            case "file" | "input_file":
                file = self.file or self
                return read_attachment(file.file_data or self.file_url, name=file.filename)
            case "input_audio" if self.input_audio:
                return read_attachment(self.input_audio.data, name="voice note")
        return other_media(self.type)


def _as_parts(value: Any) -> Any:
    """Also accepts a lone part, a list of strings, or a tool's result that was never made into text."""
    if isinstance(value, str):
        return value
    items = value if isinstance(value, list) else [value]
    if items and not any(map(_is_part, items)):
        return orjson.dumps(value).decode()
    return [_as_part(item) for item in items]


def _as_part(item: Any) -> Any:
    if isinstance(item, str):
        return {"text": item}
    return item if _is_part(item) else {"text": json.dumps(item)}


def _is_part(item: Any) -> bool:
    """A tool's own data may have a `type` or a `text` too."""
    if not isinstance(item, dict):
        return isinstance(item, str)
    if "type" not in item:
        return item.keys() - {"cache_control"} == {"text"}
    kind = item["type"]
    return isinstance(kind, str) and (kind in item or bool(_PART_TYPES.search(kind)))


def role_of(name: Any) -> Any:
    """The roles of other APIs and libraries, in any case."""
    return _ROLES.get(name.lower(), name.lower()) if isinstance(name, str) else name


Parts = BeforeValidator(_as_parts)
Content = Annotated[str | list[Part], Parts]


def contents(content: str | Sequence[Part]) -> list[str | Attachment]:
    return [content] if isinstance(content, str) else [part.content() for part in content]


def pictures_of(images: Iterable[str]) -> list[Attachment]:
    return [read_attachment(image, picture=True) for image in images if image]


class Invocation(Body):
    name: str
    arguments: str | Json = ""
    input: str | None = None  # A custom tool's.

    def to_call(self, identity: str = "") -> ToolCall:
        return ToolCall(
            identity,
            self.name,
            read_arguments(self.arguments) if self.input is None else {"input": self.input},
        )


class ToolCallBody(Body):
    id: str = ""
    function: Invocation = Field(validation_alias=AliasChoices("function", "custom"))

    def to_call(self) -> ToolCall:
        return self.function.to_call(self.id)


class Function(Body):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class _Grammar(Body):
    definition: str = ""


class _InputFormat(Body):
    grammar: _Grammar = Field(default_factory=_Grammar)


class _Custom(Function):
    format: _InputFormat = Field(default_factory=_InputFormat)


class FunctionTool(Body):
    """A tool with neither `function` nor `custom` is a hosted tool, which runs at its vendor."""

    type: str = "function"
    function: Function | None = None
    custom: _Custom | None = None

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, data: Any) -> Any:
        """Some clients send the flat form of the Responses API."""
        is_flat = (
            isinstance(data, dict) and data.get("type") in (None, "", "function") and not data.get("function")
        )
        return {"function": data} if is_flat else data

    def to_tool(self) -> Tool | None:
        custom = self.custom
        if custom:
            return custom_tool(custom.name, custom.description, custom.format.grammar.definition)
        return self.function.to_tool() if self.function else None


def tools_of(offered: Sequence[FunctionTool]) -> tuple[Tool, ...]:
    skip_hosted(tool.type for tool in offered if not (tool.function or tool.custom))
    return tuple(filter(None, (tool.to_tool() for tool in offered)))


def custom_tool(name: str, description: str, grammar: str) -> Tool:
    """A custom tool takes free text, which models can only write as a function's one argument."""
    text = {"type": "string"}
    if grammar:
        text["description"] = f"Text that follows this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Tool(name, description, parameters | {"additionalProperties": False})


def custom_input(arguments: str) -> str:
    """The text in a new call of a custom tool. It is empty if the output limit cut the call short."""
    try:
        text: str = json.loads(arguments)["input"]
    except ValueError:
        return ""
    return text.encode(errors="replace").decode()  # A model can write half of a surrogate pair.


def read_arguments(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """An earlier call's arguments. Any that were cut short are kept as text, so that the chat can go on."""
    if isinstance(arguments, dict):
        return arguments
    try:
        value = parse_json(arguments.encode() or b"{}", "A tool call's arguments")
    except HearthError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def other_media(kind: str) -> Attachment:
    return unreadable(
        f"hearthd cannot read {kind[:40]!r} content here. Remove it, or send it as one of this API's own "
        "parts for text, pictures and documents."
    )


def refuse_media(kind: str) -> NoReturn:
    raise HearthError(other_media(kind).problem, code="unsupported_content")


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
