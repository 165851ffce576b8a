"""A Responses request and the stored responses that it follows, as a GenerationRequest."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from hearthd import limits
from hearthd.api.common.answering import trims
from hearthd.api.common.conversation import skip_hosted
from hearthd.api.common.fields import Format, Json, OutputLimit, read_sampling
from hearthd.api.context import Request
from hearthd.api.responses.items import Item, Named, Proposal, to_messages
from hearthd.errors import HearthError
from hearthd.http.body import Body, parse_json, validate, without_nulls
from hearthd.protocol.requests import GenerationRequest, Message

_LACKING = (
    ("background", "Wait for the response, or stream it."),
    ("conversation", "Use previous_response_id."),
    ("prompt", "Send the text as instructions."),
    ("top_logprobs", "/v1/chat/completions reports logprobs."),
)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _ToolChoice(Named):
    type: Literal["function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "required"
    tools: list[Named] = Field(default_factory=list)


class _Reasoning(Body):
    effort: str | None = None


class _Text(Body):
    format: Format | None = None


class _Input(Body):
    input: list[Item] = Field(max_length=limits.MESSAGES)


class Create(Body):
    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str = ""
    previous_response_id: str = ""
    stream: bool = False
    store: bool = True
    include: list[str] = Field(default_factory=list)
    max_output_tokens: OutputLimit = None
    truncation: Literal["auto", "disabled"] | None = None
    tools: list[Proposal] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _Text = Field(default_factory=_Text)

    def offers(self) -> list[Proposal]:
        """The tools that the request offers, with their namespaces flattened."""
        return [offer for tool in self.tools for offer in tool.flattened()]

    def to_request(self, request: Request, data: Json) -> GenerationRequest:
        """Also replaces the references in `input` by the stored items that they name."""
        for name, instead in _LACKING:
            if data.get(name):
                raise HearthError(f"{name} is not supported. {instead}", param=name)
        if "message.output_text.logprobs" in self.include:
            raise HearthError("Only /v1/chat/completions reports logprobs. Ask there.", param="include")
        self.input = _resolved(request, self.input)
        new = validate(_Input, {"input": self.input}).input
        system = [Message("system", self.instructions)] if self.instructions else []
        items = [*_history(request, self.previous_response_id or None), *new]
        if not items and not system:
            raise HearthError("input is empty. Send some text.", param="input")
        choice = self.tool_choice
        return GenerationRequest(
            messages=(*system, *to_messages(items)),
            trim=trims(request, self.truncation),
            sampling=read_sampling(data),
            max_tokens=self.max_output_tokens,
            schema=self.text.format.to_schema() if self.text.format else None,
            tools=tuple(offer.to_tool() for offer in self._usable()),
            tool_choice=choice if isinstance(choice, str) else choice.mode,
            tool_name=None if isinstance(choice, str) or choice.type == "allowed_tools" else choice.flat_name,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )

    def _usable(self) -> list[Proposal]:
        offers = self.offers()
        choice = self.tool_choice
        if len(offers) > limits.TOOLS:
            raise HearthError(f"There are more than {limits.TOOLS} tools. Send fewer.", param="tools")
        skip_hosted(offer.type for offer in offers if offer.type not in ("function", "custom"))
        offers = [offer for offer in offers if offer.type in ("function", "custom")]
        if isinstance(choice, str) or choice.type != "allowed_tools":
            return offers
        allowed = {tool.flat_name for tool in choice.tools}
        return [offer for offer in offers if offer.flat_name in allowed]


def _history(request: Request, previous: str | None) -> list[Item]:
    try:
        chain = request.app.ctx.responses.chain(request.caller.person.id, previous)
    except HearthError as error:
        code = "previous_response_not_found"
        raise HearthError(error.message, code=code, param="previous_response_id") from None
    # A short request must not cause more work than the longest allowed request could.
    _check_size(sum(len(stored.items) for stored in chain))
    # Each response's items are a JSON list. Without their brackets, the lists can be joined unparsed.
    joined = b",".join(filter(None, (stored.items[1:-1] for stored in chain)))
    return validate(_Input, {"input": parse_json(b"[%b]" % joined, "The stored conversation")}).input


def _resolved(request: Request, items: Sequence[Json]) -> list[Json]:
    @functools.cache
    def output_of(serial: str) -> dict[str, Json]:
        stored = request.app.ctx.responses.get(request.caller.person.id, f"resp_{serial}")
        return {item["id"]: item for item in orjson.loads(stored.response)["output"]}

    resolved = []
    size = 0
    for item in items:
        if item.get("type") == "item_reference" or without_nulls(item).keys() == {"id"}:
            item_id = str(item.get("id"))  # KIND_SERIAL_INDEX, where SERIAL is that of its response.
            serial = item_id.partition("_")[2].partition("_")[0]
            stored = output_of(serial).get(item_id)
            if stored is None:
                raise HearthError("An item_reference names no stored item. Send the item itself.", status=404)
            size += len(orjson.dumps(stored))
            _check_size(size)
            item = stored
        resolved.append(item)
    return resolved


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HearthError(
            f"The stored conversation is over {limits.BODY_BYTES >> 20} MiB. Start a new one.", status=413
        )
