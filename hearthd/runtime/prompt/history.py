"""Reshapes a conversation into forms that templates accept. A message comes out alike on every turn."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from hearthd.protocol.requests import Message, ToolCall
from hearthd.runtime.output.reasoning import ReasoningTags
from hearthd.runtime.output.syntaxes.framed import Framed

_TOOLS_PROMPT = """\
You can call these tools:
<tools>
{tools}
</tools>

To call a tool, answer with its name and its arguments in this form:
{example}
You will then get its result{where}. If you need no tool, just answer."""
_EXAMPLE = ToolCall("", "the tool's name", {"a parameter": "its value"})
_SHORT_ID_LENGTH = 9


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
            slot = _slot_for(message, waiting)
            if slot is None:
                slots.append(_result_as_text(message))
            else:
                call = _with_id(waiting.pop(slot), slot, short_ids)
                slots[slot] = replace(message, tool_call_id=call.id, name=call.name)
        elif message.tool_calls:
            waiting = dict(enumerate(message.tool_calls, len(slots) + 1))
            calls = tuple(_with_id(call, slot, short_ids) for slot, call in waiting.items())
            slots.append(replace(message, tool_calls=calls))
            slots += [None] * len(calls)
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
    call_id = call.id or f"call_{slot}"
    if short and not (len(call_id) == _SHORT_ID_LENGTH and call_id.isascii() and call_id.isalnum()):
        call_id = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_ID_LENGTH]
    return replace(call, id=call_id)


def _result_as_text(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def with_tools_prompt(
    messages: Sequence[Message], tools: Sequence[dict[str, Any]], syntax: Framed, *, results_as_text: bool
) -> list[Message]:
    """For a template that does not describe tools."""
    prompt = _TOOLS_PROMPT.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=syntax.write([_EXAMPLE]),
        where=" in <tool_response> tags" if results_as_text else "",
    )
    start = _count_opening_system(messages)
    return [*messages[:start], Message("system", prompt), *messages[start:]]


def _count_opening_system(messages: Sequence[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def with_calls_as_text(messages: Sequence[Message], syntax: Framed) -> list[Message]:
    """For a template that leaves earlier calls out."""

    def as_text(message: Message) -> Message:
        texts = filter(None, [message.content, syntax.write(message.tool_calls)])
        return replace(message, content="\n".join(texts), tool_calls=())

    return [as_text(message) if message.tool_calls else message for message in messages]


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no place for results. A turn's results become one user message."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            turns.append(Message("user", "\n".join(_result_as_text(result).content for result in group)))
        else:
            turns += group
    return turns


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
    """Merge the opening system messages. If the template has no system role, they become user text.

    A late system message stays in place: moving it to the top would change the whole prompt, and lose the
    cache. It also keeps a turn of its own, or the model would take it for a part of the question.
    """
    start = _count_opening_system(messages)
    rest = [
        replace(message, role="user") if message.role == "system" and not late else message
        for message in messages[start:]
    ]
    if not start:
        return rest
    opening = _joined(message.content for message in messages[:start])
    if first:
        return [Message("system", opening), *rest]
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=_joined([opening, rest[0].content])), *rest[1:]]
    return [Message("user", opening), *rest]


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
            turns.append(Message("assistant", " "))  # Ministral refuses an empty message.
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
        # gpt-oss refuses a message that has calls, content and thinking together.
        if not (message.tool_calls and message.content):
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
