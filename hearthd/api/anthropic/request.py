"""Anthropic's request, as a GenerationRequest."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from hearthd import limits
from hearthd.api.common.answering import trims
from hearthd.api.common.attachments import read_attachment
from hearthd.api.common.conversation import Parts, other_media, role_of, skip_hosted
from hearthd.api.common.fields import Format, Json, OutputLimit, Stops, read_sampling
from hearthd.api.context import Request
from hearthd.http.body import Body, read_object, validate
from hearthd.protocol.attachments import Attachment
from hearthd.protocol.requests import GenerationRequest, Message, Tool, ToolCall, message_of

# Claude Code's first line changes between requests, which would make all that follows it miss the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Source(Body):
    type: str
    data: str = ""
    media_type: str = ""
    content: "str | list[_Content]" = ""


class _Content(Body):
    """A block that stands for text, a picture or a document."""

    type: str = "text"
    text: str = ""
    source: _Source | str = ""
    title: str = ""
    context: str = ""
    tool_name: str = ""
    content: "Annotated[str | list[_Content], Parts]" = ""

    def contents(self) -> list[str | Attachment]:
        source = self.source
        if self.type in ("text", "tool_reference"):
            return [self.text or self.tool_name]
        if self.type in ("search_result", "compaction", "mcp_tool_result"):
            origin = source if isinstance(source, str) else ""
            return [*filter(None, [self.title, origin]), *_contents(self.content)]
        if self.type not in ("image", "document") or isinstance(source, str):
            return [other_media(self.type)]
        if source.type in ("text", "content"):
            nested = _contents(source.content) if source.content else []
            return [*filter(None, [self.title, self.context, source.data]), *nested]
        file = read_attachment(
            source.data, picture=self.type == "image", name=self.title, media_type=source.media_type
        )
        return [self.context, file] if self.context else [file]


def _contents(content: str | list[_Content]) -> list[str | Attachment]:
    return [content] if isinstance(content, str) else [part for block in content for part in block.contents()]


class _Block(_Content):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    is_error: bool = False

    def to_result(self) -> Message:
        result = message_of("tool", _contents(self.content), tool_call_id=self.tool_use_id)
        return replace(result, content=f"Error: {result.content}") if self.is_error else result


class _Message(Body):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(role_of)]
    content: Annotated[str | list[_Block], Parts] = ""

    def to_messages(self) -> Iterator[Message]:
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        texts: list[str | Attachment] = []
        thoughts = []
        calls = []
        results = []
        for block in self.content:
            match self.role, block.type:
                case "user", "tool_result":
                    results.append(block.to_result())
                case "assistant", "tool_use":
                    calls.append(ToolCall(block.id, block.name, block.input))
                case "assistant", "thinking" | "redacted_thinking":
                    thoughts.append(block.thinking)
                case "assistant", kind if kind.endswith(("_tool_use", "_tool_result")):
                    pass  # What a hosted tool did, in a conversation that began elsewhere.
                case _:
                    texts.extend(block.contents())
        yield from results
        if texts or not results:
            yield message_of(self.role, texts, reasoning="\n".join(thoughts), tool_calls=tuple(calls))


class _Tool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)


class _Output(Body):
    effort: str | None = None
    format: Format | None = None


class Messages(Body):
    model: object = None
    messages: list[_Message] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | list[_Content] = ""
    stream: bool = False
    max_tokens: OutputLimit | Literal[0] = None  # 0 only puts the prompt in the cache.
    stop_sequences: Stops = ()
    tools: list[_Tool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _Output = Field(default_factory=_Output)
    output_format: Format | None = None  # The older name of output_config.format.


def read_messages(request: Request) -> tuple[Messages, GenerationRequest]:
    data = read_object(request)
    body = validate(Messages, data)
    system = message_of("system", _contents(body.system))
    system = replace(system, content=_BILLING.sub("", system.content))
    turns = [message for turn in body.messages for message in turn.to_messages()]
    skip_hosted(tool.type for tool in body.tools if tool.type != "custom")
    choice = body.tool_choice
    shape = body.output_config.format or body.output_format
    thinks = body.thinking.type != "disabled"
    return body, GenerationRequest(
        messages=(system, *turns) if system.content else tuple(turns),
        trim=trims(request, None),
        sampling=read_sampling(data),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        schema=shape.to_schema() if shape else None,
        tools=tuple(
            Tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in body.tools
            if tool.type == "custom"
        ),
        tool_choice=choice.type if choice.type in ("auto", "none") else "required",
        tool_name=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=thinks,
        reasoning_effort=body.output_config.effort if thinks else None,
        thinking_budget=body.thinking.budget_tokens,
    )
