"""The Responses API's items and tools, as messages and functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from hearthd import limits
from hearthd.api.common.conversation import (
    Content,
    Part,
    contents,
    custom_tool,
    read_arguments,
    role_of,
)
from hearthd.api.common.fields import Json
from hearthd.http.body import Body
from hearthd.protocol.attachments import unreadable
from hearthd.protocol.requests import Message, Tool, ToolCall, message_of

# Starts our `encrypted_content`, which is the reasoning itself: the client may read it anyway.
PLAIN = "plain:"


class Named(Body):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    @property
    def flat_name(self) -> str:
        """Models know no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Item(Named):
    type: str = "message"
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(role_of)] = "user"
    content: Content = ""
    summary: list[Part] = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: Content = ""

    def to_message(self) -> Message | None:
        match self.type:
            case "message":
                return message_of(self.role, contents(self.content))
            case "reasoning":
                return Message("assistant", reasoning=self._reasoning())
            case "function_call":
                return self._call(read_arguments(self.arguments))
            case "custom_tool_call":
                return self._call({"input": self.input})
            case "function_call_output" | "custom_tool_call_output":
                return message_of("tool", contents(self.output), tool_call_id=self.call_id)
        if self.type.endswith(("_call", "_output", "_list_tools")):
            return None  # What a hosted tool did, in a conversation that began elsewhere.
        problem = f"hearthd cannot read input items of the type {self.type[:40]!r}. Leave them out."
        return message_of("user", [unreadable(problem)])

    def _call(self, arguments: Json) -> Message:
        return Message("assistant", tool_calls=(ToolCall(self.call_id, self.flat_name, arguments),))

    def _reasoning(self) -> str:
        if self.encrypted_content.startswith(PLAIN):
            return self.encrypted_content.removeprefix(PLAIN)
        parts = self.content or self.summary
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


def to_messages(items: Sequence[Item]) -> Iterator[Message]:
    """An answer's reasoning, text and calls are items of their own, but one message to the model."""
    answer: list[Message] = []
    for message in filter(None, (item.to_message() for item in items)):
        if message.role == "assistant":
            answer.append(message)
            continue
        if answer:
            yield _merged(answer)
            answer = []
        yield message
    if answer:
        yield _merged(answer)


def _merged(parts: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(part.content for part in parts if part.content),
        "\n\n".join(part.reasoning for part in parts if part.reasoning),
        tuple(call for part in parts for call in part.tool_calls),
        attachments=tuple(attachment for part in parts for attachment in part.attachments),
    )


class _InputFormat(Body):
    definition: str = ""


class Proposal(Named):
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    format: _InputFormat = Field(default_factory=_InputFormat)
    tools: list[Proposal] = Field(default_factory=list, max_length=limits.TOOLS)

    def flattened(self) -> list[Proposal]:
        if self.type != "namespace":
            return [self]
        return [tool.model_copy(update={"namespace": self.name}) for tool in self.tools]

    def to_tool(self) -> Tool:
        if self.type == "function":
            return Tool(self.flat_name, self.description, self.parameters, self.strict)
        return custom_tool(self.flat_name, self.description, self.format.definition)
