"""Fits a request to its caller's rules, and to what its model can take."""

from dataclasses import replace
from typing import get_args

from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.requests import Effort, GenerationRequest, Message
from hearthd.serving.admission import Work
from hearthd.serving.attachments import with_documents_read

_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_SWITCH_VALUES = (None, True, False, *get_args(Effort))


async def for_caller(work: Work, model: Model, request: GenerationRequest) -> GenerationRequest:
    if fixed := work.caller.person.rules.system_prompt:
        owners = filter(None, (fixed, model.entry.options.system_prompt))
        request = _under_system_prompt(request, "\n\n".join(owners))
    return await with_documents_read(work, model, model.fill_in(request))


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
    others = (replace(each, role="user") if each.role == "system" else each for each in request.messages)
    return replace(request, messages=(Message("system", fixed), *others))
