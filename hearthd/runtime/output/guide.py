"""One answer as the engine sees it: tokens go in; masks, forced tokens and pieces come out."""

import codecs
from collections.abc import Sequence

from hearthd.errors import HearthError
from hearthd.protocol import Piece
from hearthd.runtime.grammar.token_mask import Mask
from hearthd.runtime.output.parser import Reader
from hearthd.runtime.output.spec import Plan


class Reply:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = b""
        self._closed = False
        self._reader = Reader(plan)
        self._reading = self._reader.read()
        self._complete = next(self._reading, True)

    @property
    def stop_string(self) -> str | None:
        return self._reader.output.stop_string

    @property
    def called(self) -> bool:
        return self._reader.output.calls > 0

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens

    def allowed(self) -> Mask | None:
        mask = self._reader.steering.allowed()
        if self._plan.bans and self._reader.in_text():
            unbanned = self._plan.bans.allowed(self._tail)
            mask = unbanned if mask is None else mask & unbanned
        if mask is not None and not mask.any():
            raise HearthError(
                "No token can continue this answer within its constraint and banned strings. Loosen them.",
                code="constraint_failed",
            )
        return mask

    def forced(self) -> Sequence[int]:
        if self._closed or (self._plan.bans and self._reader.in_text()):
            return ()
        return self._reader.steering.forced()

    def likely(self) -> Sequence[int] | None:
        steering = self._reader.steering
        return steering.forced(guess_end=True) if len(steering.paths) == 1 else None

    def take(self, token: int) -> bool:
        if not (self._closed or self._complete or token in self._plan.ends):
            self._reader.steering.take(token)
            self._reader.feed.text += self._text(token)
            self._complete = next(self._reading, True)
            if not self._complete and not self.stop_string:
                return False
        self.close()
        return True

    def _text(self, token: int) -> str:
        plan = self._plan
        if token in plan.alphabet.stand_ins:
            self._reader.feed.partial = False
            return self._decoder.decode(b"", final=True) + plan.alphabet.stand_ins[token]
        piece = plan.vocab.piece(token)
        if token in plan.vocab.control_tokens:
            marker = piece.decode(errors="replace")
            if marker in plan.stops.strings and self._reader.steering.allowed() is None:
                self.close()
                self._reader.output.stop_string = marker
            return ""
        if plan.bans:
            self._tail = plan.bans.extend(self._tail, piece)
        text = self._decoder.decode(piece)
        self._reader.feed.partial = bool(self._decoder.getstate()[0])
        return text

    def drain(self) -> list[Piece]:
        output = self._reader.output
        pieces, output.pieces = output.pieces, []
        return pieces

    def close(self) -> None:
        """Release the text that was held back. Half a character is dropped."""
        if not self._closed:
            self._closed = True
            self._reading.close()
            self._reader.close()
