"""The `context` of /api/generate: numbers that a client sends back to go on with a conversation.

Ollama's are the model's tokens. These are the turns themselves, three bytes to a number, so they suit any
model and go through the chat template like any other history.
"""

from collections.abc import Sequence

import orjson
from pydantic import TypeAdapter

from hearthd.errors import HearthError
from hearthd.protocol.attachments import PLACEHOLDER, UNSEEN
from hearthd.protocol.requests import Message, Role

_VERSION = 0x68640001  # No vocabulary has a token with this number.


def pack(messages: Sequence[Message]) -> list[int]:
    """Pictures are left out. The model is told, so that it does not make up what they showed."""
    turns = [(message.role, message.content.replace(PLACEHOLDER, UNSEEN)) for message in messages]
    data = orjson.dumps(turns)
    # The last number is padded with spaces, which JSON ignores.
    numbers = [int.from_bytes(data[start : start + 3].ljust(3)) for start in range(0, len(data), 3)]
    return [_VERSION, *numbers]


def unpack(numbers: Sequence[int]) -> list[Message]:
    if not numbers:
        return []
    try:
        if numbers[0] == _VERSION:
            data = b"".join(number.to_bytes(3) for number in numbers[1:])
            return [Message(*turn) for turn in TypeAdapter(list[tuple[Role, str]]).validate_json(data)]
    except (ValueError, OverflowError):
        pass
    raise HearthError(
        "This context is not one that hearthd gave. Leave it out, to start afresh.", param="context"
    )
