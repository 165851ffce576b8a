"""Fits a request to its caller's rules, and to what its model can take."""

from collections.abc import Sequence
from dataclasses import replace

from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import MOST_ATTACHMENTS, Attachment, unreadable
from hearthd.protocol.requests import GenerationRequest, Message
from hearthd.serving.admission import Work

_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_SWITCH_VALUES = (None, True, False, "none", "minimal", "low", "medium", "high", "xhigh", "max")


def for_caller(work: Work, model: Model, request: GenerationRequest) -> GenerationRequest:
    request = _with_usable_attachments(work, model, request)
    if fixed := work.caller.person.rules.system_prompt:
        owners = filter(None, (fixed, model.entry.options.system_prompt))
        request = _under_system_prompt(request, "\n\n".join(owners))
    return model.fill_in(request)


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


def _with_usable_attachments(work: Work, model: Model, request: GenerationRequest) -> GenerationRequest:
    """Those of the newest turn must be readable.

    Earlier ones become notes if they are not, or are too many.
    """
    messages, start = list(request.messages), _newest_turn(request.messages)
    newest = [*request.attachments, *(one for each in messages[start:] for one in each.attachments)]
    if len(newest) > MOST_ATTACHMENTS:
        raise HearthError(f"A request may hold {MOST_ATTACHMENTS} pictures and files. Send fewer.")
    if problem := next(filter(None, (each.problem for each in newest)), None):
        raise HearthError(problem, code="unsupported_content")
    _check_vision(work, model, newest)
    budget = MOST_ATTACHMENTS - len(newest)
    for at in reversed([at for at in range(start) if messages[at].attachments]):
        own = messages[at].attachments
        budget -= len(own)
        kept = (each if budget >= 0 else unreadable("There are too many.") for each in own)
        messages[at] = replace(messages[at], attachments=tuple(replace(each, optional=True) for each in kept))
    return replace(request, messages=tuple(messages))


def _newest_turn(messages: Sequence[Message]) -> int:
    """Where it starts: at the user's last message, or at the results of calls just before it."""
    start = max((at for at, each in enumerate(messages) if each.role in ("user", "tool")), default=0)
    while start and messages[start - 1].role == "tool":
        start -= 1
    return start


def _check_vision(work: Work, model: Model, newest: Sequence[Attachment]) -> None:
    if not model.sees and any(each.is_picture for each in newest):
        seeing = [other.name for other in work.models.in_order() if other.sees and not other.problem]
        fix = (
            f"Ask {' or '.join(seeing[:3])}, which can."
            if seeing
            else (
                "No model here can. The owner can add one with `python app.py model add "
                "HuggingFaceTB/SmolVLM-256M-Instruct`."
            )
        )
        raise HearthError(
            f"{model.name} reads only text, and cannot see a picture. {fix}", code="unsupported_content"
        )
