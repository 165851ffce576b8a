"""A model's tokenizer. Safe to use from any thread while its model is open."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import llama_cpp

from hearthd.engine.native import Model, keeping_gil
from hearthd.errors import HearthError

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocab:
    def __init__(self, model: Model) -> None:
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
        self.control_tokens = frozenset(t for t in tokens if attributes(self.pointer, t) & _CONTROL)

    def _optional(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None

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
        data = text.encode()
        room = len(data) + 8
        while True:
            out = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(self.pointer, data, len(data), out, room, framed, special)
            if count >= 0:
                return list(out[:count])
            room = -count

    def detokenize(self, tokens: Sequence[int]) -> str:
        self.check(tokens, "tokens")
        return b"".join(map(self.piece, tokens)).decode(errors="replace")
