"""POST /v1/chat/completions, and llama-server's /apply-template, which shows its prompt."""

from collections.abc import Iterator

import orjson
from sanic import HTTPResponse

from hearthd.api.common.answering import answering, chat_model
from hearthd.api.common.conversation import custom_input
from hearthd.api.common.fields import Json
from hearthd.api.common.logprobs import described
from hearthd.api.context import Request
from hearthd.api.openai.chat_request import CompletionBody
from hearthd.api.openai.common import ChunkWriter, envelope, whole_reply
from hearthd.http.body import read_object, validate
from hearthd.http.stream import json_reply
from hearthd.protocol.updates import CallArguments, CallStart, Choice, Piece, Reasoning, StreamedCall, Text
from hearthd.serving.generation import Delta


class _Shape:
    """Writes calls as the request's tools were offered: as functions, custom tools or `functions`."""

    def __init__(self, body: CompletionBody) -> None:
        self._older = body.wants_function_call
        self._custom = {tool.custom.name for tool in body.tools if tool.custom}
        self._held: set[tuple[int, int]] = set()  # Custom calls, by choice and index. They are sent whole.

    def whole(self, choice: Choice, tokens: list[orjson.Fragment]) -> Json:
        message: Json = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message |= {"content": choice.text or None, **self._calls(list(map(self._call, choice.calls)))}
        return {
            "index": choice.index,
            "message": message,
            "logprobs": _logprobs(tokens),
            "finish_reason": self._finish(choice),
        }

    def chunks(self, update: Delta | Choice) -> Iterator[Json]:
        if isinstance(update, Choice):
            for index, call in enumerate(update.calls):
                if (update.index, index) in self._held:
                    yield {
                        "index": update.index,
                        "delta": self._calls([{"index": index, **self._call(call)}]),
                    }
            yield {"index": update.index, "delta": {}, "finish_reason": self._finish(update)}
            return
        logprobs = _logprobs(described(update.token))
        # A chunk for each piece, because some clients read only a chunk's first call.
        deltas = [self._delta(update.choice, piece) for piece in update.pieces]
        for delta in deltas or [{}]:
            yield {"index": update.choice, "delta": delta, "logprobs": logprobs}
            logprobs = None

    def _delta(self, choice: int, piece: Piece) -> Json:
        match piece:
            case Text():
                return {"content": piece.text}
            case Reasoning():
                return {"reasoning_content": piece.text}
            case CallStart() if piece.name in self._custom:
                self._held.add((choice, piece.index))
            case CallStart():
                return self._calls([{"index": piece.index, **self._call(StreamedCall(piece.id, piece.name))}])
            case CallArguments() if (choice, piece.index) not in self._held:
                return self._calls([{"index": piece.index, "function": {"arguments": piece.text}}])
        return {}

    def _call(self, call: StreamedCall) -> Json:
        if call.name not in self._custom:
            return {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
        text = custom_input(call.arguments)
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}

    def _calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._older else {"tool_calls": calls}

    def _finish(self, choice: Choice) -> str | None:
        return "function_call" if self._older and choice.finish == "tool_calls" else choice.finish


async def chat_completions(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(CompletionBody, data)
    generation_request = body.to_request(request, data)
    shape = _Shape(body)
    async with answering(
        request, chat_model(request, data), generation_request, stream=body.stream
    ) as generation:
        if body.stream:
            writer = ChunkWriter(body, envelope(generation, "chatcmpl", "chat.completion.chunk"))
            opening = [
                {"index": index, "delta": {"role": "assistant", "content": ""}} for index in range(body.n)
            ]
            await writer.write(request, writer.frames(generation, opening, shape.chunks))
            return None
        tokens: list[list[orjson.Fragment]] = [[] for _ in range(body.n)]
        ended = await generation.collect(lambda index, token: tokens[index].extend(described(token)))
        choices = [shape.whole(choice, tokens[choice.index]) for choice in ended]
        return whole_reply([generation], envelope(generation, "chatcmpl", "chat.completion"), choices)


async def apply_template(request: Request) -> HTTPResponse:
    data = read_object(request)
    generation_request = validate(CompletionBody, data).to_request(request, data)
    model = chat_model(request, data)
    prompt = await request.app.ctx.generator.render_prompt(request.work, model, generation_request)
    return json_reply({"prompt": prompt})


def _logprobs(content: list[orjson.Fragment]) -> Json | None:
    return {"content": content} if content else None
