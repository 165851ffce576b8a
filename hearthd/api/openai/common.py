"""What chat completions and text completions share."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Literal

from pydantic import Field
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.answering import error_body, trims
from hearthd.api.common.fields import Controls, Format, Json
from hearthd.api.context import Request
from hearthd.http.body import Body
from hearthd.http.stream import Frames, comment, event, json_reply, write_stream
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.updates import Choice
from hearthd.serving.generation import Delta, Generation, Waiting


class _StreamOptions(Body):
    include_usage: bool = False


class Common(Controls):
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    n: int = Field(1, ge=1, le=limits.CHOICES)
    response_format: Format | None = None
    json_schema: Json | None = None  # llama-server's
    truncation: Literal["auto", "disabled"] | None = None

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        schema = self.response_format.to_schema() if self.response_format else None
        if self.json_schema is not None and schema in (None, {"type": "object"}):
            schema = self.json_schema  # It says more than a format that has no schema of its own.
        return replace(
            self.to_base_request(data),
            trim=trims(request, self.truncation),
            n=self.n,
            schema=schema,
        )


def envelope(generation: Generation, prefix: str, kind: str) -> Json:
    identity = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": generation.model.name}


def whole_reply(generations: Sequence[Generation], head: Json, choices: list[Json]) -> HTTPResponse:
    return json_reply({**head, "choices": choices, "usage": _usage(generations), **_extras(generations[-1])})


class ChunkWriter:
    """One stream, of one generation or of several in turn."""

    def __init__(self, body: Common, head: Json) -> None:
        self._body = body
        self._head = head
        self._generations: list[Generation] = []

    async def frames(
        self,
        generation: Generation,
        opening: Iterable[Json],
        translate: Callable[[Delta | Choice], Iterable[Json]],
    ) -> Frames:
        self._generations.append(generation)
        for choice in opening:
            yield self._chunk(choice, {})
        async for update in generation.updates():
            if isinstance(update, Waiting):
                yield comment(asdict(update))
                continue
            last = isinstance(update, Choice) and all(choice.finish for choice in generation.choices)
            for choice in translate(update):
                yield self._chunk(choice, _extras(generation) if last else {})

    async def write(self, request: Request, frames: Frames) -> None:
        async def ended() -> Frames:
            async with aclosing(frames):
                async for frame in frames:
                    yield frame
            if self._body.stream_options.include_usage:
                yield event({**self._head, "choices": [], "usage": _usage(self._generations)})
            yield b"data: [DONE]\n\n"

        await write_stream(request, ended(), lambda error: event(error_body(error)))

    def _chunk(self, choice: Json, extras: Json) -> bytes:
        # Some pages take a chunk without finish_reason for the end.
        return event(
            {**self._head, "choices": [{"logprobs": None, "finish_reason": None, **choice}], **extras}
        )


def _usage(generations: Sequence[Generation]) -> Json:
    prompt = sum(generation.usage.prompt_tokens for generation in generations)
    completion = sum(generation.usage.completion_tokens for generation in generations)
    cached = sum(generation.usage.cached_tokens for generation in generations)
    reasoning = sum(choice.reasoning_tokens for generation in generations for choice in generation.choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def timings(generation: Generation) -> Json:
    """In llama-server's names, which several apps display."""
    usage = generation.usage
    return {
        "queue_ms": round(usage.queue_seconds * 1000, 1),
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prefill_tokens,
        "prompt_ms": round(usage.prompt_seconds * 1000, 1),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": round(usage.answer_seconds * 1000, 1),
        "predicted_per_second": generation.rate,
    }


def _extras(generation: Generation) -> Json:
    """The fields that hearthd adds to OpenAI's."""
    prepared = generation.prepared
    extras = {"timings": timings(generation)}
    if prepared.dropped_messages or prepared.dropped_tokens:
        extras["dropped"] = {"messages": prepared.dropped_messages, "tokens": prepared.dropped_tokens}
    return extras
