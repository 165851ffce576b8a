"""POST /v1/chat/completions, and llama-server's /apply-template, which shows its prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field
from sanic import HTTPResponse

from hearthd.api.common.fields import Json
from hearthd.api.common.generation import Choice, Delta, chat_model, generate, render_prompt
from hearthd.api.common.logprobs import described
from hearthd.api.common.messages import FunctionTool, Part, ToolCallBody, contents, message_of, refuse_media
from hearthd.api.openai.common import Common, envelope, stream_reply, whole_reply
from hearthd.errors import HearthError
from hearthd.http import limits
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.stream import json_reply
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.protocol.updates import CallArguments, CallStart, Logprob, Piece, Reasoning, Text


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCallBody] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""

    def to_message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        calls = tuple(call.to_call() for call in self.tool_calls)
        return message_of(
            role,
            contents(self.content),
            reasoning=self.reasoning,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class _Chat(Common):
    messages: list[_Message] = Field(min_length=1, max_length=limits.MESSAGES)
    prompt: str = ""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.LOGPROBS)
    tools: list[FunctionTool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("thinking_budget", "thinking_budget_tokens", "reasoning_budget"),
    )
    chat_template_kwargs: Json = Field(default_factory=dict)
    modalities: list[str] = Field(default_factory=list)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        if data.get("functions"):
            raise HearthError("`functions` is not supported. Send `tools` instead.", param="functions")
        if "audio" in self.modalities:
            refuse_media("audio")
        system = [Message("system", self.prompt)] if self.prompt else []
        choice = self.tool_choice
        return replace(
            super().to_request(request, data),
            messages=(*system, *(message.to_message() for message in self.messages)),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            tools=tuple(tool.function.to_tool() for tool in self.tools),
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            thinking_budget=None if self.thinking_budget == -1 else self.thinking_budget,
            template_kwargs=self.chat_template_kwargs,
        )


async def chat_completions(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(_Chat, data)

    def translate(update: Delta | Choice) -> Iterator[Json]:
        if isinstance(update, Choice):
            yield {"index": update.index, "delta": {}, "finish_reason": update.finish}
            return
        logprobs = _logprobs([update.token] if update.token else [])
        # A chunk for each piece, because some clients read only a chunk's first call.
        for delta in [_delta(piece) for piece in update.pieces] or [{}]:
            yield {"index": update.choice, "delta": delta, "logprobs": logprobs}
            logprobs = None

    wanted = body.to_request(request, data)
    async with generate(request, chat_model(request, data), wanted, stream=body.stream) as generation:
        if body.stream:
            head = envelope(generation, "chatcmpl", "chat.completion.chunk")
            opening = [
                {"index": index, "delta": {"role": "assistant", "content": ""}} for index in range(body.n)
            ]
            await stream_reply(request, body, generation, head, opening, translate)
            return None
        choices = [_whole(choice) for choice in await generation.collect()]
        return whole_reply(generation, envelope(generation, "chatcmpl", "chat.completion"), choices)


async def apply_template(request: Request) -> HTTPResponse:
    data = read_object(request)
    wanted = validate(_Chat, data).to_request(request, data)
    return json_reply({"prompt": await render_prompt(request, chat_model(request, data), wanted)})


def _delta(piece: Piece) -> Json:
    match piece:
        case Text():
            return {"content": piece.text}
        case Reasoning():
            return {"reasoning_content": piece.text}
        case CallStart():
            return {"tool_calls": [{"index": piece.index, **_call(piece.id, piece.name, "")}]}
        case CallArguments():
            return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.text}}]}


def _call(identity: str, name: str, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _whole(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message["content"] = choice.text or None
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in choice.calls]
    logprobs = _logprobs(choice.tokens)
    return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish}


def _logprobs(tokens: Sequence[Logprob]) -> Json | None:
    content = described(tokens)
    return {"content": content} if content else None
