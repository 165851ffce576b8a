"""Puts a request under the system prompt that the owner has fixed for a person."""

from dataclasses import replace

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest, Message

_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_SWITCH_VALUES = (None, True, False, "none", "minimal", "low", "medium", "high", "xhigh", "max")


def under_system_prompt(wanted: GenerationRequest, fixed: str) -> GenerationRequest:
    """The client's own system messages are kept, as the user's words."""
    # A raw prompt can write turns of its own, and templates print their variables in the system turn.
    variables = [("reasoning_effort", wanted.reasoning_effort), *wanted.template_kwargs.items()]
    risky = [name for name, value in variables if name not in _SWITCHES or value not in _SWITCH_VALUES]
    if wanted.prompt is not None or risky:
        what = f"This value of {risky[0][:40]}" if wanted.prompt is None else "A raw prompt"
        message = (
            f"{what} could get around the system prompt that the server's owner has set for you. Use a plain "
            "chat."
        )
        raise HearthError(message, status=403, code="fixed_system_prompt")
    others = (replace(each, role="user") if each.role == "system" else each for each in wanted.messages)
    return replace(wanted, messages=(Message("system", fixed), *others))
