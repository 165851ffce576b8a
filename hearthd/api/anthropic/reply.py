"""POST /v1/messages and /v1/messages/count_tokens"""

import secrets
from collections.abc import Iterator
from dataclasses import asdict

from sanic import HTTPResponse

from hearthd.api.anthropic.request import read_messages
from hearthd.api.common.answering import answering
from hearthd.api.common.blocks import Change, ContentBlock, changes
from hearthd.api.common.conversation import whole_arguments
from hearthd.api.common.fields import Json
from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.http.stream import Frames, event, json_reply, write_stream
from hearthd.serving.generation import Generation, Waiting

_SIGNATURE = "unsigned"  # Clients drop thinking that has no signature. hearthd never checks signatures.


def error_body(error: HearthError) -> Json:
    kind = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
    }.get(error.status, "invalid_request_error")
    message = error.message
    if "context_length" in error.fields:
        # Claude Code compacts its history when it reads these words.
        tokens = error.fields["prompt_tokens"]
        context = error.fields["context_length"]
        message = f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


async def count_message(request: Request) -> HTTPResponse:
    body, generation_request = read_messages(request)
    model = request.allowed_models.choose(body.model, "chat")
    tokens = await request.app.ctx.generator.count_tokens(request.work, model, generation_request)
    return json_reply({"input_tokens": tokens})


async def create_message(request: Request) -> HTTPResponse | None:
    body, generation_request = read_messages(request)
    model = request.allowed_models.choose(body.model, "chat")
    async with answering(request, model, generation_request, stream=body.stream) as generation:
        identity = "msg_" + secrets.token_hex(12)
        head = {"id": identity, "type": "message", "role": "assistant", "model": model.name}
        if body.stream:
            frames = _frames(generation, head, body.max_tokens)
            await write_stream(request, frames, lambda error: event(error_body(error), "error"))
            return None
        blocks: list[ContentBlock] = []
        async for _ in changes(generation, blocks):
            pass
        content = [_content(block) for block in blocks]
        ending = _ending(generation, body.max_tokens)
        return json_reply({**head, "content": content, **ending, "usage": _usage(generation)})


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)


async def _frames(generation: Generation, head: Json, max_tokens: int | None) -> Frames:
    start: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
    yield _event("message_start", message=head | start)
    async for change in changes(generation, []):
        if isinstance(change, Waiting):
            yield _event("ping", **asdict(change))
        else:
            for frame in _block_frames(change):
                yield frame
    yield _event("message_delta", delta=_ending(generation, max_tokens), usage=_usage(generation))
    yield _event("message_stop")


def _block_frames(change: Change) -> Iterator[bytes]:
    block = change.block

    def delta(kind: str, field: str, text: str) -> bytes:
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    match change.what, block.kind:
        case "open", _:
            yield _event("content_block_start", index=block.index, content_block=_content(block))
        case "grow", "text":
            yield delta("text_delta", "text", change.text)
        case "grow", "reasoning":
            yield delta("thinking_delta", "thinking", change.text)
        case "grow", "call":
            yield delta("input_json_delta", "partial_json", change.text)
        case "close", kind:
            if kind == "reasoning":
                yield delta("signature_delta", "signature", _SIGNATURE)
            yield _event("content_block_stop", index=block.index)


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    arguments = whole_arguments(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments or {}}


def _ending(generation: Generation, max_tokens: int | None) -> Json:
    choice = generation.choices[0]
    usage = generation.usage
    if choice.finish == "length":
        full = usage.prompt_tokens + usage.completion_tokens >= generation.model.context
        cut_by_context = full and usage.completion_tokens != max_tokens
        reason = "model_context_window_exceeded" if cut_by_context else "max_tokens"
    elif choice.finish == "tool_calls":
        reason = "tool_use"
    else:
        reason = "stop_sequence" if choice.stop_string else "end_turn"
    return {"stop_reason": reason, "stop_sequence": choice.stop_string if reason == "stop_sequence" else None}


def _usage(generation: Generation) -> Json:
    """The three kinds of input add up to the prompt."""
    usage = generation.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
