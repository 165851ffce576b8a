"""Puts sources in a prompt, and finds an assistant's own for an app's request."""

from collections.abc import Sequence
from dataclasses import replace

from hearthd.hosting.model import Model
from hearthd.protocol.attachments import PLACEHOLDER
from hearthd.protocol.requests import GenerationRequest
from hearthd.serving.admission import Work
from hearthd.store.chat_parts import Source

# Told only to admit what the sources lack, a model refuses questions that need none.
_OWN_KNOWLEDGE = "answer a general question from your own knowledge"
_NO_GUESSING = "If it asks about the user's own papers or affairs, say that you found nothing"
_NOTHING = f"[A search found no source for this, so {_OWN_KNOWLEDGE}. {_NO_GUESSING}.]\n"
_ENDING = (
    "[End of sources. Use them to answer what follows. "
    f"If they do not hold the answer, {_OWN_KNOWLEDGE}. {_NO_GUESSING}.]\n"
)


def as_prompt(sources: Sequence[Source]) -> str:
    """It goes in the question's own turn, so that earlier turns stay in the prompt cache."""
    if not sources:
        return _NOTHING
    parts = []
    for number, each in enumerate(sources, 1):
        where = ", ".join(filter(None, (each.name, f"page {each.page}" * bool(each.page), each.heading)))
        parts.append(f"[Source {number}: {where}]\n{each.text}")
    return "\n\n".join([*parts, _ENDING])


async def with_own_sources(work: Work, model: Model, request: GenerationRequest) -> GenerationRequest:
    libraries = work.admission.libraries.named(work.caller, model.entry.options.libraries)
    asked = [at for at, message in enumerate(request.messages) if message.role == "user"]
    if not (libraries and asked):
        return request
    from hearthd.serving.sources import find_sources

    messages = list(request.messages)
    questions = [messages[at].content.replace(PLACEHOLDER, "") for at in asked[-2:]]
    sources, _ = await find_sources(work, model, questions, libraries, {})
    last = messages[asked[-1]]
    messages[asked[-1]] = replace(last, content=f"{as_prompt(sources)}\n{last.content}")
    return replace(request, messages=tuple(messages))
