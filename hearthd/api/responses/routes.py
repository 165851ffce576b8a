"""/v1/responses"""

from dataclasses import asdict

import orjson
from sanic import HTTPResponse

from hearthd.api.common.answering import answering, chat_model
from hearthd.api.common.blocks import changes
from hearthd.api.context import Request
from hearthd.api.responses.reply import Response
from hearthd.api.responses.request import Create
from hearthd.api.stored_responses import StoredResponse
from hearthd.errors import HearthError
from hearthd.http.body import read_object, validate
from hearthd.http.stream import Frames, json_reply, write_stream
from hearthd.serving.generation import Generation, Waiting


async def create_response(request: Request) -> HTTPResponse | None:
    data = read_object(request)
    body = validate(Create, data)
    model = chat_model(request, data)
    response = Response(model.name, body, data)

    def finish(generation: Generation) -> None:
        response.finish(generation)
        if body.store:
            whole = response.as_json()
            items = orjson.dumps([*body.input, *whole["output"]])
            stored = StoredResponse(
                body.previous_response_id or None, _compact(items), _compact(orjson.dumps(whole))
            )
            request.app.ctx.responses.add(request.caller.person.id, response.id, stored)

    async def frames(generation: Generation) -> Frames:
        yield response.report("created")
        yield response.report()
        async for change in changes(generation, response.blocks):
            if isinstance(change, Waiting):
                yield response.report(**asdict(change))  # Codex's idle timer does not count comments.
            else:
                for frame in response.events(change):
                    yield frame
        finish(generation)
        yield response.report()

    async with answering(request, model, body.to_request(request, data), stream=body.stream) as generation:
        if body.stream:
            await write_stream(request, frames(generation), response.fail)
            return None
        async for _ in changes(generation, response.blocks):
            pass
        finish(generation)
        return json_reply(response.as_json())


def _compact(data: bytes) -> bytes:
    """orjson's results can hold several times their length in spare room, which the store would not count."""
    return bytes(memoryview(data))


async def count_response(request: Request) -> HTTPResponse:
    data = read_object(request)
    tokens = await request.app.ctx.generator.count_tokens(
        request.work, chat_model(request, data), validate(Create, data).to_request(request, data)
    )
    return json_reply({"object": "response.input_tokens", "input_tokens": tokens})


async def stored_response(request: Request, identity: str) -> HTTPResponse:
    if request.args.get("stream", "").lower() == "true":
        raise HearthError("A stored response cannot be streamed again. Leave stream out.", param="stream")
    stored = request.app.ctx.responses.get(request.caller.person.id, identity)
    return HTTPResponse(stored.response, content_type="application/json")


async def delete_response(request: Request, identity: str) -> HTTPResponse:
    request.app.ctx.responses.delete(request.caller.person.id, identity)
    return json_reply({"id": identity, "object": "response.deleted", "deleted": True})
