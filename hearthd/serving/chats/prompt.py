"""Turns a draft into messages, and a branch of a stored chat into a request to the model."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from pydantic import BaseModel, ConfigDict, Field

from hearthd import limits
from hearthd.errors import HearthError, not_found
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS
from hearthd.protocol.requests import GenerationRequest, Message, Sampling, message_of
from hearthd.serving.admission import Work
from hearthd.serving.assistants import as_prompt
from hearthd.serving.chats.files import ChatFiles, files_of
from hearthd.serving.chats.notes import SPOKEN, Notes, name_note
from hearthd.serving.chats.preferences import Preferences
from hearthd.serving.chats.storage import ChatStorage
from hearthd.store.chat_parts import Id, Search, StoredMessage
from hearthd.store.people import PeopleStore

# A question that was refused for one of these would be refused again with every later turn.
_REFUSED = ("context_length_exceeded", "invalid_attachment")


class Draft(BaseModel):
    """A question as a device sends it."""

    model_config = ConfigDict(defer_build=True)

    parent: Id | None = None
    content: str = ""
    files: list[Id] = Field(default_factory=list, max_length=MOST_ATTACHMENTS)
    model: str = ""
    think: bool | None = None  # The chat's Think switch, once someone has set it.
    spoken: bool = False  # The question was spoken in Talk, and its answer will be.

    async def to_question(self, storage: ChatStorage, question_id: str) -> StoredMessage:
        files = await asyncio.to_thread(storage.store.files, storage.chat, self.files) if self.files else []
        if sum(file.size for file in files) > limits.BODY_BYTES:
            message = f"A message's files may have {limits.BODY_BYTES >> 20} MiB together. Send fewer."
            raise HearthError(message, param="files")
        return StoredMessage(
            id=question_id, parent=self.parent, role="user", content=self.content, files=files
        )


class Ask(Draft):
    """With `question`, an id, the draft is stored and answered. Without one, `parent` is answered."""

    id: Id  # The answer's. The device chooses it, so that sending this twice does no harm.
    question: Id | None = None
    resume: bool = False  # Carry on the answer that has this id.
    libraries: list[Id] = Field(default_factory=list, max_length=100)
    web: bool = False
    whole: bool = False

    def to_answer(self, known: dict[str, StoredMessage]) -> StoredMessage:
        if not self.resume:
            question = known.get(self.question or self.parent or "")
            if not question or question.role != "user" or self.id == question.id:
                raise not_found("question")
            wishes = self.model_dump(include={"libraries", "web", "whole"})
            search = Search(**wishes) if any(wishes.values()) else None
            return StoredMessage(
                id=self.id,
                parent=question.id,
                role="assistant",
                search=search,
                think=self.think,
                spoken=self.spoken,
            )
        begun = known.get(self.id)
        if not begun or begun.role != "assistant" or not begun.parent or self.question:
            raise not_found("answer")
        if any(each.parent == begun.id for each in known.values()):
            raise HearthError("The chat has gone on from this answer, so it stays as it is.", status=409)
        return begun.model_copy(update={"think": self.think})


def thinking_for(model: Model, *, think: bool | None, spoken: bool) -> bool | None:
    """None leaves it to the model."""
    if spoken:
        return False
    if not model.info.has_thinking_switch:
        return None
    if think is None and model.entry.options.reasoning_effort is None:
        return False
    return think


async def request_for(
    storage: ChatStorage, model: Model, path: Sequence[StoredMessage], *, thinking: bool | None
) -> GenerationRequest:
    """`path` ends with a question, or with its answer. That gets its sources here, unless it has them."""
    turns, caller = _usable(path, model), storage.work.caller
    wanted_whole = {each.parent or "" for each in path if each.search and each.search.whole}
    files = await files_of(storage, model, turns, wanted_whole)
    if path[-1].role == "assistant" and not (path[-1].content or path[-1].reasoning):
        path[-1].search = await _searched(storage.work, model, turns, files, path[-1].search or Search())
    sources = {
        each.parent: [as_prompt(each.search.sources)] for each in path if each.search and each.search.done
    }
    notes = Notes(caller, path)

    def question(turn: StoredMessage) -> Message:
        # The files come first, so that they can be read while the text is still being typed.
        text = turn.content + SPOKEN if notes.is_spoken(turn) else turn.content
        return message_of("user", [*files.parts[turn.id], *sources.get(turn.id, ()), text])

    def conversation() -> Iterator[Message]:
        for turn in turns:
            if turn.role == "assistant":
                yield Message("assistant", turn.content)
                continue
            if note := notes.before(turn):
                yield Message("system", note if turn is turns[0] else f"System note: {note}")
            yield question(turn)

    def build() -> GenerationRequest:
        own = Preferences.model_validate(PeopleStore(storage.database).preferences(caller.person.id))
        messages = list(conversation())
        if turns[-1].role == "assistant":
            messages[-1] = replace(messages[-1], reasoning=turns[-1].reasoning)
        prompts = () if caller.person.rules.system_prompt else (model.entry.options.system_prompt, own.system)
        if system := "\n\n".join(filter(str.strip, (*prompts, name_note(caller)))):
            messages.insert(0, Message("system", system))
        sampling = Sampling() if own.temperature is None else Sampling(temperature=own.temperature)
        return GenerationRequest(
            tuple(messages),
            trim=True,
            sampling=sampling,
            max_tokens=own.length,
            thinking=thinking,
            template_time=notes.start.timestamp(),
        )

    return await asyncio.to_thread(build)


async def _searched(
    work: Work, model: Model, turns: Sequence[StoredMessage], files: ChatFiles, asked: Search
) -> Search | None:
    service = work.admission.libraries
    picked = [each for each in service.open_to(work.caller) if each.id in asked.libraries]
    libraries = list(dict.fromkeys([*picked, *service.named(work.caller, model.entry.options.libraries)]))
    if not (libraries or asked.libraries or files.to_search or asked.web):
        return asked if asked.whole else None
    from hearthd.serving.sources import find_sources

    questions = [turn.content for turn in turns if turn.role == "user"]
    sources, problems = await find_sources(
        work, model, questions, libraries, files.to_search, on_the_web=asked.web, taken=files.taken
    )
    problems += ["A library that was picked is no longer there."] * (len(picked) < len(set(asked.libraries)))
    excerpted = [name for name, _ in files.to_search.values()]
    found = {"sources": sources, "problems": problems, "excerpted": excerpted, "would_fit": files.would_fit}
    return asked.model_copy(update=found | {"done": True})


def _usable(path: Sequence[StoredMessage], model: Model) -> list[StoredMessage]:
    refused = _REFUSED if model.sees else (*_REFUSED, "unsupported_content")

    def left_out(message: StoredMessage, following: StoredMessage | None) -> bool:
        if message.role == "assistant":
            return not (message.content or (message.reasoning and not following))
        return bool(following and following.code in refused and not following.content)

    return [message for message, following in zip_longest(path, path[1:]) if not left_out(message, following)]
