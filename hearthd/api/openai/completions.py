"""POST /v1/completions"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, StrictInt, field_validator
from sanic import HTTPResponse

from hearthd.api.common.fields import Json
from hearthd.api.common.generation import Choice, Delta, chat_model, generate
from hearthd.api.common.logprobs import text_of
from hearthd.api.openai.common import Common, envelope, stream_reply, whole_reply
from hearthd.errors import HearthError
from hearthd.http import limits
from hearthd.http.body import read_object, validate
from hearthd.http.context import Request
from hearthd.http.model_calls import call_model
from hearthd.protocol.messages import Detokenize
from hearthd.protocol.requests import GenerationRequest
from hearthd.protocol.updates import Logprob, Text


class _Completion(Common):
    prompt: str | tuple[StrictInt, ...]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.LOGPROBS)
    best_of: int = 1
    truncation_length: int | None = Field(None, ge=1)  # SillyTavern's context length.

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], str | list):
            if len(value) > 1:
                raise ValueError(
                    "send one prompt in each request; hearthd batches requests that run together"
                )
            return value[0]
        return value

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        if self.best_of > self.n:
            raise HearthError("best_of is not supported. Ask for `n` choices and pick one.", param="best_of")
        if self.echo and self.logprobs is not None:
            raise HearthError("The prompt's logprobs are not available. Drop echo or logprobs.", param="echo")
        generation_request = super().to_request(request, data)
        if self.truncation_length and self.truncation != "disabled":
            generation_request = replace(generation_request, trim=True, max_context=self.truncation_length)
        return replace(generation_request, prompt=self.prompt, suffix=self.suffix, logprobs=self.logprobs)


async def completions(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(_Completion, data)
    offsets = [0] * body.n

    def logprobs(index: int, tokens: Sequence[Logprob]) -> Json | None:
        result, offsets[index] = _logprobs(tokens, offsets[index])
        return result if tokens else None

    def translate(update: Delta | Choice) -> Iterator[Json]:
        if isinstance(update, Choice):
            yield {"index": update.index, "text": "", "finish_reason": update.finish}
        else:
            text = "".join(piece.text for piece in update.pieces if isinstance(piece, Text))
            tokens = [update.token] if update.token else []
            yield {"index": update.choice, "text": text, "logprobs": logprobs(update.choice, tokens)}

    generation_request, echo = body.to_request(request, data), ""
    model = chat_model(request, data)
    if body.echo:
        echo = (
            body.prompt
            if isinstance(body.prompt, str)
            else await call_model(request, model, Detokenize(body.prompt))
        )
    async with generate(request, model, generation_request, stream=body.stream) as generation:
        head = envelope(generation, "cmpl", "text_completion")
        if body.stream:
            opening = [{"index": index, "text": echo} for index in range(body.n) if echo]
            await stream_reply(request, body, generation, head, opening, translate)
            return None
        choices = [
            {
                "index": choice.index,
                "text": echo + choice.text,
                "logprobs": logprobs(choice.index, choice.tokens),
                "finish_reason": choice.finish,
            }
            for choice in await generation.collect()
        ]
        return whole_reply(generation, head, choices)


def _logprobs(tokens: Sequence[Logprob], offset: int) -> tuple[Json, int]:
    """Also returns the offset in the text at which the next token starts."""
    result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token in tokens:
        if not token.ends_turn:
            text = text_of(token)
            result["tokens"].append(text)
            result["token_logprobs"].append(token.logprob)
            result["top_logprobs"].append({text_of(other): other.logprob for other in token.alternatives})
            result["text_offset"].append(offset)
            offset += len(text)
    return result, offset
