"""The one path from a request to a model. Every dialect and the page's chats take it."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import datetime
from typing import get_args

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.ops.metrics import Metrics
from hearthd.protocol.messages import CountTokens, Render
from hearthd.protocol.requests import Effort, GenerationRequest, Message
from hearthd.serving.attachments import with_documents_read
from hearthd.serving.documents import DocumentReader
from hearthd.serving.generation import Generation
from hearthd.serving.work import Work

_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_SWITCH_VALUES = (None, True, False, *get_args(Effort))


class Generator:
    def __init__(self, documents: DocumentReader, metrics: Metrics) -> None:
        self._documents = documents
        self._metrics = metrics

    @contextlib.asynccontextmanager
    async def generate(
        self, work: Work, model: Model, request: GenerationRequest, *, stream: bool, scope: str = ""
    ) -> AsyncIterator[Generation]:
        """Entering raises any refusal, unless a stream's model loads slowly. Leaving cancels the answer."""
        request = await self._with_rules_and_documents(work, model, request)
        generation = Generation(work, model, request, scope or work.caller.person.id, self._metrics)
        try:
            await generation.wait_for_start(limits.SILENT_LOAD_SECONDS if stream else None)
            yield generation
        finally:
            generation.cancel()

    async def count_tokens(self, work: Work, model: Model, request: GenerationRequest) -> int:
        """The length of the prompt that `generate` would build, even if that would not fit."""
        _check_length(request)
        request = await self._with_rules_and_documents(work, model, request)
        return await work.call(model, CountTokens(request, work.caller.person.id))

    async def render_prompt(self, work: Work, model: Model, request: GenerationRequest) -> str:
        _check_length(request)
        request = await self._with_rules_and_documents(work, model, request)
        return await work.call(model, Render(request, work.caller.person.id))

    async def _with_rules_and_documents(
        self, work: Work, model: Model, request: GenerationRequest
    ) -> GenerationRequest:
        """Applies the person's rules and the model's options, and makes documents into text."""
        # The time zone may have changed since the model's process started.
        request = replace(request, template_time=request.template_time or datetime.now())
        if fixed := work.caller.person.rules.system_prompt:
            prompts = filter(None, (fixed, model.entry.options.system_prompt))
            request = _under_system_prompt(request, "\n\n".join(prompts))
        return await with_documents_read(self._documents, work, model, model.fill_in(request))


def _check_length(request: GenerationRequest) -> None:
    """For work that the model's context does not limit."""
    if sum(len(message.content) for message in request.messages) > limits.TOKENIZE_CHARACTERS:
        raise HearthError(f"At most {limits.TOKENIZE_CHARACTERS} characters are counted at once. Send less.")


def _under_system_prompt(request: GenerationRequest, fixed: str) -> GenerationRequest:
    """The client's own system messages are kept, as the user's words."""
    # A raw prompt can write turns of its own, and templates print their variables in the system turn.
    variables = [("reasoning_effort", request.reasoning_effort), *request.template_kwargs.items()]
    risky = [name for name, value in variables if name not in _SWITCHES or value not in _SWITCH_VALUES]
    if request.prompt is not None or risky:
        what = f"This value of {risky[0][:40]}" if request.prompt is None else "A raw prompt"
        message = (
            f"{what} could get around the system prompt that the server's owner has set for you. Use a plain "
            "chat."
        )
        raise HearthError(message, status=403, code="fixed_system_prompt")
    messages = [Message("system", fixed)]
    for turn in request.messages:
        messages.append(replace(turn, role="user") if turn.role == "system" else turn)
    return replace(request, messages=tuple(messages))
