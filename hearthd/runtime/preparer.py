"""Prepares a request: builds its prompt, and compiles what is needed to constrain and parse its answer."""

import json
import logging
import re
import threading
from collections import Counter
from dataclasses import dataclass, field, replace

from hearthd.errors import HearthError, context_overflow
from hearthd.protocol.requests import GenerationRequest, Tool
from hearthd.runtime import limits
from hearthd.runtime.grammar.alphabet import Alphabet
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output import syntaxes
from hearthd.runtime.output.bans import BannedStrings, SortedVocab
from hearthd.runtime.output.constraints import Constraints
from hearthd.runtime.output.guide import OutputGuide
from hearthd.runtime.output.matcher import StringMatcher
from hearthd.runtime.output.spec import OutputSpec, Start
from hearthd.runtime.prompt import trim
from hearthd.runtime.prompt.builder import Prompt, PromptBuilder
from hearthd.runtime.prompt.escaping import ControlTokenEscaper
from hearthd.runtime.prompt.raw import RawPromptBuilder
from hearthd.runtime.prompt.template import CHATML

log = logging.getLogger("hearthd.chat")

_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>{}\[\]]{1,128}')  # What every call syntax can hold.


@dataclass(frozen=True)
class PreparedRequest:
    tokens: list[int]
    max_tokens: int
    dropped_messages: int
    dropped_tokens: int
    spec: OutputSpec = field(repr=False)

    def guide(self) -> OutputGuide:
        return OutputGuide(self.spec)


class RequestPreparer:
    """Safe to use from several threads. Its calls can be slow, so keep them off the engine's thread."""

    def __init__(self, vocab: Vocab, template: str | None, *, context: int, max_output: int | None) -> None:
        if not template:
            log.warning(
                "The model has no chat template, so ChatML is used. Set one with --chat-template-file."
            )
        self.template_source = (template or CHATML).removeprefix("\ufeff")
        self._vocab = vocab
        self._context = context
        self._max_output = max_output
        generic = " ".join(syntaxes.GENERIC.markers) + " <tool_response> </tool_response>"
        escaper = ControlTokenEscaper(vocab, self.template_source + generic)
        self._builder = PromptBuilder(vocab, self.template_source, escaper)
        self._raw = RawPromptBuilder(vocab, escaper)
        self._syntax, self._tags = self._builder.capabilities.syntax, self._builder.tags
        self.tool_syntax = self._syntax.name
        self.thinks = self._tags is not None

        # Without tools a call's markers are nothing special, and a client may be parsing them itself.
        markers = (self._tags.opener, self._tags.closer) if self._tags else ()
        self._raw_alphabet = Alphabet(vocab, escaper.markers, ())
        self._tool_alphabet = Alphabet(vocab, escaper.markers, markers + self._syntax.markers)
        self._chat_alphabet = Alphabet(vocab, escaper.markers, markers + self._syntax.turn_markers)
        self._constraints = Constraints(vocab, escaper.markers, self._syntax, self._tool_alphabet)
        self._sorted: SortedVocab | None = None
        self._lock = threading.Lock()

    def count(self, request: GenerationRequest) -> int:
        _check(request)
        return len(self._prompt(request, None).tokens)

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        _check(request)
        context = min(self._context, request.max_context or self._context)
        most = min(request.max_tokens or context, self._max_output or context)
        prompt = self._prompt(request, context)
        if request.trim:
            prompt = self._trimmed(request, prompt, context, most)
        if len(prompt.tokens) >= context:
            raise context_overflow(len(prompt.tokens), context, at_least=not prompt.whole)
        if not prompt.tokens:
            raise HearthError("The prompt is empty. Send some text.", param="prompt")
        most = max(min(most, context - len(prompt.tokens)), 1)
        spec = self._spec(request, prompt.start)
        return PreparedRequest(prompt.tokens, most, prompt.dropped_messages, prompt.dropped_tokens, spec)

    def _prompt(self, request: GenerationRequest, limit: int | None) -> Prompt:
        return (self._builder if request.prompt is None else self._raw).prompt(request, limit)

    def _trimmed(self, request: GenerationRequest, whole: Prompt, context: int, most: int) -> Prompt:
        room = context - max(min(most, context // 4), 1)  # The rest is kept for the answer.
        if len(whole.tokens) <= room:
            return whole
        if request.prompt is not None:
            return self._raw.trimmed(request, whole, room, context)
        return trim.trimmed(
            request.messages,
            whole,
            room,
            lambda kept: self._prompt(replace(request, messages=tuple(kept)), context),
        )

    def _spec(self, request: GenerationRequest, start: Start) -> OutputSpec:
        tools = _callable(request)
        parallel = request.parallel_tool_calls and request.tool_name is None
        calls = self._constraints.calls(tools, parallel) if tools else None
        is_chat = request.prompt is None
        alphabet = self._tool_alphabet if calls else self._chat_alphabet if is_chat else self._raw_alphabet
        ends = self._vocab.end_tokens - alphabet.stand_ins.keys()
        banned = request.banned
        if request.tools and not tools and not self._syntax.bare:
            banned += self._syntax.triggers  # The model might imitate calls in the history.
        return OutputSpec(
            vocab=self._vocab,
            alphabet=alphabet,
            ends=ends,
            start=start,
            stops=StringMatcher(request.stop),
            bans=BannedStrings(self._sorted_vocab(), banned, [*ends, *alphabet.stand_ins])
            if any(banned)
            else None,
            tags=self._tags if is_chat else None,
            budget=self._builder.budget(request),
            syntax=self._syntax,
            tools=calls.tools if calls else {},
            calls=calls.grammar if calls else None,
            must_call=bool(calls) and (request.tool_choice == "required" or request.tool_name is not None),
            answer=self._constraints.answer(request),
        )

    def _sorted_vocab(self) -> SortedVocab:
        with self._lock:
            self._sorted = self._sorted or SortedVocab(self._vocab)
            return self._sorted


def _callable(request: GenerationRequest) -> tuple[Tool, ...]:
    if request.tool_choice == "none":
        return ()
    return tuple(tool for tool in request.tools if request.tool_name in (None, tool.name))


def _check(request: GenerationRequest) -> None:
    names = Counter(tool.name for tool in request.tools)
    for name, count in names.items():
        if not _TOOL_NAME.fullmatch(name):
            message = f"{name[:130]!r} is no name for a tool. Use 1 to 128 characters, no quotes or brackets."
            raise HearthError(message, param="tools")
        if count > 1:
            raise HearthError(f"Two tools are named {name}. Give each its own name.", param="tools")
    if request.tool_name is not None and request.tool_name not in names:
        raise HearthError(
            f"tool_choice names {request.tool_name[:130]!r}, which is not in tools.", param="tool_choice"
        )
    if request.tool_choice == "required" and not names:
        raise HearthError(
            "tool_choice requires a call, but there are no tools. Send some.", param="tool_choice"
        )
    if names and request.prompt is not None:
        raise HearthError("Tools need messages, not a raw prompt.", param="tools")
    if (
        sum(len(json.dumps(tool.parameters)) + len(tool.description) for tool in request.tools)
        > limits.TOOLS_BYTES
    ):
        raise HearthError(f"The tools are larger than {limits.TOOLS_BYTES} bytes. Send fewer.", param="tools")
    if any(len(string) > limits.BANNED_CHARACTERS for string in request.banned):
        raise HearthError(
            f"A banned string is longer than {limits.BANNED_CHARACTERS} characters. Shorten it."
        )
