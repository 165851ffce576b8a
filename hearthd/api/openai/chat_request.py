"""OpenAI's chat request, as a GenerationRequest."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from hearthd import limits
from hearthd.api.common.conversation import (
    Content,
    Function,
    FunctionTool,
    Invocation,
    ToolCallBody,
    contents,
    refuse_media,
    role_of,
    tools_of,
)
from hearthd.api.common.fields import Json
from hearthd.api.context import Request
from hearthd.api.openai.common import Common
from hearthd.http.body import Body
from hearthd.protocol.requests import GenerationRequest, Message, Role, message_of


def _text_only(value: Any) -> Any:
    """Other providers return reasoning as an object that only they can read."""
    return value if isinstance(value, str) else ""


class _Message(Body):
    role: Annotated[Role, BeforeValidator(role_of)]
    content: Content = ""
    refusal: str = ""
    reasoning: Annotated[str, BeforeValidator(_text_only)] = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCallBody] = Field(default_factory=list)
    function_call: Invocation | None = None
    tool_call_id: str = ""
    name: str = ""

    def to_message(self) -> Message:
        calls = [call.to_call() for call in self.tool_calls]
        if not calls and self.function_call:
            calls = [self.function_call.to_call()]
        fields = {"reasoning": self.reasoning, "tool_call_id": self.tool_call_id, "name": self.name}
        return message_of(
            self.role, contents(self.content or self.refusal), tool_calls=tuple(calls), **fields
        )


class _Allowed(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field(max_length=limits.TOOLS)


class _ToolChoice(FunctionTool):
    allowed_tools: _Allowed | None = None


class CompletionBody(Common):
    messages: list[_Message] = Field(min_length=1, max_length=limits.MESSAGES)
    prompt: str = ""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.LOGPROBS)
    tools: list[FunctionTool] = Field(default_factory=list, max_length=limits.TOOLS)
    functions: list[Function] = Field(default_factory=list, max_length=limits.TOOLS)  # The older form.
    tool_choice: Literal["auto", "none", "required", "any"] | _ToolChoice = Field(
        "auto", validation_alias=AliasChoices("tool_choice", "function_call")
    )
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("thinking_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
    )
    chat_template_kwargs: Json = Field(default_factory=dict)
    modalities: list[str] = Field(default_factory=list)

    @property
    def wants_function_call(self) -> bool:
        return bool(self.functions) and not self.tools

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        if "audio" in self.modalities:
            refuse_media("audio")
        system = [Message("system", self.prompt)] if self.prompt else []
        generation_request = replace(
            super().to_request(request, data),
            messages=(*system, *(message.to_message() for message in self.messages)),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            tools=(*tools_of(self.tools), *(function.to_tool() for function in self.functions)),
            parallel_tool_calls=self.parallel_tool_calls and not self.wants_function_call,
            reasoning_effort=self.reasoning_effort,
            thinking_budget=None if self.thinking_budget == -1 else self.thinking_budget,
            template_kwargs=self.chat_template_kwargs,
        )
        choice = self.tool_choice
        if isinstance(choice, str):
            return replace(generation_request, tool_choice="required" if choice == "any" else choice)
        allowed = choice.allowed_tools
        if allowed:
            names = {tool.name for tool in tools_of(allowed.tools)}
            return replace(
                generation_request,
                tools=tuple(tool for tool in generation_request.tools if tool.name in names),
                tool_choice=allowed.mode,
            )
        named = choice.to_tool()
        return replace(
            generation_request, tool_choice="required", tool_name=named.name if named else choice.type
        )
