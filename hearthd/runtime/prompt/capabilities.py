"""Finds out what a template can do by rendering small conversations, since many drop text without a word."""

import re
from dataclasses import dataclass
from typing import Any

from hearthd.protocol.requests import Message, ToolCall
from hearthd.runtime.output import syntaxes
from hearthd.runtime.output.reasoning import EFFORTS
from hearthd.runtime.output.syntaxes.base import Syntax
from hearthd.runtime.prompt import history
from hearthd.runtime.prompt.template import Refusal, Template

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "<D>", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class TemplateCapabilities:
    no_tools: dict[str, Any]  # The variables that tell the template there are no tools.
    always_reasoning: bool  # Every assistant message needs the field, if only empty.
    typed: bool  # It reads content only as a list of typed parts, as some vision models' templates do.
    system: bool
    late_system: bool
    syntax: Syntax
    parallel_calls: bool
    efforts: tuple[str, ...]  # The levels of `reasoning_effort` that it accepts, if it reads that.


def probe_template(template: Template) -> TemplateCapabilities:
    always_reasoning = typed = False

    def render(messages: list[Message], variables: dict[str, Any]) -> str:
        fields = [
            history.as_dict(message, always_reasoning=always_reasoning, typed=typed) for message in messages
        ]
        try:
            return template.render(fields, variables)
        except Refusal:
            return ""

    user, system, answer = Message("user", "<U>"), Message("system", "<S>"), Message("assistant", "<A>")
    options: list[dict[str, Any]] = [{"tools": None}, {}, {"tools": []}, {"functions": "[]", "datetime": ""}]
    if not any("<U>" in render([user], option) for option in options):
        typed = True
        typed = any("<U>" in render([user], option) for option in options)
    no_tools = next((option for option in options if render([user], option)), {})
    always_reasoning = not render([user, answer, user], no_tools)

    def round_trip(*values: str) -> str:
        calls = tuple(ToolCall(f"{at:09}", "probe", {"key": value}) for at, value in enumerate(values))
        results = [Message("tool", "<R>", tool_call_id=call.id, name=call.name) for call in calls]
        return render([user, Message("assistant", tool_calls=calls), *results], {"tools": [_TOOL]})

    def accepts(effort: str) -> bool:
        thinking = {"enable_thinking": True, "thinking": True, "reasoning_effort": effort}
        return bool(render([user], no_tools | thinking))

    called = round_trip("value")
    native = (syntax for syntax in syntaxes.NATIVE if re.search(syntax.signature, called))
    return TemplateCapabilities(
        no_tools=no_tools,
        always_reasoning=always_reasoning,
        typed=typed,
        system="<S>" in render([system, user], no_tools),
        late_system=bool(re.search("(?s)<A>.*<S>", render([user, answer, system, user], no_tools))),
        syntax=next(native, syntaxes.GENERIC) if "<D>" in called and "<R>" in called else syntaxes.GENERIC,
        parallel_calls="<second>" in round_trip("value", "<second>"),
        efforts=tuple(filter(accepts, EFFORTS)) if "reasoning_effort" in template.source else (),
    )
