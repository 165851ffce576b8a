"""The chat layer's front door: a request goes in, and its prompt and the reader of its answer come out."""

import json
import logging
import re
import threading
from collections import Counter
from dataclasses import dataclass, field, replace

from hearthd.errors import HearthError, context_overflow
from hearthd.protocol import Ask, Tool
from hearthd.runtime import limits
from hearthd.runtime.grammar.alphabet import Alphabet
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output import syntaxes
from hearthd.runtime.output.bans import Bans, Spellings
from hearthd.runtime.output.constraints import Constraints
from hearthd.runtime.output.guide import Reply
from hearthd.runtime.output.matcher import Finder
from hearthd.runtime.output.spec import Plan, Start
from hearthd.runtime.prompt import trim
from hearthd.runtime.prompt.builder import Prompt, Prompter
from hearthd.runtime.prompt.escaping import Shield
from hearthd.runtime.prompt.raw import RawPrompter
from hearthd.runtime.prompt.template import CHATML

log = logging.getLogger("hearthd.chat")

_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>{}\[\]]{1,128}')  # What every call syntax can hold.


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    max_tokens: int
    dropped_messages: int
    dropped_tokens: int
    plan: Plan = field(repr=False)

    def reply(self) -> Reply:
        return Reply(self.plan)


class Chat:
    """Safe to use from several threads. Its calls block, so keep them off the event loop."""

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
        shield = Shield(vocab, self.template_source + generic)
        self._prompter = Prompter(vocab, self.template_source, shield)
        self._raw = RawPrompter(vocab, shield)
        self._syntax, self._block = self._prompter.traits.syntax, self._prompter.block
        self.tool_syntax = self._syntax.name
        self.thinks = self._block is not None

        # Without tools a call's markers are nothing special, and a client may be parsing them itself.
        tags = (self._block.opener, self._block.closer) if self._block else ()
        self._raw_alphabet = Alphabet(vocab, shield.markers, ())
        self._tool_alphabet = Alphabet(vocab, shield.markers, tags + self._syntax.markers)
        self._chat_alphabet = Alphabet(vocab, shield.markers, tags + self._syntax.turn_markers)
        self._constraints = Constraints(vocab, shield.markers, self._syntax, self._tool_alphabet)
        self._spellings: Spellings | None = None
        self._lock = threading.Lock()

    def count(self, ask: Ask) -> int:
        _check(ask)
        return len(self._prompt(ask, None).tokens)

    def prepare(self, ask: Ask) -> Prepared:
        _check(ask)
        context = min(self._context, ask.max_context or self._context)
        most = min(ask.max_tokens or context, self._max_output or context)
        prompt = self._prompt(ask, context)
        if ask.trim:
            prompt = self._trimmed(ask, prompt, context, most)
        if len(prompt.tokens) >= context:
            raise context_overflow(len(prompt.tokens), context, at_least=not prompt.whole)
        if not prompt.tokens:
            raise HearthError("The prompt is empty. Send some text.", param="prompt")
        most = max(min(most, context - len(prompt.tokens)), 1)
        plan = self._plan(ask, prompt.start)
        return Prepared(prompt.tokens, most, prompt.dropped_messages, prompt.dropped_tokens, plan)

    def _prompt(self, ask: Ask, limit: int | None) -> Prompt:
        return (self._prompter if ask.prompt is None else self._raw).prompt(ask, limit)

    def _trimmed(self, ask: Ask, whole: Prompt, context: int, most: int) -> Prompt:
        room = context - max(min(most, context // 4), 1)  # The rest is kept for the answer.
        if len(whole.tokens) <= room:
            return whole
        if ask.prompt is not None:
            return self._raw.trimmed(ask, whole, room, context)
        return trim.trimmed(
            ask.messages, whole, room, lambda kept: self._prompt(replace(ask, messages=tuple(kept)), context)
        )

    def _plan(self, ask: Ask, start: Start) -> Plan:
        tools = _callable(ask)
        parallel = ask.parallel_tool_calls and ask.tool_name is None
        calls = self._constraints.calls(tools, parallel) if tools else None
        is_chat = ask.prompt is None
        alphabet = self._tool_alphabet if calls else self._chat_alphabet if is_chat else self._raw_alphabet
        ends = self._vocab.end_tokens - alphabet.stand_ins.keys()
        banned = ask.banned
        if ask.tools and not tools and not self._syntax.bare:
            banned += self._syntax.triggers  # Earlier calls in the history would invite another.
        return Plan(
            vocab=self._vocab,
            alphabet=alphabet,
            ends=ends,
            start=start,
            stops=Finder(ask.stop),
            bans=Bans(self._sorted_vocab(), banned, [*ends, *alphabet.stand_ins]) if any(banned) else None,
            block=self._block if is_chat else None,
            budget=self._prompter.budget(ask),
            syntax=self._syntax,
            tools=calls.tools if calls else {},
            calls=calls.grammar if calls else None,
            must_call=bool(calls) and (ask.tool_choice == "required" or ask.tool_name is not None),
            answer=self._constraints.answer(ask),
        )

    def _sorted_vocab(self) -> Spellings:
        with self._lock:
            self._spellings = self._spellings or Spellings(self._vocab)
            return self._spellings


def _callable(ask: Ask) -> tuple[Tool, ...]:
    if ask.tool_choice == "none":
        return ()
    return tuple(tool for tool in ask.tools if ask.tool_name in (None, tool.name))


def _check(ask: Ask) -> None:
    names = Counter(tool.name for tool in ask.tools)
    for name, count in names.items():
        if not _TOOL_NAME.fullmatch(name):
            message = f"{name[:130]!r} is no name for a tool. Use 1 to 128 characters, no quotes or brackets."
            raise HearthError(message, param="tools")
        if count > 1:
            raise HearthError(f"Two tools are named {name}. Give each its own name.", param="tools")
    if ask.tool_name is not None and ask.tool_name not in names:
        raise HearthError(
            f"tool_choice names {ask.tool_name[:130]!r}, which is not in tools.", param="tool_choice"
        )
    if ask.tool_choice == "required" and not names:
        raise HearthError(
            "tool_choice requires a call, but there are no tools. Send some.", param="tool_choice"
        )
    if names and ask.prompt is not None:
        raise HearthError("Tools need messages, not a raw prompt.", param="tools")
    if (
        sum(len(json.dumps(tool.parameters)) + len(tool.description) for tool in ask.tools)
        > limits.TOOLS_BYTES
    ):
        raise HearthError(f"The tools are larger than {limits.TOOLS_BYTES} bytes. Send fewer.", param="tools")
    if any(len(string) > limits.BANNED_CHARACTERS for string in ask.banned):
        raise HearthError(
            f"A banned string is longer than {limits.BANNED_CHARACTERS} characters. Shorten it."
        )
