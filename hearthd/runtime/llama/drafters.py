"""Drafters that run on llama.cpp: a draft model, and the two kinds of head that models ship with.

A drafter follows one answer at a time. With several answers, a step's rows are better spent on the answers
themselves. A drafter reads only the end of a chat, and only after the answer's first token.
"""

from __future__ import annotations

import logging
import timeit
from array import array
from collections import deque
from collections.abc import Iterator, Sequence

import llama_cpp
import numpy as np

from hearthd.errors import HearthError
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.engine.drafters import WIDEST, Acceptance, Chat, Guess, Proposal
from hearthd.runtime.engine.tokens import common_prefix
from hearthd.runtime.llama.context import Context, Vector

log = logging.getLogger(__name__)

CELLS = 768
OPENING = 256  # The tokens that a drafter reads of a new chat, or of a chat that has outgrown CELLS.
_TIMED_ROWS = 16
_EXPECTED = 0.7
# How often a guess is right, if the drafter gave it at least this probability. The highest comes first.
_EXPECTED_BY_CONFIDENCE = {0.85: 0.9, 0.6: 0.75, 0.35: 0.55, 0.0: 0.35}
_MEMORY = 100
_RIVALS = 10.0  # A token whose logit is this far below the best has no share worth counting.


class DraftModel:
    """A small model with the same vocabulary."""

    def __init__(self, context: Context, target: Context) -> None:
        self._context = context
        self._target = target
        # The sequence in which to guess. A recurrent state cannot go back, so it is copied to sequence 1.
        self._guessing_in = 1 if context.model.is_recurrent else 0
        self._sequence = self._start = 0
        self._held = array("i")  # The chat's tokens from `_start`, as far as the drafter has read them.
        self._failed = False
        self._acceptance = Acceptance(_EXPECTED, _MEMORY)
        self._by_confidence = {
            least: Acceptance(expected, _MEMORY, part_of=self._acceptance)
            for least, expected in _EXPECTED_BY_CONFIDENCE.items()
        }
        self.shortlist = context.model.shortlist
        self.seconds = self._row_seconds = 0.0

    def measure(self) -> None:
        def run(rows: int) -> None:
            self._run(0, 0, [0] * rows, self._blank_states(rows))
            self._context.remove(0, 0)

        self.seconds = min(timeit.repeat(lambda: run(1), number=1))
        self._row_seconds = min(timeit.repeat(lambda: run(_TIMED_ROWS), number=1, repeat=2)) / _TIMED_ROWS

    def ran(self, inputs: Sequence[BatchInput]) -> None:
        """The model has just taken this step."""

    def forget(self, sequence: int) -> None:
        if sequence == self._sequence:
            self._held = array("i")

    def close(self) -> None:
        self._context.close()

    def propose(self, chat: Chat) -> Proposal | None:
        end = len(chat.tokens)
        earliest = self._earliest(chat)
        if self._failed or earliest >= end:
            return None
        start = self._start
        kept = common_prefix(self._held, chat.tokens[start:-1]) if chat.sequence == self._sequence else 0
        stuck = self._guessing_in and kept < len(self._held)
        if not kept or stuck or start + kept < earliest or end - start > CELLS - WIDEST:
            start = earliest
            kept = 0
        reading = (end - start - kept - 1) * self._row_seconds
        guesses = self._safely(self._guesses(chat, start, kept))
        return Proposal(guesses, self._acceptance, self.seconds, reading)

    def _earliest(self, chat: Chat) -> int:
        """The index of the earliest token from which the drafter could read the chat."""
        tail = np.frombuffer(chat.tokens[-OPENING:], np.int32)
        unreadable = np.flatnonzero((tail < 0) | (tail >= self._context.vocab_size))
        return len(chat.tokens) - len(tail) + (int(unreadable[-1]) + 1 if len(unreadable) else 0)

    def _safely(self, guesses: Iterator[Guess]) -> Iterator[Guess]:
        try:
            yield from guesses
        except HearthError as error:
            self._failed = True
            log.warning("Answers go on without the draft model: %s", error)

    def _guesses(self, chat: Chat, start: int, kept: int) -> Iterator[Guess]:
        context = self._context
        unread = chat.tokens[start + kept :]
        if self._guessing_in:
            context.remove(self._guessing_in, 0)
        context.remove(0, kept)
        self._sequence = chat.sequence
        self._start = start
        self._held = chat.tokens[start:]
        guess = self._run(0, kept, unread, self._states(chat, len(unread)))
        if self._guessing_in:
            llama_cpp.llama_memory_seq_cp(context.memory, 0, self._guessing_in, -1, -1)
        for position in range(len(self._held), len(self._held) + WIDEST):
            yield guess
            states = self._own_state()
            if not states and not self._guessing_in:
                self._held.append(guess.token)
            guess = self._run(self._guessing_in, position, [guess.token], states)

    def _run(self, sequence: int, position: int, tokens: Sequence[int], states: Sequence[Vector]) -> Guess:
        context = self._context
        self._last_row = context.fill([BatchInput(sequence, position, tokens, 1)], states)[0][0]
        context.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE, exact=1)
        logits = context.logits(self._last_row)[: self._target.vocab_size]
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise HearthError("it computed numbers that are not finite.")
        rivals = logits[logits >= logits[best] - _RIVALS]
        confidence = 1 / float(np.exp(rivals - logits[best]).sum())
        least = next(least for least in self._by_confidence if confidence >= least)
        return Guess(best, self._by_confidence[least])

    def _states(self, chat: Chat, count: int) -> list[Vector]:
        return []

    def _blank_states(self, count: int) -> list[Vector]:
        return []

    def _own_state(self) -> list[Vector]:
        return []


