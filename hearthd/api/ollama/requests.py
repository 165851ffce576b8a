"""Ollama's chat and generate requests, as GenerationRequests."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import BeforeValidator, Field

from hearthd import limits
from hearthd.api.common.answering import trims
from hearthd.api.common.conversation import (
    Content,
    FunctionTool,
    ToolCallBody,
    contents,
    pictures_of,
    role_of,
    tools_of,
)
from hearthd.api.common.fields import Json, Stops, read_sampling
from hearthd.api.context import Request
from hearthd.api.ollama import context
from hearthd.errors import HearthError
from hearthd.http.body import Body, parse_json
from hearthd.protocol.requests import GenerationRequest, Message, Role, message_of

_PLACEHOLDER = re.compile(r"(?:\s*\{\{- |\{\{) *\.(Prompt|System|Suffix|Response) *(?: -\}\}\s*|\}\})")


def _as_format(value: Any) -> Any:
    """Ollama's own command passes a schema on as the text that it was given."""
    if not isinstance(value, str):
        return value
    return parse_json(value.encode(), "format") if value.lstrip().startswith("{") else value.lower()


class _Options(Body):
    num_predict: int = -1
    num_ctx: int = 0
    stop: Stops = ()


class Common(Body):
    stream: bool = True
    options: _Options = Field(default_factory=_Options)
    format: Annotated[Literal["", "json"] | Json, BeforeValidator(_as_format)] = ""
    think: bool | Literal["minimal", "low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    keep_alive: float | str = ""
    return_progress: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.LOGPROBS)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        options = self.options
        trim = trims(request, None) if self.truncate is None else self.truncate
        return GenerationRequest(
            trim=trim,
            # To Ollama num_ctx is memory to set aside. It is no reason to refuse a prompt that fits.
            max_context=options.num_ctx if trim and options.num_ctx > 0 else None,
            sampling=read_sampling(data.get("options", {}), clamp=True),
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            stop=options.stop,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            schema={"type": "object"} if self.format == "json" else self.format or None,
            thinking=None if self.think is None else bool(self.think),
            reasoning_effort=self.think if isinstance(self.think, str) else None,
        )


class _Message(Body):
    role: Annotated[str, BeforeValidator(role_of)] = "user"
    content: Content = ""
    thinking: str = ""
    images: list[str] = Field(default_factory=list)
    tool_calls: list[ToolCallBody] = Field(default_factory=list)
    tool_call_id: str = ""
    tool_name: str = ""

    def to_message(self) -> Message:
        calls = tuple(call.to_call() for call in self.tool_calls)
        parts = [*pictures_of(self.images), *contents(self.content)]
        if self.role == "thinking":
            return Message("assistant", reasoning=message_of("assistant", parts).content)
        role = self.role
        speaker = []
        if role not in get_args(Role):  # Ollama takes any role. The model is told whose words they are.
            speaker = [f"{role}:"] if role else []
            role = "user"
        return message_of(
            cast(Role, role),
            [*speaker, *parts],
            reasoning=self.thinking,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            name=self.tool_name,
        )


class ChatBody(Common):
    messages: list[_Message] = Field(default_factory=list, max_length=limits.MESSAGES)
    tools: list[FunctionTool] = Field(default_factory=list, max_length=limits.TOOLS)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        return replace(
            super().to_request(request, data),
            messages=tuple(self._turns()),
            tools=tools_of(self.tools),
        )

    def _turns(self) -> Iterator[Message]:
        """Continue sends an answer's reasoning as a message of its own, before the answer."""
        thoughts = ""
        for sent in self.messages:
            message = sent.to_message()
            if sent.role == "thinking":
                thoughts += message.reasoning
                continue
            if message.role == "assistant":
                message = replace(message, reasoning=message.reasoning or thoughts)
            yield message
            thoughts = ""


class GenerateBody(Common):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False
    template: str = ""
    context: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = Field(default_factory=list)
    images: list[str] = Field(default_factory=list)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        generation_request = super().to_request(request, data)
        pictures = pictures_of(self.images)
        if self.raw or self.suffix or self.template:
            return replace(generation_request, **self._raw_text(), attachments=tuple(pictures))
        if not (self.prompt or pictures):
            return generation_request
        earlier = context.unpack(self.context)
        if self.system:
            earlier = [Message("system", self.system), *(turn for turn in earlier if turn.role != "system")]
        return replace(generation_request, messages=(*earlier, message_of("user", [*pictures, self.prompt])))

    def _raw_text(self) -> dict[str, Any]:
        template = self.template if self.template and not self.raw else "{{ .Prompt }}"
        # The parts alternate between literal text and placeholders' names. The answer begins at .Response.
        parts = _PLACEHOLDER.split(template)
        if "Response" in parts[1::2]:
            parts = parts[: 2 * parts[1::2].index("Response") + 1]
        literals = parts[::2]
        placeholders = parts[1::2]
        if any("{{" in text for text in literals):
            raise HearthError(
                "A template may hold only {{ .System }}, {{ .Prompt }}, {{ .Suffix }} and {{ .Response }}. "
                'Fill anything else in yourself, and send "raw": true.',
                param="template",
            )
        for name, value in (
            ("System", self.system),
            ("Prompt", self.prompt),
            ("context", self.raw and self.context),
        ):
            if value and name not in placeholders:
                raise HearthError(
                    f"With raw, suffix or this template there is no place for {name.lower()}. Put it in "
                    "the prompt."
                )
        values = {"System": self.system, "Prompt": self.prompt, "Suffix": self.suffix}
        if len(parts) * max(map(len, values.values())) > 3 * limits.BODY_BYTES:
            raise HearthError("The filled template is too long. Send less.", status=413, param="template")
        prompt = "".join(values[part] if index % 2 else part for index, part in enumerate(parts))
        prompt = "".join(turn.content for turn in context.unpack(self.context)) + prompt
        return {"prompt": prompt, "suffix": "" if "Suffix" in placeholders else self.suffix}
