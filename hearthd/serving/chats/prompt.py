"""Turns a draft into messages, and a branch of a stored chat into a request to the model."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import zip_longest

from pydantic import BaseModel, ConfigDict, Field

from hearthd import limits
from hearthd.errors import HearthError, not_found
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS
from hearthd.protocol.requests import GenerationRequest, Message, Sampling, message_of
from hearthd.serving.caller import Caller
from hearthd.serving.chats.files import ChatFiles, files_of
from hearthd.serving.chats.notes import SPOKEN, Notes, name_note
from hearthd.serving.chats.parts import PartReader
from hearthd.serving.chats.storage import ChatStorage
from hearthd.serving.documents import DocumentReader
from hearthd.serving.generator import Generator
from hearthd.serving.questions import is_about_several, is_about_the_whole
from hearthd.serving.sources import SourceFinder, as_prompt
from hearthd.store.chat_parts import Id, Search, StoredMessage
from hearthd.store.people import PeopleStore, Person, Preferences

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
            return StoredMessage(
                id=self.id,
                parent=question.id,
                role="assistant",
                search=self._search(None),
                think=self.think,
                spoken=self.spoken,
            )
        begun = known.get(self.id)
        if not begun or begun.role != "assistant" or not begun.parent or self.question:
            raise not_found("answer")
        if any(message.parent == begun.id for message in known.values()):
            raise HearthError("The chat has gone on from this answer, so it stays as it is.", status=409)
        keeps_sources = begun.content or begun.reasoning
        search = begun.search if keeps_sources else self._search(begun.search)
        return begun.model_copy(update={"think": self.think, "search": search})

    def _search(self, earlier: Search | None) -> Search | None:
        """Where to look for sources. What this request leaves unsaid is as it was on the `earlier` try."""
        fields = {"libraries", "web", "whole"}
        wishes = earlier.model_dump(include=fields) if earlier else {}
        wishes |= self.model_dump(include=fields, exclude_unset=True)
        return Search(**wishes) if any(wishes.values()) else None


def thinking_for(model: Model, *, think: bool | None, spoken: bool) -> bool | None:
    """Whether the model should think first. None leaves the choice to the model."""
    if spoken:
        return False
    if not model.info.has_thinking_switch:
        return None
    if think is None and model.entry.options.reasoning_effort is None:
        return False
    return think


class ChatPrompts:
    def __init__(
        self, people: PeopleStore, documents: DocumentReader, sources: SourceFinder, generator: Generator
    ) -> None:
        self._generator = generator
        self._people = people
        self._documents = documents
        self._sources = sources

    async def request_for(
        self,
        storage: ChatStorage,
        model: Model,
        path: Sequence[StoredMessage],
        *,
        thinking: bool | None,
        to_source: StoredMessage | None = None,
        on_part: Callable[[int, int], None] = lambda done, total: None,
    ) -> GenerationRequest:
        """`path` ends with a question, or with its answer.

        `to_source` is that answer, if it needs sources. They are searched for, and put in its `search`.
        `on_part` is told how far a document is that has to be read in parts.
        """
        work = storage.work
        turns = _usable(path, model)
        question = next(message for message in reversed(path) if message.role == "user")
        has_documents = any(not file.picture for turn in turns for file in turn.files)
        if to_source and has_documents and is_about_the_whole(question.content):
            to_source.search = (to_source.search or Search()).model_copy(update={"whole": True})
        wanted_whole = {message.parent or "" for message in path if message.search and message.search.whole}
        files = await files_of(self._documents, storage, model, turns, wanted_whole)
        if to_source:
            to_source.search = await self._search(
                storage, model, turns, files, to_source.search or Search(), on_part
            )

        notes = Notes(work.caller, path)
        messages = await asyncio.to_thread(_conversation, path, turns, files, notes)
        saved = await asyncio.to_thread(self._people.preferences, work.caller.person.id)
        preferences = Preferences.model_validate(saved)
        if system := _system_prompt(work.caller, model, preferences):
            messages.insert(0, Message("system", system))
        temperature = preferences.temperature
        return GenerationRequest(
            tuple(messages),
            trim=True,
            sampling=Sampling() if temperature is None else Sampling(temperature=temperature),
            max_tokens=preferences.length,
            thinking=thinking,
            template_time=notes.start,
        )

    def check_allowed(self, caller: Caller, answer: StoredMessage) -> None:
        """An answer that is carried on has its sources already."""
        wants_web = answer.search and answer.search.web and not (answer.content or answer.reasoning)
        if wants_web and not self._sources.may_search_web(caller):
            message = "You cannot search the web here. Switch that off, and send it again."
            raise HearthError(message, status=403, code="web_search_not_allowed", param="web")

    def pages_read(self, caller: Caller) -> tuple[int, int] | None:
        return self._documents.pages_read(caller.person.id)

    async def _search(
        self,
        storage: ChatStorage,
        model: Model,
        turns: Sequence[StoredMessage],
        files: ChatFiles,
        asked: Search,
        on_part: Callable[[int, int], None],
    ) -> Search | None:
        questions = [turn.content for turn in turns if turn.role == "user"]
        meant = list(files.to_search) if is_about_several(questions[-1]) else files.newest
        meant.sort(key=[file.id for turn in turns for file in turn.files].index)
        in_parts = {file: files.to_search[file] for file in meant if file in files.to_search}
        to_search = {
            file: found for file, found in files.to_search.items() if not (asked.whole and file in in_parts)
        }
        was_online = any(turn.search and turn.search.web for turn in turns[-2:-1])
        search = await self._sources.find(
            storage.work,
            model,
            questions,
            asked,
            to_search,
            files.whole_tokens,
            follows_web_search=was_online,
        )
        if search:
            search.excerpted = [name for name, _ in to_search.values()]
            search.would_fit = bool(in_parts) and not asked.whole
        if asked.whole and in_parts:
            reader = PartReader(self._generator, storage, model, questions[-1])
            search = search or asked.model_copy(update={"done": True})
            search.sources = await reader.notes_on(in_parts, files.whole_tokens, on_part) + search.sources
            search.read_in_parts = [name for name, _ in in_parts.values()]
        search = search or (asked if asked.whole or files.unread else None)
        if search:
            search.unread = files.unread
        return search


def _conversation(
    path: Sequence[StoredMessage], turns: Sequence[StoredMessage], files: ChatFiles, notes: Notes
) -> list[Message]:
    """`turns` are the messages of `path` that the model is shown."""
    searches = {message.parent: message.search for message in path if message.search and message.search.done}
    messages = []
    for turn in turns:
        if turn.role == "assistant":
            reasoning = turn.reasoning if turn is turns[-1] else ""
            messages.append(Message("assistant", turn.content, reasoning))
            continue
        if note := notes.before(turn):
            messages.append(Message("system", note if turn is turns[0] else f"System note: {note}"))
        # The files come first, so that they can be read while the text is still being typed.
        parts = list(files.parts[turn.id])
        if search := searches.get(turn.id):
            parts.append(as_prompt(search.sources))
        parts.append(turn.content + SPOKEN if notes.is_spoken(turn) else turn.content)
        messages.append(message_of("user", parts))
    return messages


def takes_own_prompt(person: Person, model: Model) -> bool:
    """About you could undo a prompt that the owner has fixed, or an assistant that they have prescribed."""
    is_prescribed = person.rules.models and model.entry.options.system_prompt
    return not (person.rules.system_prompt or is_prescribed)


def _system_prompt(caller: Caller, model: Model, preferences: Preferences) -> str:
    prompts = []
    if not caller.person.rules.system_prompt:  # Otherwise `Generator` adds that, and the model's after it.
        prompts.append(model.entry.options.system_prompt)
    if takes_own_prompt(caller.person, model):
        prompts.append(preferences.system)
    prompts.append(name_note(caller))
    return "\n\n".join(prompt for prompt in prompts if prompt.strip())


def _usable(path: Sequence[StoredMessage], model: Model) -> list[StoredMessage]:
    """The messages that the model is shown: all but empty answers and refused questions."""
    refused = _REFUSED if model.sees else (*_REFUSED, "unsupported_content")

    def left_out(message: StoredMessage, following: StoredMessage | None) -> bool:
        if message.role == "assistant":
            is_last = following is None
            has_text = message.content or (is_last and message.reasoning)
            return not has_text
        return bool(following and following.code in refused and not following.content)

    return [message for message, following in zip_longest(path, path[1:]) if not left_out(message, following)]
