"""Has the model name a chat, while nobody is waiting for it."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable
from dataclasses import replace

from hearthd.errors import HearthError
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.protocol.requests import Message, Sampling
from hearthd.serving.admission import Admission
from hearthd.serving.chats.prompt import ChatPrompts, thinking_for
from hearthd.serving.chats.storage import ChatStorage
from hearthd.serving.generator import Generator
from hearthd.store.chats import first_words_of
from hearthd.store.search import UNSPACED, words_of

log = logging.getLogger("hearthd.chat")

_TASK = (
    "Give this conversation a title of two to five words that names its subject. "
    "Use the language of my first message. Reply with the title alone."
)
_MOST_TOKENS = 24
_MOST_WORDS = 8
_MOST_CHARACTERS = 60
_MOST_TURNS = 4  # A chat that still has no title after two answers keeps its first words.
_STEM_LETTERS = 3
_PAUSE_SECONDS = 1.0  # An answer's speech begins within this time, and goes first.
_QUIET_PATIENCE_SECONDS = 600
_LABEL = re.compile(r"^\W*(title|titel|titre|título|titolo|название|заголовок|标题)\W*[:：]", re.IGNORECASE)
_TASK_WORDS = frozenset(("title", "conversation", "message", "subject"))
_REFUSAL = re.compile(r"(I|I['’]m|Sorry)\b")
_WRAPPING = " \t*#_`\"'“”„«»‘’「」《》.。:"


def usable_title(reply: str, question: str, answer: str) -> str:
    """The title in the model's reply. It is empty if the reply is no title of this chat."""
    first_line = reply.strip().partition("\n")[0]
    title = _LABEL.sub("", first_line).strip(_WRAPPING)
    is_short = len(title) <= _MOST_CHARACTERS and len(title.split()) <= _MOST_WORDS
    plain_answer = answer.strip(_WRAPPING)
    answers_again = title == plain_answer or (len(title.split()) > 2 and plain_answer.startswith(title))
    chat = f"{question} {answer}"
    is_about_the_task = _REFUSAL.match(title) or bool(
        _TASK_WORDS.intersection(words_of(title)).difference(words_of(chat))
    )
    # A title in another language has few of the chat's words.
    stems = _stems(title)
    is_of_this_chat = 2 * len(stems & _stems(chat)) >= max(1, len(stems))
    return title if is_short and is_of_this_chat and not (answers_again or is_about_the_task) else ""


def _stems(text: str) -> set[str]:
    """In a script without spaces, each character counts as one."""
    spaced = UNSPACED.sub(lambda run: " ".join(f" {run[0]} "), text)
    return {word[:_STEM_LETTERS] for word in words_of(spaced)}


class Titles:
    """One person's. `on_named` is told the id of a chat that has got its title."""

    def __init__(
        self,
        host: ModelHost,
        admission: Admission,
        prompts: ChatPrompts,
        generator: Generator,
        on_named: Callable[[str], None],
    ) -> None:
        self._host = host
        self._admission = admission
        self._prompts = prompts
        self._generator = generator
        self._on_named = on_named
        self._naming: dict[str, asyncio.Task[None]] = {}

    def start(self, storage: ChatStorage, model: Model) -> None:
        if self._host.settings.titles and not storage.temporary:
            self.cancel(storage.chat)
            self._naming[storage.chat] = asyncio.create_task(self._name_when_quiet(storage, model))

    def cancel(self, chat: str | None = None) -> None:
        for named in list(self._naming):
            if chat in (None, named):
                self._naming.pop(named).cancel()

    async def _name_when_quiet(self, storage: ChatStorage, model: Model) -> None:
        try:
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._host.wait_for_quiet(_QUIET_PATIENCE_SECONDS)
            if model.state == "ready":  # A title is not worth loading a model for.
                # Like reading ahead, it yields to everyone and is charged to nobody.
                with contextlib.closing(self._admission.admit(storage.work.caller, "read-ahead")) as work:
                    await self._name(replace(storage, work=work), model)
        except HearthError as error:
            log.debug("A chat keeps its first words as its title: %s", error)
        finally:
            if self._naming.get(storage.chat) is asyncio.current_task():
                del self._naming[storage.chat]

    async def _name(self, storage: ChatStorage, model: Model) -> None:
        chat = await storage.read()
        path = chat.path(chat.leaf) if chat else []
        if not (chat and 2 <= len(path) <= _MOST_TURNS and path[-1].content):
            return
        if chat.title != first_words_of(next(iter(chat.messages.values()))):
            return
        answer = path[-1]
        # The chat's own prompt comes first, with the same switches, so that it is found in the cache.
        thinking = thinking_for(model, think=answer.think, spoken=answer.spoken)
        request = await self._prompts.request_for(storage, model, path, thinking=thinking)
        request = replace(
            request,
            messages=(*request.messages, Message("user", _TASK)),
            sampling=Sampling(temperature=0),
            max_tokens=_MOST_TOKENS,
            thinking_budget=0,
            trim=False,
        )
        async with self._generator.generate(
            storage.work, model, request, stream=False, scope=storage.scope
        ) as generation:
            [choice] = await generation.collect()
        title = usable_title(choice.text, path[0].content, answer.content)
        if title:
            await asyncio.to_thread(storage.store.retitle, storage.chat, chat.title, title)
            self._on_named(storage.chat)
