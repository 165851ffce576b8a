"""Compiles grammars with llguidance, within limits, and follows them."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime import limits
from hearthd.runtime.grammar.marker_characters import ordinary_tokens
from hearthd.runtime.grammar.token_mask import Mask
from hearthd.runtime.llama.vocab import Vocab

Tokenize = Callable[[str], list[int]]

_OPTIONS = '%llguidance {"no_forcing": true}\n'  # See Match.forced.


class Unsupported(Exception):
    """A schema or grammar that cannot be enforced. The caller knows which field of the request to blame."""


@dataclass(frozen=True)
class _Words:
    """A vocabulary, as grammars need it."""

    tokenizer: LLTokenizer
    tokenize: Tokenize
    # The tokens with which any continuation can begin: one for each byte, and the special ones.
    smallest: NDArray[np.int64]
    byte_of: dict[int, bytes]


class Match:
    """A path through a grammar."""

    def __init__(self, matcher: LLMatcher, words: _Words) -> None:
        self._matcher = matcher
        self._words = words
        self._bits: NDArray[np.uint8] | None = None

    def allow(self, mask: Mask) -> None:
        if not self.done():
            mask |= np.unpackbits(self._next(), count=len(mask), bitorder="little").view(np.bool_)

    def forced(self, *, guess_end: bool = False) -> Sequence[int]:
        """Looks a bounded way ahead, since llguidance's own search never returns from `root ::= "a" root`."""
        words = self._words
        bits_here = self._next()
        text = b""
        only = self._only()
        if only is not None and only not in words.byte_of:
            return [only]
        deadline = time.thread_time() + limits.FORCED_SECONDS
        while only in words.byte_of and len(text) < limits.FORCED_BYTES and time.thread_time() < deadline:
            text += words.byte_of[only]
            self.take(only)
            only = self._only()
        if not text:
            return []
        # The text's end is left to the model if a longer token could start there.
        settled = guess_end or self.done() or (only is not None and only not in words.byte_of)
        if settled:
            tokens = words.tokenizer.tokenize_bytes(text)
        else:
            tokens = words.tokenizer.tokenize_partial(text)[0]
        self._matcher.rollback(len(text))
        self._bits = bits_here
        return tokens[: self._matcher.validate_tokens(tokens)]

    def _only(self) -> int | None:
        """The single byte's token or special token that must come next, if there is no other choice."""
        if self.can_end():
            return None
        smallest = self._words.smallest
        is_allowed = (self._next()[smallest >> 3] >> (smallest & 7)) & 1 == 1  # One bit for each token.
        possible = smallest[is_allowed]
        return int(possible[0]) if len(possible) == 1 else None

    def _next(self) -> NDArray[np.uint8]:
        if self._bits is None:
            began = time.thread_time()
            self._bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
            self._check()
            if time.thread_time() - began > limits.MASK_SECONDS:  # Other answers wait meanwhile.
                raise _failure("choosing one token takes too long")
        return self._bits

    def take(self, token: int) -> bool:
        return self.follows([token])

    def follows(self, tokens: list[int]) -> bool:
        self._bits = None
        taken = self._matcher.try_consume_tokens(tokens)
        self._check()
        return taken == len(tokens)

    def ends_after(self, text: str) -> bool:
        return self.follows(self._words.tokenize(text)) and self.can_end()

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def done(self) -> bool:
        return self._matcher.is_stopped() and self.can_end()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _failure(_cause(self._matcher.get_error()))


def _failure(cause: str) -> HearthError:
    message = f"The constraint cannot be followed: {cause}. Simplify the schema or grammar."
    return HearthError(message, code="constraint_failed")


class Grammar:
    """A compiled grammar that is never advanced. Each answer gets a deep copy, so callers share no state."""

    def __init__(self, matcher: LLMatcher, words: _Words) -> None:
        self._matcher = matcher
        self._words = words

    def start(self) -> Match:
        return Match(self._matcher.deep_copy(), self._words)


class _Tokenizer:
    """The vocabulary in llguidance's form. llguidance's own adapter would call llama.cpp unguarded."""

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
        self._words = self._index()

    def compile(self, lark: str) -> Grammar:
        grammar = LLMatcher.grammar_from_lark(_OPTIONS + lark)
        matcher = LLMatcher(self._words.tokenizer, grammar, log_level=0, limits=_limits())
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # Some faults show only in a mask, and must be refused before a stream opens.
        if trial.is_error():
            raise Unsupported(_cause(trial.get_error()))
        Match(trial, self._words).forced()
        return Grammar(matcher, self._words)

    def check(self, lark: str) -> None:
        """Far quicker than `compile`, and finds nearly all the same faults."""
        grammar = LLMatcher.grammar_from_lark(_OPTIONS + lark)
        tokenizer = self._words.tokenizer
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, tokenizer, limits=_limits())
        if failed:
            raise Unsupported(_cause(messages[0]))

    def _index(self) -> _Words:
        """Built while the model loads, so that the first tool call does not wait a second or two for it."""
        source = _Tokenizer(self._vocab, self._special, self._tokenize)
        tokenizer = LLTokenizer(TokenizerWrapper(source))
        bytes_ = {piece: token for token, piece in enumerate(source.tokens) if len(piece) == 1}
        byte_of = {token: piece for piece, token in bytes_.items() if piece != b"\xff"}
        smallest = np.array([*byte_of, *self._special], dtype=np.int64)
        source.tokens.clear()  # llguidance has made its own copy.
        return _Words(tokenizer, self._tokenize, smallest, byte_of)


def _limits() -> LLParserLimits:
    return LLParserLimits(
        initial_lexer_fuel=limits.COMPILE_FUEL,
        max_grammar_size=limits.GRAMMAR_SYMBOLS,
        step_lexer_fuel=limits.STEP_FUEL,
        max_items_in_row=limits.ROW_ITEMS,
        step_max_items=limits.STEP_ITEMS,
        max_lexer_states=limits.LEXER_STATES,
        verbose_errors=False,
    )


def _cause(error: str) -> str:
    """The error's first line. The rest quotes the generated grammar, which would not help the user."""
    first = error.strip().partition("\n")[0]
    first = re.sub(r"^(at )?\d+\(\d+\): ", "", first)
    return first.removeprefix("failed to compile JSON schema: ")[:300].rstrip(".: ")
