"""llama-server's own routes, which editors use: /infill, /completion, /embedding and /props."""

import re
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from pydantic import Field, StrictInt
from sanic import HTTPResponse

from hearthd import __version__
from hearthd.api.common.answering import answering, chat_model, error_body, trims
from hearthd.api.common.fields import Controls, Json
from hearthd.api.context import Request
from hearthd.api.embeddings import Inputs, vectors_for
from hearthd.api.openai.common import timings
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import Frames, comment, event, json_reply, write_stream
from hearthd.protocol.requests import GenerationRequest
from hearthd.serving.generation import Delta, Generation, Waiting

_LINE_START = re.compile(r"\n([ \t]*)(?=[^ \t\r\n])")


class _File(Body):
    filename: str = "tmp"
    text: str


class _Common(Controls):
    stream: bool = False
    n_indent: int = 0  # The answer ends before a line that is indented less.
    t_max_predict_ms: float = 0  # The answer ends at the first line break after this long.


class _Infill(_Common):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[_File] = Field(default_factory=list, max_length=1024)
    prompt: str = ""  # The line so far. It follows the prefix.


class _Prompt(_Common):
    prompt: str | tuple[StrictInt, ...]
    json_schema: Json | None = None


class _Completion:
    """The text that is kept, and why it ended."""

    def __init__(self, body: _Common, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._cut: int | None = None
        self.text = ""

    async def pieces(self) -> AsyncIterator[str | Waiting]:
        started = 0.0
        async for update in self._generation.updates():
            if isinstance(update, Waiting):
                yield update
            elif isinstance(update, Delta) and self._cut is None:
                started = started or time.monotonic()
                whole = self._generation.choices[0].text
                cut = self._ending(whole, time.monotonic() - started)
                if cut is not None:
                    self._cut = max(cut, len(self.text))
                    self._generation.cancel()
                new = whole[len(self.text) : self._cut]
                self.text = whole[: self._cut]
                yield new

    def summary(self) -> Json:
        generation = self._generation
        choice = generation.choices[0]
        usage = generation.usage
        if self._cut is not None or choice.finish == "length":
            stop_type = "limit"
        elif choice.stop_string:
            stop_type = "word"
        else:
            stop_type = "eos"
        return {
            "stop": True,
            "model": generation.model.name,
            "stop_type": stop_type,
            "stopping_word": choice.stop_string or "",
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": generation.prepared.dropped_tokens > 0,
            "timings": timings(generation),
        }

    def _ending(self, whole: str, seconds: float) -> int | None:
        """Where `n_indent` or `t_max_predict_ms` cuts the text, if either does."""
        for line in _LINE_START.finditer(whole, max(0, self.text.rfind("\n"))):
            if len(line[1]) < self._body.n_indent:
                return line.start() + 1
        if 0 < self._body.t_max_predict_ms < 1000 * seconds:
            line_break = whole.find("\n", len(self.text))
            if line_break >= 0:
                return line_break + 1
        return None


async def props(request: Request) -> HTTPResponse:
    await request.allowed_models.listing()
    model = chat_model(request, {})
    return json_reply(
        {
            "default_generation_settings": {"n_ctx": model.context, "params": {}},
            "total_slots": model.info.plan.parallel,
            "model_path": model.name,
            "model_alias": model.name,
            "chat_template": model.info.template,
            "modalities": {"vision": model.sees, "audio": False},
            "build_info": f"hearthd {__version__}",
        }
    )


async def embedding(request: Request) -> HTTPResponse:
    data = read_object(request)
    body = validate(Inputs, {"input": data.get("content")} | data)
    _, vectors, _ = await vectors_for(request, body)
    return json_reply([{"index": index, "embedding": [vector]} for index, vector in enumerate(vectors)])


async def complete(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(_Prompt, data)
    if data.get("n_probs"):
        raise HearthError("n_probs is not supported. /v1/completions has logprobs.", param="n_probs")
    generation_request = replace(
        body.to_base_request(data), prompt=body.prompt, schema=body.json_schema, trim=trims(request, None)
    )
    return await _answer(request, chat_model(request, data), body, generation_request)


async def infill(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(_Infill, data)
    generation_request = replace(
        body.to_base_request(data),
        prompt=body.input_prefix + body.prompt,
        suffix=body.input_suffix,
        files=tuple((file.filename, file.text) for file in body.input_extra),
        trim=True,
    )
    model = chat_model(request, data)
    if not request.allowed_models.find(str(data.get("model") or request.args.get("model", ""))):
        candidates = [model, *await request.allowed_models.listing()]
        model = next((candidate for candidate in candidates if candidate.info.fills_in), model)
    return await _answer(request, model, body, generation_request)


async def _answer(
    request: Request, model: Model, body: _Common, generation_request: GenerationRequest
) -> HTTPResponse | None:
    async def frames(completion: _Completion) -> Frames:
        async for piece in completion.pieces():
            if isinstance(piece, Waiting):
                yield comment(asdict(piece))
            else:
                yield event({"content": piece, "stop": False})
        yield event({"content": "", **completion.summary()})

    async with answering(request, model, generation_request, stream=body.stream) as generation:
        completion = _Completion(body, generation)
        if body.stream:
            await write_stream(request, frames(completion), lambda error: event(error_body(error)))
            return None
        async for _ in completion.pieces():
            pass
        return json_reply({"content": completion.text, **completion.summary()})
