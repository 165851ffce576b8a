"""POST /api/chat and /api/generate"""

import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime

import orjson
from sanic import HTTPResponse

from hearthd.api.common.answering import answering, chat_model
from hearthd.api.common.conversation import whole_arguments
from hearthd.api.common.fields import Json
from hearthd.api.common.logprobs import described
from hearthd.api.context import Request
from hearthd.api.ollama import context
from hearthd.api.ollama.models import tagged
from hearthd.api.ollama.requests import ChatBody, Common, GenerateBody
from hearthd.errors import HearthError
from hearthd.http.body import read_object, validate
from hearthd.http.stream import NDJSON, Frames, json_reply, line, write_stream
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.protocol.updates import Choice
from hearthd.serving.generation import Delta, Generation, Waiting

TextFields = Callable[[Choice], Json]  # Where a route's replies hold their text.


def error_body(error: HearthError) -> Json:
    return {"error": error.message}


async def chat(request: Request) -> HTTPResponse | None:
    return await _answer(request, ChatBody, _as_message)


async def generate_text(request: Request) -> HTTPResponse | None:
    return await _answer(request, GenerateBody, _as_response)


def _as_response(choice: Choice) -> Json:
    return {"response": choice.text} | ({"thinking": choice.reasoning} if choice.reasoning else {})


def _as_message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text}
    if choice.reasoning:
        message["thinking"] = choice.reasoning
    calls = []
    for index, call in enumerate(choice.calls):
        if arguments := whole_arguments(call.arguments):
            function = {"index": index, "name": call.name, "arguments": arguments}
            calls.append({"id": call.id, "function": function})
    if calls:
        message["tool_calls"] = calls
    return {"message": message}


async def _answer(request: Request, kind: type[Common], shape: TextFields) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(kind, data)
    generation_request = body.to_request(request, data)
    # Clients ask for loading and unloading with an empty request.
    empty = not (generation_request.messages or generation_request.prompt or generation_request.suffix)
    named = request.allowed_models.find(str(data.get("model", ""))) if empty else None
    model = named or chat_model(request, data)
    name = tagged(model.name)

    def reply(choice: Choice, tokens: list[orjson.Fragment] | None = None, **fields: object) -> Json:
        head = {"model": name, "created_at": datetime.now(UTC)}
        logprobs = {"logprobs": tokens} if tokens else {}
        return {**head, **shape(choice), **logprobs, "done": False, **fields}

    def ending(generation: Generation) -> Json:
        fields = _ending(request, generation)
        if isinstance(body, GenerateBody) and not body.raw:
            fields["context"] = _context(generation_request, generation)
        return fields

    async def frames(generation: Generation) -> Frames:
        tokens: list[orjson.Fragment] = []
        async for update in generation.updates():
            if isinstance(update, Waiting):
                # Open WebUI takes a line with no text for the end, and a blank one crashes the Python client.
                # A space only begins the next line.
                yield line(reply(Choice(0), **asdict(update))) if body.return_progress else b" "
            elif isinstance(update, Delta):
                tokens += described(update.token)
                if update.text or update.reasoning:
                    yield line(reply(Choice(0, update.text, update.reasoning), tokens))
                    tokens = []
            elif update.calls:  # Calls go whole.
                yield line(reply(Choice(0, calls=update.calls)))
        yield line(reply(Choice(0), tokens, **ending(generation)))

    if empty:
        reason = "unload" if body.keep_alive in (0, "0", "0s", "0m") else "load"
        if reason == "load":
            await model.load(request.work.requester)
        elif named:  # A name that is unknown must not unload the default.
            await named.unload()
        return HTTPResponse(
            line(reply(Choice(0), done=True, done_reason=reason)), content_type="application/json"
        )
    async with answering(request, model, generation_request, stream=body.stream) as generation:
        if body.stream:
            await write_stream(request, frames(generation), lambda error: line(error_body(error)), NDJSON)
            return None
        logprobs: list[orjson.Fragment] = []
        [choice] = await generation.collect(lambda _, token: logprobs.extend(described(token)))
        return json_reply(reply(choice, logprobs, **ending(generation)))


def _context(generation_request: GenerationRequest, generation: Generation) -> list[int]:
    system = [message for message in generation_request.messages if message.role == "system"]
    turns = generation_request.messages[len(system) + generation.prepared.dropped_messages :]
    if isinstance(generation_request.prompt, str):  # It was filled into the request's own template.
        turns = (Message("user", generation_request.prompt),)
    return context.pack([*system, *turns, Message("assistant", generation.choices[0].text)])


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
