"""Turns a conversation into the tokens of its prompt."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest, Message, Role, Tool, ToolCall
from hearthd.runtime import limits
from hearthd.runtime.grammar import schemas
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output import reasoning
from hearthd.runtime.output.spec import Start
from hearthd.runtime.output.syntaxes import harmony
from hearthd.runtime.output.syntaxes.framed import Framed
from hearthd.runtime.prompt import gemma, history, thinking
from hearthd.runtime.prompt.capabilities import probe_template, with_tools_field
from hearthd.runtime.prompt.escaping import ControlTokenEscaper, Encoded
from hearthd.runtime.prompt.pictures import PictureCells, encode_with, places_in
from hearthd.runtime.prompt.template import Refusal, Template

_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    whole: bool = True  # False when it was so long that only its start was counted.
    start: Start = "text"
    dropped_messages: int = 0
    dropped_tokens: int = 0


def with_bos(vocab: Vocab, tokens: list[int]) -> list[int]:
    """Exactly one BOS if the model uses one, whether the text brought none, one or two."""
    bos_count = next((index for index, token in enumerate(tokens) if token != vocab.bos), len(tokens))
    if vocab.bos is not None and (vocab.add_bos or bos_count):
        return [vocab.bos, *tokens[bos_count:]]
    return tokens


class PromptBuilder:
    def __init__(self, vocab: Vocab, source: str, escaper: ControlTokenEscaper) -> None:
        bos, eos = ("" if token is None else vocab.detokenize([token]) for token in (vocab.bos, vocab.eos))
        self._template = Template(source, escaper, bos, eos)
        self._vocab = vocab
        self._escaper = escaper
        self.capabilities = probe_template(self._template)
        self._is_gemma = self.capabilities.tools.syntax.name == "gemma4"
        self.tags = reasoning.reasoning_tags_of(source)
        self.reads_effort = "reasoning_effort" in source
        self._check_template_keeps_text()

    @property
    def has_thinking_switch(self) -> bool:
        return self.tags is not None and self.capabilities.thinking_switch

    @property
    def always_thinks(self) -> bool:
        """Many templates name the tags only to take old thoughts out, so the tags alone prove nothing."""
        if self.tags is None or self.has_thinking_switch:
            return False
        prompt = self.capabilities.plain_prompt.rstrip()
        asks_for_a_thought = self.tags.opener in prompt and not prompt.endswith(self.tags.closer)
        has_a_budget = "thinking_budget" in self._template.source
        return asks_for_a_thought or has_a_budget or self.tags is reasoning.HARMONY

    def prompt(self, request: GenerationRequest, limit: int | None, pictures: PictureCells = ()) -> Prompt:
        if not request.messages:
            raise HearthError("There are no messages. Send at least one.", param="messages")
        messages = [history.split_reasoning(message, self.tags) for message in request.messages]
        if limit is not None:
            lower_bound = self._far_too_long(messages, limit)
            if lower_bound:
                return Prompt(lower_bound.tokens, whole=False)
        messages = list(map(self._marked, messages))
        begun = Message("assistant")
        if messages[-1].role == "assistant" and not messages[-1].tool_calls:
            begun = messages.pop()
        text, start = self._opened(self._render(messages, request), begun, thinking.is_off(request))
        if self.tags and start == "turn" and self._must_be_led_to_think(messages, request):
            text += self.tags.opener + "\n"
            start = "reasoning"
        if pictures and any(places_in(message.content) - places_in(text) for message in messages):
            raise HearthError("The model's chat template leaves a picture out. Put it in a user's message.")
        encoded = encode_with(
            pictures, text, lambda piece, later: self._escaper.encode(piece, limit, continued=later)
        )
        return Prompt(with_bos(self._vocab, encoded.tokens), encoded.whole, start)

    def _must_be_led_to_think(self, messages: Sequence[Message], request: GenerationRequest) -> bool:
        """After an answer that has no thought, a model that is told to think often does not."""
        if not (thinking.is_wanted(request) and self.has_thinking_switch) or thinking.is_off(request):
            return False
        if self._is_gemma or not messages or messages[-1].role != "user":
            return False
        return any(message.role == "assistant" for message in messages)

    def _check_template_keeps_text(self) -> None:
        """Refuse a template that leaves text out, since its answers would still look fine.

        A template that raises fails visibly, so it is allowed.
        """
        roles: dict[str, Role] = {
            "the system prompt": "system",
            "an earlier question": "user",
            "an earlier answer": "assistant",
            "the question": "user",
        }
        messages = [Message(role, f"Probe{number}") for number, role in enumerate(roles.values())]
        with suppress(Refusal):
            text = self._render(messages, GenerationRequest())
            lost = [
                what for what, message in zip(roles, messages, strict=True) if message.content not in text
            ]
            if lost:
                raise HearthError(
                    f"The model's chat template leaves {' and '.join(lost)} out of the prompt, so the "
                    "model would never see it. Give a working one with --chat-template-file.",
                    code="bad_template",
                )

    def _far_too_long(self, messages: Sequence[Message], limit: int) -> Encoded | None:
        """Avoids rendering a conversation whose text alone is far past the limit."""
        calls = [
            json.dumps(c.arguments, ensure_ascii=False) for message in messages for c in message.tool_calls
        ]
        # The separator takes two tokens. Every template puts more between messages.
        text = "\n: ".join([*(message.content for message in messages), *calls])
        if len(text) < limits.EXACT_COUNT_CHARACTERS and len(messages) < limits.EXACT_COUNT_MESSAGES:
            return None
        far = limit + limit // 4  # A template may write arguments in fewer tokens than JSON takes.
        lower_bound = self._escaper.encode_raw(text, far)
        return lower_bound if len(lower_bound.tokens) >= far else None

    def _marked(self, message: Message) -> Message:
        mark = self._escaper.mark
        calls = (
            ToolCall(mark(call.id), mark(call.name), mark(call.arguments)) for call in message.tool_calls
        )
        return Message(
            role=message.role,
            content=mark(message.content),
            reasoning=mark(message.reasoning),
            tool_calls=tuple(calls),
            tool_call_id=mark(message.tool_call_id),
            name=mark(message.name),
        )

    def _render(self, messages: list[Message], request: GenerationRequest) -> str:
        support = self.capabilities.tools
        tools = () if request.tool_choice == "none" else request.tools
        messages = history.pair_results(messages, short_ids=support.syntax.short_ids)
        messages = self._with_missing_parts(messages, tools)
        if not support.describes_tools:
            tools = ()
        variables = {**self.capabilities.no_tools, **self._variables(request)}
        # Llama 3 puts the tools in the first message and takes it for the user's, whoever wrote it.
        first_role = next((message.role for message in messages if message.role != "system"), None)
        if not tools or first_role == "user":
            with suppress(Refusal):
                return self._attempt(messages, tools, variables, strict=False)
        try:
            return self._attempt(messages, tools, variables, strict=True)
        except Refusal:
            if not tools:
                raise
        return self._attempt(messages, tuple(map(_flattened, tools)), variables, strict=True)

    def _with_missing_parts(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        """Writes out whatever the template would leave out of a chat with tools."""
        support = self.capabilities.tools
        syntax = support.syntax
        if not isinstance(syntax, Framed):
            return messages
        if not support.renders_calls:
            messages = history.with_calls_as_text(messages, syntax)
        if not support.renders_results:
            messages = history.with_results_as_text(messages)
        if tools and not support.describes_tools:
            messages = history.with_tools_prompt(
                messages, self._described(tools), syntax, results_as_text=not support.renders_results
            )
        return messages

    def _attempt(
        self, messages: list[Message], tools: Sequence[Tool], variables: dict[str, Any], *, strict: bool
    ) -> str:
        late = self.capabilities.late_system and not strict
        messages = history.place_system(messages, first=self.capabilities.system, late=late)
        if strict:
            messages = history.alternate(messages)
        if not self.capabilities.tools.parallel_calls:
            messages = history.one_call_a_turn(messages)
        if tools:
            variables = {**variables, **self._tool_variables(tools)}

        def render(turns: Sequence[Message]) -> str:
            fields = [
                history.as_dict(
                    turn, always_reasoning=self.capabilities.always_reasoning, typed=self.capabilities.typed
                )
                for turn in turns
            ]
            if tools and self.capabilities.tools.tools_in_system_message:
                fields = with_tools_field(fields, self._described(tools))
            return self._template.render(fields, variables)

        return gemma.render(messages, render) if self._is_gemma else render(messages)

    def _tool_variables(self, tools: Sequence[Tool]) -> dict[str, Any]:
        described = self._described(tools)
        if "xml_tools" in self._template.source:  # SmolLM3's makers give it bare functions under this name.
            return {"xml_tools": [tool["function"] for tool in described]}
        return {"tools": described}

    def _described(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        described = []
        for tool in tools:
            parameters = tool.parameters or {"type": "object", "properties": {}}
            if self._is_gemma:
                with suppress(*schemas.FAULTS):
                    parameters = gemma.declared(parameters)
            fields = {"name": tool.name, "description": tool.description, "parameters": parameters}
            function = {key: self._escaper.mark(value) for key, value in fields.items()}
            described.append({"type": "function", "function": function})
        return described

    def _variables(self, request: GenerationRequest) -> dict[str, Any]:
        if reserved := _RESERVED & request.template_kwargs.keys():
            message = f"chat_template_kwargs cannot set {min(reserved)}: the server does. Leave it out."
            raise HearthError(message, param="chat_template_kwargs")
        variables: dict[str, Any] = {}
        wanted = thinking.is_wanted(request)
        effort = thinking.effort_of(request)
        if wanted is not None:
            variables.update(enable_thinking=wanted, thinking=wanted)
        if effort is not None and effort != "none":
            variables["reasoning_effort"] = reasoning.nearest_effort(effort, self.capabilities.efforts)
        if request.template_time is not None:
            variables["strftime_now"] = request.template_time.strftime
        return {
            key: self._escaper.mark(value) for key, value in (variables | request.template_kwargs).items()
        }

    def _opened(self, text: str, begun: Message, thinking_is_off: bool) -> tuple[str, Start]:
        """Add what the client has written of the answer, and tell where that leaves the model."""
        tags = self.tags
        if tags is None:
            return text + begun.content, "text" if begun.content else "turn"
        if tags is reasoning.HARMONY:
            return (text + harmony.FINAL + begun.content, "text") if begun.content else (text, "turn")
        is_open = text.rstrip().endswith(tags.opener)
        is_closed = text.rstrip().endswith(tags.closer)
        if begun.reasoning and not is_closed:
            if not is_open:
                text += tags.opener + "\n"
            text += begun.reasoning
            is_open = True
        if is_open and (begun.content or thinking_is_off):
            if tags.gap:
                text += "\n"
            text += tags.closer + tags.gap
            is_open = False
            is_closed = True
        if begun.content:
            return text + begun.content, "text"
        if is_open:
            return text, "reasoning"
        return text, "answer" if is_closed else "turn"


def _flattened(tool: Tool) -> Tool:
    """A simpler tool, for a template that fails on an irregular schema. Calls must still fit the original."""
    listed = tool.parameters.get("properties")
    if not isinstance(listed, dict):
        listed = {}
    properties = {}
    for name, schema in listed.items():
        known = {}
        if isinstance(schema, dict):
            known = {key: value for key, value in schema.items() if isinstance(value, str)}
        properties[name] = {"type": known.get("type", "string"), "description": known.get("description", "")}
    required = tool.parameters.get("required")
    needed = [name for name in properties if isinstance(required, list) and name in required]
    return replace(tool, parameters={"type": "object", "properties": properties, "required": needed})
