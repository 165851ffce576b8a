"""Decides whether a model thinks before it answers, and for how many tokens."""

from dataclasses import replace

from hearthd.protocol.requests import GenerationRequest
from hearthd.runtime.output.reasoning import EFFORT_BUDGETS

_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")  # The variables by which templates are told.
# Half of a smaller output limit would end most thoughts in the middle, and that is worse than no thought.
_ROOM_TO_THINK = 1024
_ROOM_FOR_A_SCHEMA = 256  # Half of a smaller limit may not hold even a short JSON object.


def effort_of(request: GenerationRequest) -> str | None:
    """The request's own effort, or else the model's default where that agrees with the request."""
    if request.reasoning_effort is not None:
        return request.reasoning_effort
    if _says_anything(request) and (request.default_effort == "none" or _switch(request) is False):
        return None
    return request.default_effort


def is_wanted(request: GenerationRequest) -> bool | None:
    """Whether the model should think. None leaves the choice to the template."""
    switch = _switch(request)
    effort = effort_of(request)
    if switch is None and effort is not None:
        return effort != "none"
    return switch


def skipped_if_short_of_room(request: GenerationRequest, output_limit: int | None) -> GenerationRequest:
    """The request, with thinking turned off where it would crowd the answer out."""
    if request.thinking_budget is not None or output_limit == 0:
        return request
    is_constrained = _is_constrained(request)
    if _says_anything(request):
        skip = is_constrained and output_limit is not None and output_limit < _ROOM_FOR_A_SCHEMA
    elif output_limit is not None and output_limit < _ROOM_TO_THINK:
        skip = True
    else:
        skip = is_constrained and request.default_effort is None
    if not skip:
        return request
    variables = {name: value for name, value in request.template_kwargs.items() if name not in _SWITCHES}
    return replace(request, thinking=False, reasoning_effort=None, template_kwargs=variables)


def budget(request: GenerationRequest, room: int, *, template_reads_effort: bool) -> int | None:
    """How many tokens the model may reason for, where `room` is what the whole answer may take."""
    if is_off(request):
        return 0
    if request.thinking_budget is not None:
        return request.thinking_budget if request.thinking_budget >= 0 else None
    by_effort = None if template_reads_effort else EFFORT_BUDGETS.get(effort_of(request) or "")
    if by_effort is not None:
        return min(by_effort, room // 2)
    if _says_anything(request) and not _is_constrained(request):
        return None
    return room // 2


def is_off(request: GenerationRequest) -> bool:
    return is_wanted(request) is False or request.thinking_budget == 0


def _switch(request: GenerationRequest) -> bool | None:
    variables = request.template_kwargs
    switch = variables.get("enable_thinking", variables.get("thinking", request.thinking))
    return None if switch is None else bool(switch)


def _says_anything(request: GenerationRequest) -> bool:
    """Whether the request itself has asked for thinking, or for none."""
    fields = (request.thinking, request.reasoning_effort, request.thinking_budget)
    in_variables = any(name in request.template_kwargs for name in _SWITCHES)
    return in_variables or any(field is not None for field in fields)


def _is_constrained(request: GenerationRequest) -> bool:
    return request.schema is not None or bool(request.grammar)
