"""Finds out what a template can do by rendering small conversations, since many drop text without a word."""

import json
import re
from dataclasses import dataclass
from typing import Any

from hearthd.protocol.requests import Message, ToolCall
from hearthd.runtime.output import syntaxes
from hearthd.runtime.output.reasoning import EFFORTS
from hearthd.runtime.output.syntaxes.base import Syntax
from hearthd.runtime.output.syntaxes.framed import Framed
from hearthd.runtime.prompt import history
from hearthd.runtime.prompt.template import Refusal, Template

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "<D>", "parameters": _PARAMETERS}}
_USER = Message("user", "<U>")
_SYSTEM = Message("system", "<S>")
_ANSWER = Message("assistant", "<A>")


@dataclass(frozen=True)
class ToolSupport:
    """Which parts of a chat with tools the template writes. hearthd supplies the others."""

    syntax: Syntax
    describes_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False
    parallel_calls: bool = True
    # The template reads tools from the system message's `tools` field, as Phi-4 mini's does.
    tools_in_system_message: bool = False


@dataclass(frozen=True)
class TemplateCapabilities:
    no_tools: dict[str, Any]  # The variables that tell the template there are no tools.
    always_reasoning: bool  # Every assistant message needs a reasoning field, even an empty one.
    typed: bool  # Content must be a list of typed parts, as in some vision models' templates.
    system: bool
    late_system: bool
    tools: ToolSupport
    efforts: tuple[str, ...]  # The accepted levels of `reasoning_effort`, if the template reads it.
    thinking_switch: bool  # A variable turns thinking on and off.
    plain_prompt: str  # The prompt for one question, with no variable set.


def with_tools_field(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template with `tools_in_system_message`."""
    if not messages or messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [{**messages[0], "tools": listing}, *messages[1:]]


class _Prober:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.always_reasoning = False
        self.typed = False

    def render(self, messages: list[Message], variables: dict[str, Any], *, tools_field: bool = False) -> str:
        """Empty if the template refuses."""
        fields = [
            history.as_dict(message, always_reasoning=self.always_reasoning, typed=self.typed)
            for message in messages
        ]
        if tools_field:
            fields = with_tools_field(fields, [_TOOL])
        try:
            return self.template.render(fields, variables)
        except Refusal:
            return ""

    def with_tools(self, *messages: Message) -> str:
        return self.render([_USER, *messages], {"tools": [_TOOL]})


def probe_template(template: Template) -> TemplateCapabilities:
    prober = _Prober(template)
    render = prober.render
    options: list[dict[str, Any]] = [{"tools": None}, {}, {"tools": []}, {"functions": "[]", "datetime": ""}]
    if not any("<U>" in render([_USER], option) for option in options):
        prober.typed = True
        prober.typed = any("<U>" in render([_USER], option) for option in options)
    no_tools = next((option for option in options if render([_USER], option)), {})
    prober.always_reasoning = not render([_USER, _ANSWER, _USER], no_tools)

    system = "<S>" in render([_SYSTEM, _USER], no_tools)
    usual_chat = [_SYSTEM, _USER] if system else [_USER]

    def with_thinking(wanted: bool, **variables: str) -> str:
        return render(usual_chat, no_tools | {"enable_thinking": wanted, "thinking": wanted} | variables)

    efforts = EFFORTS if "reasoning_effort" in template.source else ()
    return TemplateCapabilities(
        no_tools=no_tools,
        always_reasoning=prober.always_reasoning,
        typed=prober.typed,
        system=system,
        late_system=bool(re.search("(?s)<A>.*<S>", render([_USER, _ANSWER, _SYSTEM, _USER], no_tools))),
        tools=_tool_support(prober),
        efforts=tuple(effort for effort in efforts if with_thinking(True, reasoning_effort=effort)),
        thinking_switch=with_thinking(True) != with_thinking(False),
        plain_prompt=render([_USER], no_tools),
    )


def _step(*values: str, first_id: int = 0) -> list[Message]:
    """A turn with a call for each value, and the results."""
    calls = tuple(ToolCall(f"{at:09}", "probe", {"key": value}) for at, value in enumerate(values, first_id))
    results = [Message("tool", "<R>", tool_call_id=call.id, name=call.name) for call in calls]
    return [Message("assistant", tool_calls=calls), *results]


def _tool_support(prober: _Prober) -> ToolSupport:
    one_step = prober.with_tools(*_step("value"))
    syntax = _syntax_of(one_step, prober.template.source)
    if syntax is None:
        # The template's own prompt, if it has one, would ask for calls that hearthd cannot read.
        return ToolSupport(syntaxes.GENERIC)

    tools_in_system_message = "<D>" in prober.render([_USER], {}, tools_field=True)
    describes_tools = tools_in_system_message or "<D>" in prober.with_tools()
    # Some templates write the first turn's calls correctly, but not those of later turns.
    two_steps = prober.with_tools(*_step("value"), *_step("value", first_id=1))
    renders_calls = len(re.findall(syntax.signature, two_steps)) == 2
    # A result that looks like the user's own words does not count.
    call, result = _step("value")
    if not renders_calls:
        call = _ANSWER
    as_result = prober.with_tools(call, result)
    renders_results = "<R>" in as_result and as_result != prober.with_tools(call, Message("user", "<R>"))

    if not isinstance(syntax, Framed) and not (describes_tools and renders_calls and renders_results):
        return ToolSupport(syntaxes.GENERIC)
    return ToolSupport(
        syntax,
        describes_tools=describes_tools,
        renders_calls=renders_calls,
        renders_results=renders_results,
        parallel_calls="<second>" in prober.with_tools(*_step("value", "<second>")),
        tools_in_system_message=tools_in_system_message,
    )


def _syntax_of(rendered_call: str, source: str) -> Syntax | None:
    for syntax in syntaxes.NATIVE:
        if re.search(syntax.signature, rendered_call):
            return syntax
    if "value" in rendered_call.partition("<U>")[2]:
        return None  # The template renders the call, but in no known syntax.
    for syntax in syntaxes.NATIVE:
        if isinstance(syntax, Framed) and syntax.hint and re.search(syntax.hint, source):
            return syntax
    return None
