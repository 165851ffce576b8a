"""POST /v1/completions"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic import Field, StrictInt, field_validator
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.answering import answering, chat_model
from hearthd.api.common.fields import Json
from hearthd.api.common.logprobs import text_of, written
from hearthd.api.context import Request
from hearthd.api.openai.common import ChunkWriter, Common, envelope, whole_reply
from hearthd.errors import HearthError
from hearthd.http.body import read_object, validate
from hearthd.http.stream import Frames
from hearthd.protocol.messages import Detokenize
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.updates import Choice, Logprob
from hearthd.serving.generation import Delta, Generation


class _Completion(Common):
    prompt: list[str | tuple[StrictInt, ...]] = Field(max_length=limits.PROMPTS)
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.LOGPROBS)
    best_of: int = 1
    truncation_length: int | None = Field(None, ge=1)  # SillyTavern's context length.

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        is_several = isinstance(value, list) and value and isinstance(value[0], str | list)
        return value if is_several else [value]

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        if self.best_of > self.n:
            raise HearthError("best_of is not supported. Ask for `n` choices and pick one.", param="best_of")
        if self.echo and self.logprobs is not None:
            raise HearthError("The prompt's logprobs are not available. Drop echo or logprobs.", param="echo")
        generation_request = super().to_request(request, data)
        if self.truncation_length and self.truncation != "disabled":
            generation_request = replace(generation_request, trim=True, max_context=self.truncation_length)
        return replace(generation_request, suffix=self.suffix, logprobs=self.logprobs)


class _Logprobs:
    """One choice's log probabilities, which this API sends as parallel lists."""

    def __init__(self) -> None:
        self._offset = 0  # In the text, where the next token starts.
        self._rows: list[tuple[str, float, object, int]] = []

    def add(self, token: Logprob) -> None:
        if not token.ends_turn:
            others = written({text_of(other): other.logprob for other in token.alternatives})
            self._rows.append((text_of(token), token.logprob, others, self._offset))
            self._offset += len(text_of(token))

    def take(self) -> Json | None:
        """The rows that were added since the last call, as columns."""
        rows = self._rows
        self._rows = []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return dict(zip(names, zip(*rows, strict=True), strict=True)) if rows else None


class _Prompt:
    """One of a request's prompts. They run in turn, and their choices are numbered on from each other."""

    def __init__(self, first_index: int, choices: int, echo: str) -> None:
        self._first = first_index
        self._echo = echo
        self._logprobs = [_Logprobs() for _ in range(choices)]

    async def whole(self, generation: Generation) -> list[Json]:
        ended = await generation.collect(lambda index, token: self._logprobs[index].add(token))
        return [
            self._choice(choice.index, self._echo + choice.text) | {"finish_reason": choice.finish}
            for choice in ended
        ]

    def frames(self, writer: ChunkWriter, generation: Generation) -> Frames:
        opening = []
        if self._echo:
            opening = [self._choice(choice.index, self._echo) for choice in generation.choices]
        return writer.frames(generation, opening, self._chunks)

    def _chunks(self, update: Delta | Choice) -> Iterator[Json]:
        if isinstance(update, Choice):
            yield self._choice(update.index, "") | {"finish_reason": update.finish}
            return
        if update.token:
            self._logprobs[update.choice].add(update.token)
        yield self._choice(update.choice, update.text)

    def _choice(self, index: int, text: str) -> Json:
        return {"index": self._first + index, "text": text, "logprobs": self._logprobs[index].take()}


async def completions(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(_Completion, data)
    generation_request = body.to_request(request, data)
    model = chat_model(request, data)

    async def text_of_prompt(prompt: str | tuple[int, ...]) -> str:
        return prompt if isinstance(prompt, str) else await request.work.call(model, Detokenize(prompt))

    async def each_prompt() -> AsyncGenerator[tuple[_Prompt, Generation], None]:
        for number, prompt in enumerate(body.prompt):
            echo = await text_of_prompt(prompt) if body.echo else ""
            async with answering(
                request, model, replace(generation_request, prompt=prompt), stream=body.stream
            ) as generation:
                yield _Prompt(number * body.n, body.n, echo), generation

    async with aclosing(each_prompt()) as prompts:
        # The first prompt starts before the reply does, so that a refusal can still set the HTTP status.
        first, generation = await anext(prompts)
        head = envelope(generation, "cmpl", "text_completion")
        if not body.stream:
            generations = [generation]
            choices = await first.whole(generation)
            async for prompt, later in prompts:
                generations.append(later)
                choices += await prompt.whole(later)
            return whole_reply(generations, head, choices)
        writer = ChunkWriter(body, head)

        async def frames() -> Frames:
            async for frame in first.frames(writer, generation):
                yield frame
            async for prompt, later in prompts:
                async for frame in prompt.frames(writer, later):
                    yield frame

        await writer.write(request, frames())
        return None
