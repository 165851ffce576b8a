"""One answer as the engine sees it: tokens go in; masks, forced tokens and pieces come out."""

import codecs
from collections.abc import Sequence

from hearthd.errors import HearthError
from hearthd.protocol.updates import Piece
from hearthd.runtime.grammar.token_mask import Mask
from hearthd.runtime.output.parser import OutputParser
from hearthd.runtime.output.spec import OutputSpec


class OutputGuide:
    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = b""
        self._closed = False
        self._parser = OutputParser(spec)
        self._parsing = self._parser.read()
        self._complete = next(self._parsing, True)

    @property
    def stop_string(self) -> str | None:
        return self._parser.output.stop_string

    @property
    def called(self) -> bool:
        return self._parser.output.calls > 0

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def allowed(self) -> Mask | None:
        mask = self._parser.token_mask.allowed()
        if self._spec.bans and self._parser.in_text():
            unbanned = self._spec.bans.allowed(self._tail)
            mask = unbanned if mask is None else mask & unbanned
        if mask is not None and not mask.any():
            raise HearthError(
                "No token can continue this answer within its constraint and banned strings. Loosen them.",
                code="constraint_failed",
            )
        return mask

    def forced(self) -> Sequence[int]:
        if self._closed or (self._spec.bans and self._parser.in_text()):
            return ()
        return self._parser.token_mask.forced()

    def likely(self) -> Sequence[int] | None:
        token_mask = self._parser.token_mask
        return token_mask.forced(guess_end=True) if len(token_mask.paths) == 1 else None

    def take(self, token: int) -> bool:
        if not (self._closed or self._complete or token in self._spec.ends):
            self._parser.token_mask.take(token)
            self._parser.buffer.text += self._text(token)
            self._complete = next(self._parsing, True)
            if not self._complete and not self.stop_string:
                return False
        self.close()
        return True

    def _text(self, token: int) -> str:
        spec = self._spec
        if token in spec.alphabet.stand_ins:
            self._parser.buffer.partial = False
            return self._decoder.decode(b"", final=True) + spec.alphabet.stand_ins[token]
        piece = spec.vocab.piece(token)
        if token in spec.vocab.control_tokens:
            marker = piece.decode(errors="replace")
            if marker in spec.stops.strings and self._parser.token_mask.allowed() is None:
                self.close()
                self._parser.output.stop_string = marker
            return ""
        if spec.bans:
            self._tail = spec.bans.extend(self._tail, piece)
        text = self._decoder.decode(piece)
        self._parser.buffer.partial = bool(self._decoder.getstate()[0])
        return text

    def drain(self) -> list[Piece]:
        output = self._parser.output
        pieces, output.pieces = output.pieces, []
        return pieces

    def close(self) -> None:
        """Release the text that was held back. Half a character is dropped."""
        if not self._closed:
            self._closed = True
            self._parsing.close()
            self._parser.close()
