"""One answer as the engine sees it: tokens go in; masks, forced tokens and pieces come out."""

import codecs
from collections.abc import Sequence

from hearthd.errors import HearthError
from hearthd.protocol.updates import CallArguments, CallStart, Piece, Text
from hearthd.runtime.grammar.token_mask import Mask
from hearthd.runtime.output.parser import OutputParser
from hearthd.runtime.output.spec import OutputSpec


class OutputGuide:
    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = b""
        self._closed = False
        self._drained: list[Piece] = []  # Kept only to be validated.
        # Repeats can be taken out of a list only before it is sent.
        self._holds_text = "" in spec.validators and spec.validators[""].has_unique_items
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

    def is_free(self) -> bool:
        token_mask = self._parser.token_mask
        return not (token_mask.paths or token_mask.must_go_on or self._spec.bans)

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

    def invited(self) -> Mask | None:
        mask = self._parser.token_mask.invited()
        if mask is not None and self._spec.bans and self._parser.in_text():
            return mask & self._spec.bans.allowed(self._tail)
        return mask

    def end_reasoning(self) -> None:
        """Any thread may call this."""
        self._parser.budget = 0

    def forced(self) -> Sequence[int]:
        if self._closed or (self._spec.bans and self._parser.in_text()):
            return ()
        return self._parser.token_mask.forced()

    def likely(self) -> Sequence[int] | None:
        token_mask = self._parser.token_mask
        return token_mask.forced(guess_end=True) if len(token_mask.paths) == 1 else None

    def take(self, token: int) -> bool:
        if token in self._spec.ends:
            self._parser.end_turn()
        elif not (self._closed or self._complete):
            self._parser.token_mask.take(token)
            self._parser.buffer.text += self._text(token)
            self._complete = next(self._parsing, True)
            if not self._complete and not self.stop_string:
                return False
        self.close()
        if self._spec.validators:
            self._validate()
        return True

    def _validate(self) -> None:
        """Raises unless the finished answer, or each call of a strict tool, fits its schema."""
        pieces = [*self._drained, *self._parser.output.pieces]
        validators = self._spec.validators
        calls = [piece for piece in pieces if isinstance(piece, CallStart)]
        for call in calls:
            if call.name in validators:
                arguments = (piece for piece in pieces if isinstance(piece, CallArguments))
                text = "".join(piece.text for piece in arguments if piece.index == call.index)
                validators[call.name].check(text, f"call of {call.name}")
        validator = validators.get("")
        if validator and not calls:
            text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
            if self._holds_text:
                text = validator.without_repeats(text)
                others = [piece for piece in self._parser.output.pieces if not isinstance(piece, Text)]
                self._parser.output.pieces = [*others, Text(text)]
            validator.check(text, "answer")

    def _text(self, token: int) -> str:
        spec = self._spec
        if token in spec.marker_characters.stand_ins:
            self._parser.buffer.partial = False
            return self._decoder.decode(b"", final=True) + spec.marker_characters.stand_ins[token]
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
        pieces = output.pieces
        output.pieces = []
        if self._holds_text and not self._closed:
            output.pieces = [piece for piece in pieces if isinstance(piece, Text)]
            pieces = [piece for piece in pieces if not isinstance(piece, Text)]
        if self._spec.validators:
            self._drained += pieces
        return pieces

    def close(self) -> None:
        """Release the text that was held back. Half a character is dropped."""
        if not self._closed:
            self._closed = True
            self._parsing.close()
            self._parser.close()
