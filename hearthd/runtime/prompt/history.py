"""Reshapes a conversation into forms that templates accept. A message comes out alike on every turn."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from hearthd.protocol.requests import Message, ToolCall
from hearthd.runtime.output.reasoning import ReasoningTags

_TOOLS_PROMPT = """\
You can call these tools:
<tools>
{tools}
</tools>

To call a tool, answer with its name and its arguments in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
You will then get its result in <tool_response> tags. If you need no tool, just answer."""


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def split_reasoning(message: Message, tags: ReasoningTags | None) -> Message:
    """Some clients send earlier reasoning back inside the content, tags and all."""
    if tags is None or message.role != "assistant" or not message.content.lstrip().startswith(tags.opener):
        return message
    reasoning, _, content = message.content.lstrip().removeprefix(tags.opener).partition(tags.closer)
    return replace(message, reasoning=reasoning.strip("\n"), content=content.lstrip("\n"))


def pair_results(messages: Sequence[Message], *, short_ids: bool) -> list[Message]:
    """Put each result after its call and in the calls' order, with its id and its tool's name."""
    slots: list[Message | None] = []
    waiting: dict[int, ToolCall] = {}  # The latest calls without a result, by the slot kept for it.
    for message in messages:
        if message.role == "tool":
            if (slot := _slot_for(message, waiting)) is None:
                slots.append(_result_as_text(message))
            else:
                call = _with_id(waiting.pop(slot), slot, short_ids)
                slots[slot] = replace(message, tool_call_id=call.id, name=call.name)
        elif message.tool_calls:
            waiting = dict(enumerate(message.tool_calls, len(slots) + 1))
            calls = tuple(_with_id(call, slot, short_ids) for slot, call in waiting.items())
            slots += [replace(message, tool_calls=calls), *(None for _ in calls)]
        else:
            slots.append(message)
    return [message for message in slots if message]


def _slot_for(result: Message, waiting: dict[int, ToolCall]) -> int | None:
    for slot, call in waiting.items():
        if result.tool_call_id and call.id:
            if call.id == result.tool_call_id:
                return slot
        elif result.name in ("", call.name):
            return slot
    return next(iter(waiting), None)


def _with_id(call: ToolCall, slot: int, short: bool) -> ToolCall:
    name = call.id or f"call_{slot}"
    if short and not (len(name) == 9 and name.isascii() and name.isalnum()):
        name = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:9]
    return replace(call, id=name)


def _result_as_text(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def teach_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Write tools, calls and results as plain text, for a template that knows none of them."""
    taught: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            taught.append(Message("user", "\n".join(_result_as_text(result).content for result in group)))
        else:
            taught += map(_calls_as_text, group)
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        at = next((at for at, message in enumerate(taught) if message.role != "system"), len(taught))
        taught.insert(at, Message("system", _TOOLS_PROMPT.format(tools=listing)))
    return taught


def _calls_as_text(message: Message) -> Message:
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    texts = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    return replace(message, content="\n".join(filter(None, [message.content, *texts])), tool_calls=())


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Follow each call with its own result. Results are already in the order of their calls."""
    split: list[Message] = []
    later: list[ToolCall] = []
    for message in messages:
        while later and not (message.role == "tool" and _answers(message, split[-1])):
            split.append(Message("assistant", tool_calls=(later.pop(0),)))
        later += message.tool_calls[1:]
        split.append(replace(message, tool_calls=message.tool_calls[:1]))
    return split + [Message("assistant", tool_calls=(call,)) for call in later]


def _answers(result: Message, turn: Message) -> bool:
    return any(call.id == result.tool_call_id for call in turn.tool_calls)


def place_system(messages: Sequence[Message], *, first: bool, late: bool) -> list[Message]:
    """Make the opening system messages one. If the template has no system role, it is user text.

    A late one stays where it is: moving it to the top would change the whole prompt, and lose its cache.
    """
    start = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    opening = _joined(message.content for message in messages[:start])
    placed = [Message("system", opening)] if start else []
    moved = bool(start) and not first
    if moved:
        placed = [Message("user", opening)]
    for message in messages[start:]:
        moving = message.role == "system" and not late
        message = replace(message, role="user") if moving else message
        if (moved or moving) and placed and placed[-1].role == message.role == "user":
            message = replace(message, content=_joined([placed.pop().content, message.content]))
        placed.append(message)
        moved = moving
    return placed


def alternate(messages: Sequence[Message]) -> list[Message]:
    """Begin with the user and take turns, as the strictest templates demand."""
    turns: list[Message] = []
    # Turns with calls are not merged with text: the same templates drop the text of such a turn.
    for (role, calling), group in groupby(messages, lambda message: (message.role, bool(message.tool_calls))):
        run = list(group)
        before = turns[-1] if turns else Message("system")
        if role == "assistant" and before.role in ("system", "assistant") and not before.tool_calls:
            turns.append(Message("user"))
        if role == "user" and (before.role == "tool" or before.tool_calls):
            turns.append(Message("assistant", " "))  # Ministral refuses an empty one.
        if role == "tool" or calling:
            turns += run
        else:
            turns.append(replace(run[-1], content=_joined(message.content for message in run)))
    if not turns or turns[-1].role == "system":
        turns.append(Message("user"))
    return turns


def as_dict(message: Message, *, always_reasoning: bool, typed: bool = False) -> dict[str, Any]:
    """Absent fields are left out: templates test for a key as often as for its value."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if typed:
        fields["content"] = [{"type": "text", "text": message.content}]
    if message.reasoning or (always_reasoning and message.role == "assistant"):
        fields["reasoning_content"] = message.reasoning
        if not (message.tool_calls and message.content):  # gpt-oss refuses the three together.
            fields["thinking"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.name:
        fields["name"] = message.name
    return fields
