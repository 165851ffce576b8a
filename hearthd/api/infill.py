"""llama-server's POST /infill, which editors use to complete code."""

import re
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from pydantic import Field
from sanic import Blueprint, HTTPResponse

from hearthd.api.common.answering import answering, chat_model
from hearthd.api.common.errors import error_body
from hearthd.api.common.fields import Controls, Json
from hearthd.api.context import Request
from hearthd.api.openai.common import timings
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import Frames, comment, event, json_reply, write_stream
from hearthd.serving.generation import Delta, Generation, Waiting

_LINE_START = re.compile(r"\n([ \t]*)(?=[^ \t\r\n])")


class _File(Body):
    filename: str = "tmp"
    text: str


class _Infill(Controls):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[_File] = Field(default_factory=list, max_length=1024)
    prompt: str = ""  # The line so far. It follows the prefix.
    stream: bool = False
    n_indent: int = 0  # It ends before a line that is indented less.
    t_max_predict_ms: float = 0  # It ends at the first line break after this long.


class _Completion:
    """The text that is kept, and why it ended."""

    def __init__(self, body: _Infill, generation: Generation, *, shown: bool) -> None:
        self._body, self._generation = body, generation
        self._cut = None if shown else 0
        self.text = ""

    async def pieces(self) -> AsyncIterator[str | Waiting]:
        started = 0.0
        async for update in self._generation.updates():
            if isinstance(update, Waiting):
                yield update
            elif isinstance(update, Delta) and self._cut is None:
                started = started or time.monotonic()
                whole = self._generation.choices[0].text
                if (cut := self._ending(whole, time.monotonic() - started)) is not None:
                    self._cut = max(cut, len(self.text))
                    self._generation.cancel()
                new, self.text = whole[len(self.text) : self._cut], whole[: self._cut]
                yield new

    def summary(self) -> Json:
        generation = self._generation
        choice, usage = generation.choices[0], generation.usage
        limited = self._cut is not None or choice.finish == "length"
        return {
            "stop": True,
            "model": generation.model.name,
            "stop_type": "limit" if limited else "word" if choice.stop_string else "eos",
            "stopping_word": choice.stop_string or "",
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": generation.prepared.dropped_tokens > 0,
            "timings": timings(generation),
        }

    def _ending(self, whole: str, seconds: float) -> int | None:
        lines = _LINE_START.finditer(whole, max(0, self.text.rfind("\n")))
        if outdented := next((line for line in lines if len(line[1]) < self._body.n_indent), None):
            return outdented.start() + 1
        late = 0 < self._body.t_max_predict_ms < 1000 * seconds
        return whole.find("\n", len(self.text)) + 1 or None if late else None


def blueprint() -> Blueprint:
    routes = Blueprint("infill")
    routes.add_route(infill, "/infill", ["POST"], ctx_work="answer")
    return routes


async def infill(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    warming = data.get("n_predict") == 0  # Editors send this to have the other files read ahead.
    body = validate(_Infill, data | {"n_predict": 1} if warming else data)
    generation_request = replace(
        body.to_base_request(data),
        prompt=body.input_prefix + body.prompt,
        suffix=body.input_suffix,
        files=tuple((file.filename, file.text) for file in body.input_extra),
        trim=True,
    )

    async def frames(completion: _Completion) -> Frames:
        async for piece in completion.pieces():
            yield (
                comment(asdict(piece))
                if isinstance(piece, Waiting)
                else event({"content": piece, "stop": False})
            )
        yield event({"content": "", **completion.summary()})

    async with answering(
        request, chat_model(request, data), generation_request, stream=body.stream
    ) as generation:
        completion = _Completion(body, generation, shown=not warming)
        if body.stream:
            await write_stream(request, frames(completion), lambda error: event(error_body(error)))
            return None
        async for _ in completion.pieces():
            pass
        return json_reply({"content": completion.text, **completion.summary()})
