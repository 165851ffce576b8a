"""A model's tokenizer. Safe to use from any thread while its model is open."""

import ctypes
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import llama_cpp

from hearthd.errors import HearthError
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.native import keeping_gil

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN

# llama.cpp is given this many characters at a time. On longer runs its regular expressions overflow the
# stack, and its handling of special tokens and of unknown characters takes quadratic time.
CHUNK = 4096
_SEAM = 96  # Characters on either side of a cut that are checked to tokenize alike with and without it.
_WORD_EDGE = re.compile(r"\b")
_ANCHOR = "\x01"  # Merges with nothing, so it can soak up the space that some tokenizers put first.


def _strips_accents(model: LlamaModel) -> bool:
    """Whether llama.cpp keeps only the first part of each decomposed character, which ruins Hangul."""
    lowercase = model.metadata("tokenizer.ggml.normalizer.lowercase") or "true"
    strips = model.metadata("tokenizer.ggml.normalizer.strip_accents") or lowercase
    return model.metadata("tokenizer.ggml.model") == "bert" and strips == "true"


class Vocab:
    def __init__(self, model: LlamaModel) -> None:
        self.pointer: Any = llama_cpp.llama_model_get_vocab(model.pointer)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.pointer)
        self.bos = self._optional(llama_cpp.llama_vocab_bos(self.pointer))
        self.eos = self._optional(llama_cpp.llama_vocab_eos(self.pointer))
        self.add_bos: bool = llama_cpp.llama_vocab_get_add_bos(self.pointer)
        self._to_piece = keeping_gil(llama_cpp.llama_token_to_piece)
        attributes = keeping_gil(llama_cpp.llama_vocab_get_attr)
        is_end = keeping_gil(llama_cpp.llama_vocab_is_eog)
        tokens = range(self.size)
        self.end_tokens = frozenset(t for t in tokens if is_end(self.pointer, t))
        kinds = [attributes(self.pointer, t) for t in tokens]
        self.control_tokens = frozenset(t for t in tokens if kinds[t] & _CONTROL)
        # llama.cpp finds these in any text, even when told to leave control tokens alone.
        self.added_tokens = frozenset(t for t in tokens if kinds[t] & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.fim_prefix = self._optional(llama_cpp.llama_vocab_fim_pre(self.pointer))
        self.fim_suffix = self._optional(llama_cpp.llama_vocab_fim_suf(self.pointer))
        self.fim_middle = self._optional(llama_cpp.llama_vocab_fim_mid(self.pointer))
        self.fim_repository = self._optional(llama_cpp.llama_vocab_fim_rep(self.pointer))
        self.fim_file = self._optional(llama_cpp.llama_vocab_fim_sep(self.pointer))
        self._decomposes = _strips_accents(model)
        self.opening, self.closing = self._frame()
        self.adds_space = self.detokenize(self._native("a", special=False)).startswith(" ")

    def _optional(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None

    def _frame(self) -> tuple[list[int], list[int]]:
        """What llama.cpp puts before and after a text. The ids alone do not tell: BOS may equal EOS."""
        bare = self._native("a", special=False)
        framed = self._native("a", special=False, framed=True)
        start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def check(self, tokens: Iterable[int], param: str) -> None:
        """Refuse ids from outside, which would end the process in C."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise HearthError(
                    f"{param} holds the token id {token}, but this model's ids run from 0 to "
                    f"{self.size - 1}. Get ids from /tokenize.",
                    param=param,
                )

    def piece(self, token: int) -> bytes:
        """A token's bytes, with control tokens spelt out. May be part of a character."""
        buffer = ctypes.create_string_buffer(64)
        size = self._to_piece(self.pointer, token, buffer, 64, 0, True)
        if size < 0:
            buffer = ctypes.create_string_buffer(-size)
            size = self._to_piece(self.pointer, token, buffer, -size, 0, True)
        return buffer.raw[:size]

    def tokenize(self, text: str, *, special: bool, framed: bool = False) -> list[int]:
        """`special` reads control tokens in the text. `framed` adds the model's BOS and EOS."""
        tokens = [token for chunk in self.chunks(text, special=special) for token in chunk]
        return [*self.opening, *tokens, *self.closing] if framed else tokens

    def chunks(self, text: str, *, special: bool, continued: bool = False) -> Iterator[list[int]]:
        """The text's tokens, a stretch at a time. `continued` text follows other text: it gains no space."""
        start = 0
        while start < len(text):
            end = self._cut(text, start + CHUNK, special)
            tokenize = self._continued if start or continued else self._native
            yield tokenize(text[start:end], special)
            start = end

    def _cut(self, text: str, end: int, special: bool) -> int:
        """A place at or before `end` where cutting changes no token. A very long word may have none."""
        if end >= len(text):
            return len(text)
        edges = [edge.start() for edge in _WORD_EDGE.finditer(text, end - 4 * _SEAM, end)]
        for cut in islice(reversed(edges), 1, 13):  # The last edge may be only the end of the search.
            left = text[cut - _SEAM : cut]
            right = text[cut : cut + _SEAM]
            apart = self._native(left, special) + self._continued(right, special)
            if apart == self._native(left + right, special):
                return cut
        return end

    def _continued(self, text: str, special: bool) -> list[int]:
        if self.adds_space:
            anchor = self._native(_ANCHOR, special)
            tokens = self._native(_ANCHOR + text, special)
            if tokens[: len(anchor)] == anchor:
                return tokens[len(anchor) :]
        return self._native(text, special)

    def _native(self, text: str, special: bool, framed: bool = False) -> list[int]:
        if self._decomposes:  # A chunk at a time, since a run of accents takes quadratic time.
            text = unicodedata.normalize("NFD", text)
        data = text.encode(errors="replace")
        capacity = len(data) + 8
        while True:
            out = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(self.pointer, data, len(data), out, capacity, framed, special)
            if count >= 0:
                return list(out[:count])
            capacity = -count

    def detokenize(self, tokens: Sequence[int]) -> str:
        self.check(tokens, "tokens")
        return b"".join(map(self.piece, tokens)).decode(errors="replace")
