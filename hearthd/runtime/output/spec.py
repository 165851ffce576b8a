"""All that is settled about an answer before its first token. Shared by a request's choices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from hearthd.runtime.grammar.compiler import Grammar
from hearthd.runtime.grammar.marker_characters import MarkerCharacters
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output.bans import BannedStrings
from hearthd.runtime.output.reasoning import ReasoningTags
from hearthd.runtime.output.syntaxes.base import Syntax, Tools
from hearthd.runtime.output.text_buffer import StringMatcher

if TYPE_CHECKING:
    from hearthd.runtime.grammar.validation import Validator

# Where the prompt leaves off: at a new turn, inside or after its reasoning, or in the middle of its text.
Start = Literal["turn", "reasoning", "answer", "text"]


@dataclass(frozen=True)
class OutputSpec:
    vocab: Vocab
    marker_characters: MarkerCharacters
    ends: frozenset[int]
    start: Start
    stops: StringMatcher
    bans: BannedStrings | None
    tags: ReasoningTags | None
    budget: int | None
    syntax: Syntax
    tools: Tools
    calls: Grammar | None
    parallel_calls: bool
    must_call: bool
    answer: Grammar | None
    validators: Mapping[str, "Validator"]  # By tool name, or "" for the answer.

    @property
    def constrained(self) -> bool:
        return self.must_call or self.answer is not None
