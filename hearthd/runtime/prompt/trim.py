"""Drops the oldest turns of a conversation that no longer fits.

Nothing is remembered between requests. The possible cuts are measured from the conversation's start, so they
do not move as it grows: one cut serves for several turns, and those turns hit the prompt cache.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from hearthd.protocol.requests import Message
from hearthd.runtime.prompt.builder import Prompt
from hearthd.runtime.prompt.pictures import places_in

_TURN_BYTES = 16  # About what a template adds to a message.
_PICTURE_BYTES = 1000  # A picture takes about as many tokens as this much text.
_NOTE_BYTES = 400


def _size(message: Message) -> int:
    calls = sum(len(str(call.arguments)) for call in message.tool_calls)
    pictures = _PICTURE_BYTES * len(places_in(message.content))
    return len(message.content.encode(errors="replace")) + pictures + calls + _TURN_BYTES


def _cuts(messages: Sequence[Message], first: int, step: int) -> list[int]:
    """Starts of turns, about `step` bytes apart, and the start of the last turn."""
    cuts: list[int] = []
    turns = [first]
    size = 0
    for index in range(first + 1, len(messages)):
        previous = messages[index - 1]
        size += _size(previous)
        before_result = index + 1 < len(messages) and messages[index + 1].role == "tool"
        if messages[index].role == "user" and not previous.tool_calls and not before_result:
            turns.append(index)
            if size >= step:
                cuts.append(index)
                size = 0
    return sorted({*cuts, turns[-1]})


def _latest_note(dropped: Sequence[Message]) -> list[Message]:
    """A short system message in the middle of a chat, such as the time, holds for the turns after it."""
    notes = [message for message in dropped if message.role == "system" and _size(message) <= _NOTE_BYTES]
    return notes[-1:]


def trimmed(
    messages: Sequence[Message], whole: Prompt, budget: int, build: Callable[[Sequence[Message]], Prompt]
) -> Prompt:
    """The longest ending that fits in `budget` tokens. If none does, the last turn alone."""
    first_user = next((at for at, message in enumerate(messages) if message.role == "user"), len(messages))
    system = [message for message in messages[:first_user] if message.role == "system"]
    fixed = len(build([*system, Message("user")]).tokens)
    # A token is about four bytes, so each cut frees about a quarter of what the turns may use.
    cuts = _cuts(messages, first_user, step=max(budget - fixed, 1))[::-1]
    if cuts == [first_user] and len(system) == first_user:
        return whole
    prompts: dict[int, Prompt] = {}

    def too_long(index: int) -> bool:
        if index not in prompts:
            note = _latest_note(messages[first_user : cuts[index]])
            prompts[index] = build([*system, *note, *messages[cuts[index] :]])
        return len(prompts[index].tokens) > budget

    reach = 1  # Searching from the end renders little more than what is kept.
    while reach < len(cuts) and not too_long(reach):
        reach *= 2
    first_too_long = bisect_left(range(min(reach, len(cuts))), True, lo=reach // 2, key=too_long)
    index = max(first_too_long - 1, 0)
    too_long(index)  # Builds this prompt, if the search has not.
    kept = prompts[index]
    cut = cuts[index]
    dropped = len(whole.tokens) - len(kept.tokens)
    if not whole.whole:
        kept_bytes = sum(map(_size, messages[cut:]))
        dropped_bytes = sum(map(_size, messages[len(system) : cut]))
        tokens_per_byte = max(len(kept.tokens) - fixed, 1) / max(kept_bytes, 1)
        dropped = max(dropped, round(tokens_per_byte * dropped_bytes))
    return replace(kept, dropped_messages=cut - len(system), dropped_tokens=dropped)
