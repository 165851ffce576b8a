"""Collects an answer's pieces, and cuts its text at a stop string."""

import json
from collections.abc import Callable

from hearthd.protocol.updates import CallArguments, CallStart, Piece, Reasoning, Text
from hearthd.runtime.grammar.marker_characters import MarkerCharacters
from hearthd.runtime.output.text_buffer import StringMatcher


class PieceCollector:
    def __init__(
        self, marker_characters: MarkerCharacters, stops: StringMatcher, new_id: Callable[[], str]
    ) -> None:
        self.pieces: list[Piece] = []
        self.stop_string: str | None = None
        self.calls = 0
        # Set under a constraint. Takes the text since its last call, and says whether the answer is complete.
        self.may_stop: Callable[[str], bool] | None = None
        self._marker_characters = marker_characters
        self._stops = stops
        self._new_id = new_id
        self._held = ""  # May be the start of a stop string.
        self._unchecked: list[str] = []
        self._blank = ""  # Newlines that are sent only if more reasoning follows.

    def text(self, text: str) -> None:
        if self.stop_string:
            return
        text = self._held + self._marker_characters.plain(text)
        position, stop = self._stops.find(text)
        while stop and not self._can_end_with(text[:position]):
            self._release(text[position])
            text = text[position + 1 :]
            position, stop = self._stops.find(text)
        if not (stop and self.may_stop):  # Otherwise _can_end_with has released this text.
            self._release(text[:position])
        self._held = "" if stop else text[position:]
        self.stop_string = stop

    def _can_end_with(self, text: str) -> bool:
        if self.may_stop is None:
            return True
        self._release(text)
        unchecked = "".join(self._unchecked)
        self._unchecked = []
        return self.may_stop(unchecked)

    def _release(self, text: str) -> None:
        if text:
            self.pieces.append(Text(text))
            if self.may_stop:
                self._unchecked.append(text)

    def flush(self) -> None:
        self._release(self._held)
        self._held = ""

    def reasoning(self, text: str) -> None:
        text = self._blank + self._marker_characters.plain(text)
        body = text.rstrip("\n")
        self._blank = text[len(body) :]
        if body:
            self.pieces.append(Reasoning(body))

    def call(self, name: str) -> None:
        self.flush()
        self.pieces.append(CallStart(self.calls, self._new_id(), name))
        self.calls += 1

    def take_calls(self, other: "PieceCollector") -> None:
        self.flush()
        self.pieces += other.pieces
        self.calls += other.calls

    def arguments(self, text: str) -> None:
        if text:
            self.pieces.append(CallArguments(self.calls - 1, text))

    def inside_string(self, text: str) -> None:
        """Raw text that goes between quotes in the arguments."""
        self.arguments(json.dumps(text, ensure_ascii=False)[1:-1])
