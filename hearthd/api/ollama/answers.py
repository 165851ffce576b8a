"""POST /api/chat and /api/generate"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field
from sanic import HTTPResponse

from hearthd.api.common import logprobs
from hearthd.api.common.fields import Json, Stops, read_sampling
from hearthd.api.common.generation import Choice, Delta, Generation, Waiting, chat_model, generate, trims
from hearthd.api.common.messages import (
    FunctionTool,
    Part,
    ToolCallBody,
    contents,
    message_of,
    pictures_of,
    whole_arguments,
)
from hearthd.api.ollama.manage import load, unload
from hearthd.api.ollama.models import tagged
from hearthd.errors import HearthError
from hearthd.http import limits
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.stream import NDJSON, Frames, json_reply, line, write_stream
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.protocol.updates import Logprob, Reasoning, Text

TextFields = Callable[[Choice], Json]  # Where a route's replies hold their text.


def error_body(error: HearthError) -> Json:
    return {"error": error.message}


class _Options(Body):
    num_predict: int = -1
    num_ctx: int = 0
    stop: Stops = ()


class _Common(Body):
    stream: bool = True
    options: _Options = Field(default_factory=_Options)
    format: Literal["", "json"] | Json = ""
    think: bool | Literal["minimal", "low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    keep_alive: float | str = ""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.LOGPROBS)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        options = self.options
        trim = trims(request, None) if self.truncate is None else self.truncate
        return GenerationRequest(
            trim=trim,
            # To Ollama num_ctx is memory to set aside. It is no reason to refuse a prompt that fits.
            max_context=options.num_ctx if trim and options.num_ctx > 0 else None,
            sampling=read_sampling(data.get("options", {})),
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            stop=options.stop,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            schema={"type": "object"} if self.format == "json" else self.format or None,
            thinking=None if self.think is None else bool(self.think),
            reasoning_effort=self.think if isinstance(self.think, str) else None,
        )


class _Message(Body):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[Part] = ""
    thinking: str = ""
    images: list[str] = Field(default_factory=list)
    tool_calls: list[ToolCallBody] = Field(default_factory=list)
    tool_call_id: str = ""
    tool_name: str = ""

    def to_message(self) -> Message:
        calls = tuple(call.to_call() for call in self.tool_calls)
        parts = [*pictures_of(self.images), *contents(self.content)]
        return message_of(
            self.role,
            parts,
            reasoning=self.thinking,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            name=self.tool_name,
        )


class _Chat(_Common):
    messages: list[_Message] = Field(default_factory=list, max_length=limits.MESSAGES)
    tools: list[FunctionTool] = Field(default_factory=list, max_length=limits.TOOLS)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        return replace(
            super().to_request(request, data),
            messages=tuple(message.to_message() for message in self.messages),
            tools=tuple(tool.function.to_tool() for tool in self.tools),
        )


class _Generate(_Common):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False
    images: list[str] = Field(default_factory=list)

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        if data.get("context"):
            raise HearthError("context is not supported. Send the conversation to /api/chat.")
        if data.get("template"):
            raise HearthError('template is not supported. Fill it in yourself, and send "raw": true.')
        generation_request = super().to_request(request, data)
        pictures = pictures_of(self.images)
        if self.raw or self.suffix:
            if self.system:
                raise HearthError("With raw or suffix there is no place for system. Put it in the prompt.")
            return replace(
                generation_request, prompt=self.prompt, suffix=self.suffix, attachments=tuple(pictures)
            )
        system = [Message("system", self.system)] if self.system else []
        return replace(
            generation_request,
            messages=(*system, message_of("user", [*pictures, self.prompt]))
            if self.prompt or pictures
            else (),
        )


async def chat(request: Request) -> HTTPResponse | None:
    return await _answer(request, _Chat, _as_message)


async def generate_text(request: Request) -> HTTPResponse | None:
    return await _answer(request, _Generate, _as_response)


def _as_response(choice: Choice) -> Json:
    return {"response": choice.text} | ({"thinking": choice.reasoning} if choice.reasoning else {})


def _as_message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text}
    if choice.reasoning:
        message["thinking"] = choice.reasoning
    calls = [
        {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
        for index, call in enumerate(choice.calls)
        if (arguments := whole_arguments(call.arguments))
    ]
    return {"message": message | ({"tool_calls": calls} if calls else {})}


async def _answer(request: Request, kind: type[_Common], shape: TextFields) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(kind, data)
    generation_request = body.to_request(request, data)
    # This is how clients ask for loading and unloading.
    empty = not (generation_request.messages or generation_request.prompt or generation_request.suffix)
    named = request.allowed.find(str(data.get("model", ""))) if empty else None
    model = named or chat_model(request, data)
    name = tagged(model.name)

    def reply(choice: Choice, tokens: Sequence[Logprob] = (), **fields: object) -> Json:
        head = {"model": name, "created_at": datetime.now(UTC)}
        odds = {"logprobs": logprobs.described(tokens)} if tokens else {}
        return {**head, **shape(choice), **odds, "done": False, **fields}

    async def frames(generation: Generation) -> Frames:
        async for update in generation.updates():
            if isinstance(update, Waiting):
                # A blank line would crash the Python client.
                yield line(reply(Choice(0), **asdict(update)))
            elif isinstance(update, Delta):
                news = Choice(0)
                for piece in update.pieces:
                    if isinstance(piece, Text | Reasoning):
                        news.add(piece)
                if news.text or news.reasoning or update.token:
                    yield line(reply(news, [update.token] if update.token else []))
            elif update.calls:  # Calls go whole.
                yield line(reply(Choice(0, calls=update.calls)))
        yield line(reply(Choice(0), **_ending(request, generation)))

    if empty:
        reason = "unload" if body.keep_alive in (0, "0", "0s", "0m") else "load"
        if reason == "load":
            await load(request, model)
        elif named:  # A name that is unknown must not unload the default.
            await unload(named)
        return HTTPResponse(
            line(reply(Choice(0), done=True, done_reason=reason)), content_type="application/json"
        )
    async with generate(request, model, generation_request, stream=body.stream) as generation:
        if body.stream:
            await write_stream(request, frames(generation), lambda error: line(error_body(error)), NDJSON)
            return None
        [choice] = await generation.collect()
        return json_reply(reply(choice, choice.tokens, **_ending(request, generation)))


def nanoseconds_so_far(request: Request) -> int:
    return int((time.monotonic() - request.ctx.started) * 1e9)


def _ending(request: Request, generation: Generation) -> Json:
    usage = generation.usage
    return {
        "done": True,
        "done_reason": "length" if generation.choices[0].finish == "length" else "stop",
        "total_duration": nanoseconds_so_far(request),
        "load_duration": int(generation.load_seconds * 1e9),
        # Apps divide by these durations.
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_duration": max(int(usage.prompt_seconds * 1e9), 1),
        "eval_count": usage.completion_tokens,
        "eval_duration": max(int(usage.answer_seconds * 1e9), 1),
    }
