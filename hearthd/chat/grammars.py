"""Compiles grammars with llguidance, within limits, and follows them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hearthd.chat import limits
from hearthd.chat.alphabet import ordinary_tokens
from hearthd.chat.steering import Mask
from hearthd.engine.vocab import Vocab
from hearthd.errors import HearthError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

Tokenize = Callable[[str], list[int]]


class Unsupported(Exception):
    """A schema or grammar that cannot be enforced. The caller knows which field of the request to blame."""


class Match:
    """A path through a grammar."""

    def __init__(self, matcher: "LLMatcher", tokenize: Tokenize) -> None:
        self._matcher = matcher
        self._tokenize = tokenize

    def allow(self, mask: Mask) -> None:
        if self.done():
            return
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        mask |= np.unpackbits(bits, count=len(mask), bitorder="little").view(np.bool_)

    def forced(self) -> Sequence[int]:
        return self._matcher.compute_ff_tokens()

    def take(self, token: int) -> bool:
        return self.follows([token])

    def follows(self, tokens: list[int]) -> bool:
        taken = self._matcher.try_consume_tokens(tokens)
        self._check()
        return taken == len(tokens)

    def ends_after(self, text: str) -> bool:
        return self.follows(self._tokenize(text)) and self.can_end()

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def done(self) -> bool:
        return self._matcher.is_stopped() and self.can_end()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise HearthError(
                f"The constraint could not be followed further: {_cause(self._matcher.get_error())}. "
                "Simplify the schema or grammar.",
                code="constraint_failed",
            )


class Grammar:
    """Never advanced itself: each answer gets a deep copy, so callers share no state."""

    def __init__(self, matcher: "LLMatcher", tokenize: Tokenize) -> None:
        self._matcher = matcher
        self._tokenize = tokenize

    def start(self) -> Match:
        return Match(self._matcher.deep_copy(), self._tokenize)


class _Tokenizer:
    """The vocabulary as llguidance asks for it. Its own adapter would call llama.cpp unguarded."""

    def __init__(self, vocab: Vocab, special: frozenset[int], tokenize: Tokenize) -> None:
        self.eos_token_id = min(vocab.end_tokens, default=0)
        self.bos_token_id = vocab.bos
        pieces = enumerate(map(vocab.piece, range(vocab.size)))
        # A leading 0xFF is llguidance's sign of a special token.
        self.tokens = [b"\xff" + piece if token in special else piece for token, piece in pieces]
        self._tokenize = tokenize

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenize(text.decode(errors="replace"))


class Compiler:
    def __init__(self, vocab: Vocab, special: frozenset[int]) -> None:
        self._vocab = vocab
        self._special = special | vocab.control_tokens | vocab.end_tokens
        self._tokenize = partial(ordinary_tokens, vocab, self._special)
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, lark: str) -> Grammar:
        from llguidance import LLMatcher

        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._loaded(), grammar, log_level=0, limits=_limits())
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # Some faults show only now, and must be refused before a stream opens.
        if trial.is_error():
            raise Unsupported(_cause(trial.get_error()))
        return Grammar(matcher, self._tokenize)

    def check(self, lark: str) -> None:
        """Far quicker than `compile`, and finds nearly all that it would."""
        from llguidance import LLMatcher

        grammar = LLMatcher.grammar_from_lark(lark)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, self._loaded(), limits=_limits())
        if failed:
            raise Unsupported(_cause(messages[0]))

    def _loaded(self) -> "LLTokenizer":
        """Built on first use: it takes a second or two and tens of megabytes."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._tokenizer is None:
                source = _Tokenizer(self._vocab, self._special, self._tokenize)
                self._tokenizer = LLTokenizer(TokenizerWrapper(source))
                source.tokens.clear()  # llguidance has made its own copy.
            return self._tokenizer


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(
        initial_lexer_fuel=limits.COMPILE_FUEL,
        max_grammar_size=limits.GRAMMAR_SYMBOLS,
        step_lexer_fuel=limits.STEP_FUEL,
        step_max_items=limits.STEP_ITEMS,
        max_lexer_states=limits.LEXER_STATES,
        verbose_errors=False,
    )


def _cause(error: str) -> str:
    """llguidance goes on to quote the grammar that was made from the user's, which would not help them."""
    first = error.strip().partition("\n")[0]
    if first.startswith("at "):
        first = first.partition(": ")[2]
    return first.removeprefix("failed to compile JSON schema: ")[:300].rstrip(". ")
