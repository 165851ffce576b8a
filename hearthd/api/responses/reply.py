"""A response as it stands at any moment, and the events that say how it changed."""

import itertools
import secrets
import time
from collections.abc import Iterator

from hearthd.api.common.blocks import Change, ContentBlock
from hearthd.api.common.conversation import custom_input
from hearthd.api.common.fields import Json
from hearthd.api.responses.items import PLAIN
from hearthd.api.responses.request import Create
from hearthd.errors import HearthError
from hearthd.http.stream import event
from hearthd.serving.generation import Generation


class Response:
    def __init__(self, model: str, body: Create, data: Json) -> None:
        self._serial = secrets.token_hex(12)
        self.id = f"resp_{self._serial}"
        self.blocks: list[ContentBlock] = []
        self._offers = {offer.flat_name: offer for offer in body.offers()}
        self._carries_reasoning = "reasoning.encrypted_content" in body.include
        self._numbers = itertools.count()
        echoed: Json = {
            "instructions": None,
            "max_output_tokens": None,
            "metadata": {},
            "parallel_tool_calls": True,
            "previous_response_id": None,
            "reasoning": None,
            "store": True,
            "temperature": None,
            "text": {"format": {"type": "text"}},
            "tool_choice": "auto",
            "tools": [],
            "top_p": None,
            "truncation": None,
        }
        self._fields: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: data.get(name, default) for name, default in echoed.items()},
        }

    def as_json(self) -> Json:
        return {**self._fields, "output": [self._item(block) for block in self.blocks]}

    def finish(self, generation: Generation) -> None:
        choice = generation.choices[0]
        usage = generation.usage
        self._fields["status"] = "completed"
        if choice.finish == "length":
            self._fields.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        self._fields["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def fail(self, error: HearthError) -> bytes:
        # Codex tries again unless it knows the code.
        code = "invalid_prompt" if error.status < 500 else "server_error"
        self._fields.update(status="failed", error={"code": code, "message": error.message})
        return self.report()

    def report(self, kind: str | None = None, **extras: object) -> bytes:
        """The whole response, in the event named after its status. Some SDKs replace their copy with it."""
        return self._event(kind or self._fields["status"], response=self.as_json(), **extras)

    def events(self, change: Change) -> Iterator[bytes]:
        block = change.block
        if change.what == "open":
            item = self._item(block)
            if block.kind != "call":
                item["content"] = []
            yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            yield from self._call_events(change)
        else:
            yield from self._text_events(change)
        if change.what == "close":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _text_events(self, change: Change) -> Iterator[bytes]:
        block = change.block
        position: Json = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}
        part = _part(block)
        extras: Json = {"logprobs": []} if block.kind == "text" else {}
        if change.what == "open":
            yield self._event("content_part.added", **position, part=part)
        elif change.what == "grow":
            yield self._event(f"{part['type']}.delta", **position, delta=change.text, **extras)
        else:
            yield self._event(f"{part['type']}.done", **position, text=block.text, **extras)
            yield self._event("content_part.done", **position, part=part)

    def _call_events(self, change: Change) -> Iterator[bytes]:
        block = change.block
        position: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if self._offers[block.name].type == "custom":
            if change.what == "close":  # Until the call closes, its text is inside unfinished JSON.
                yield self._event("custom_tool_call_input.delta", **position, delta=_custom_input(block))
                yield self._event("custom_tool_call_input.done", **position, input=_custom_input(block))
        elif change.what == "grow":
            yield self._event("function_call_arguments.delta", **position, delta=change.text)
        elif change.what == "close":
            name = self._offers[block.name].name
            yield self._event("function_call_arguments.done", **position, name=name, arguments=block.text)

    def _event(self, kind: str, **fields: object) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def _item_id(self, block: ContentBlock) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        return f"{prefix}_{self._serial}_{block.index}"

    def _item(self, block: ContentBlock) -> Json:
        item: Json = {"id": self._item_id(block), "status": block.status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            if self._carries_reasoning and block.status != "in_progress":
                item["encrypted_content"] = PLAIN + block.text
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        offer = self._offers[block.name]
        item |= {"call_id": block.call_id, "name": offer.name}
        if offer.namespace:
            item["namespace"] = offer.namespace
        if offer.type == "custom":
            return item | {"type": "custom_tool_call", "input": _custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(block: ContentBlock) -> str:
    return "" if block.status == "in_progress" else custom_input(block.text)
