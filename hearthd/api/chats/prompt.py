"""Turns a branch of a stored chat into a request to the model."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from hearthd import limits
from hearthd.api.chats.place import Place
from hearthd.api.chats.preferences import Preferences
from hearthd.api.common.messages import message_of
from hearthd.http.context import Request
from hearthd.protocol.attachments import MOST_ATTACHMENTS, Attachment
from hearthd.protocol.requests import GenerationRequest, Message, Sampling
from hearthd.store.messages import File, StoredMessage
from hearthd.store.people import PeopleStore

# A question that was refused for one of these would be refused again with every later turn.
_REFUSED = ("context_length_exceeded", "invalid_attachment", "unsupported_content")


async def request_for(request: Request, place: Place, path: Sequence[StoredMessage]) -> GenerationRequest:
    """`path` ends with a question, or with an answer to carry on."""
    turns, caller = _usable(path), request.caller
    kept = _newest_files(turns)
    await request.ticket.reserve_memory(sum(file.size for file in kept))

    def content(file: File) -> str | Attachment:
        if not any(file is each for each in kept):  # An equal one may be in an older turn too.
            return f"[An earlier attachment, {file.name}, is left out.]"
        return Attachment(
            place.store.file_data(place.chat, file.id), file.picture, "" if file.picture else file.name
        )

    def build() -> GenerationRequest:
        own = Preferences.model_validate(PeopleStore(request.app.ctx.database).preferences(caller.owner))
        # The files come first, so that they can be read while the text is still being typed.
        messages = [message_of(turn.role, [*map(content, turn.files), turn.content]) for turn in turns]
        if turns[-1].role == "assistant":
            messages[-1] = replace(messages[-1], reasoning=turns[-1].reasoning)
        if own.system.strip() and not caller.person.rules.system_prompt:
            messages.insert(0, Message("system", own.system))
        sampling = Sampling() if own.temperature is None else Sampling(temperature=own.temperature)
        return GenerationRequest(tuple(messages), trim=True, sampling=sampling, max_tokens=own.length)

    return await asyncio.to_thread(build)


def _usable(path: Sequence[StoredMessage]) -> list[StoredMessage]:
    def left_out(message: StoredMessage, following: StoredMessage | None) -> bool:
        if message.role == "assistant":
            return not (message.content or (message.reasoning and not following))
        return bool(following and following.code in _REFUSED and not following.content)

    return [message for message, following in zip_longest(path, path[1:]) if not left_out(message, following)]


def _newest_files(turns: Sequence[StoredMessage]) -> list[File]:
    """As many as one request to the API could hold."""
    kept: list[File] = []
    for file in (file for turn in reversed(turns) for file in turn.files):
        if len(kept) == MOST_ATTACHMENTS or sum(each.size for each in kept) + file.size > limits.BODY_BYTES:
            break
        kept.append(file)
    return kept