class Head(DraftModel):
    """A head like Qwen3.5's. It reads each token, with the model's state before it, into its own cells."""

    needs_every_row = True

    def __init__(self, context: Context, target: Context) -> None:
        super().__init__(context, target)
        self._guessing_in = 0
        target.give_states(every_row=self.needs_every_row)
        context.give_states(every_row=self.needs_every_row)
        self._seen: deque[tuple[int, Vector]] = deque(maxlen=OPENING + WIDEST + 1)  # Tokens and their states.
        self._seen_in = 0  # The sequence that `_seen` comes from.
        self._seen_until = 0  # The position after the last token of `_seen`.

    def ran(self, inputs: Sequence[BatchInput]) -> None:
        first = inputs[0]
        seen = self._seen
        overlap = self._seen_until - first.position
        follows = first.sequence == self._seen_in and 0 <= overlap <= len(seen)
        if follows:
            for _ in range(overlap):
                seen.pop()
        else:
            seen.clear()
        count = len(first.tokens)
        if first.picture or len(inputs) > 1:
            wanted = 0
        elif self.needs_every_row:
            wanted = count
        else:
            wanted = first.outputs
        if wanted < count:
            seen.clear()
        rows = range(count - min(wanted, OPENING + 1), count)
        seen.extend((first.tokens[row], self._target.state(row)) for row in rows)
        self._seen_in = first.sequence
        self._seen_until = first.position + count

    def forget(self, sequence: int) -> None:
        super().forget(sequence)
        if sequence == self._seen_in:
            self._seen.clear()

    def _earliest(self, chat: Chat) -> int:
        end = len(chat.tokens)
        usable = self._usable(chat)
        tokens = array("i", [token for token, _ in usable])
        if not tokens or tokens != chat.tokens[end - 1 - len(tokens) : -1]:
            return end
        return 0 if len(tokens) == end - 1 < OPENING else end - min(len(tokens), OPENING)

    def _usable(self, chat: Chat) -> list[tuple[int, Vector]]:
        """The tokens and states seen before the chat's last token. Later ones came from a wrong draft."""
        beyond = self._seen_until - chat.position
        if chat.sequence != self._seen_in or not 0 <= beyond < len(self._seen):
            return []
        return list(self._seen)[: len(self._seen) - beyond]

    def _states(self, chat: Chat, count: int) -> list[Vector]:
        return [*self._blank_states(1), *(state for _, state in self._usable(chat))][-count:]

    def _blank_states(self, count: int) -> list[Vector]:
        return [np.zeros(self._target.state_size, np.float32)] * count

    def _own_state(self) -> list[Vector]:
        return [self._context.state(self._last_row)]


class SharingHead(Head):
    """A head like Gemma 4's. It attends to the model's cells, and keeps no cells of its own."""

    needs_every_row = False

    def propose(self, chat: Chat) -> Proposal | None:
        if self._failed or self._earliest(chat) == len(chat.tokens):
            return None
        return Proposal(self._safely(self._guesses(chat, 0, 0)), self._acceptance, self.seconds)

    def _guesses(self, chat: Chat, start: int, kept: int) -> Iterator[Guess]:
        guess = self._run(chat.sequence, chat.position, chat.tokens[-1:], self._states(chat, 1))
        while True:
            yield guess
            guess = self._run(chat.sequence, chat.position, [guess.token], self._own_state())

    def measure(self) -> None:
        """The model gets a token first. With nothing to attend to, the head's numbers would not be finite."""
        self._target.fill([BatchInput(0, 0, [0], 1)])
        self._target.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)
        self.seconds = min(timeit.repeat(lambda: self._run(0, 1, [0], self._blank_states(1)), number=1))
        self._target.remove(0, 0)
