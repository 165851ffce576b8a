"""Chooses an answer's draft: whose guesses, and how many. The draft that promises most tokens a second wins.

A guess is only a hint of what to compute early. Every token is still sampled from the model's own
logits, and a guess is kept only if it equals the sample, so the output's distribution is unchanged.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from hearthd.runtime.engine.drafters import Guess, Proposal

_LEAST_CHANCE = 0.05  # A row is never quite free, whatever its timing said.
_LEAST_GAIN = 1.05  # A drafter that takes time is not asked if it would only break even.
# A drafter reads the chat only once the answer has taken this many times as long as the reading would.
# That way a short answer loses little.
_PATIENCE = 4
_HEAD_START = 8  # Steps.
# At each step, a drafter that does not pay loses this share of its record, so that it is retried at times.
_FORGIVENESS = 0.0002


@dataclass(frozen=True)
class Step:
    """The step that a draft would join.

    A draft's `chances` hold, for each guess, the chance that it and all before it are right.
    """

    limit: int
    sequences: int
    rows: int
    seconds: Callable[[int], float]  # The step's time, given its number of rows.
    replay_seconds: float = 0.0  # The time to feed a row again, where a wrong guess undoes the whole step.

    def cost(self, chances: Sequence[float]) -> float:
        rows = self.rows + len(chances)
        replayed = self.rows + sum(chances) - rows * chances[-1] if chances else 0
        return self.seconds(rows) + replayed * self.replay_seconds

    def speed(self, chances: Sequence[float], guess_seconds: float = 0.0) -> float:
        """Tokens a second, for all the sequences together."""
        return (self.sequences + sum(chances)) / (self.cost(chances) + len(chances) * guess_seconds)

    def promised_speed(self, rate: float, guess_seconds: float) -> float:
        """The speed with guesses that are right at `rate`, in drafts of the best width for that rate."""
        chances = [rate**width for width in range(1, self.limit + 1)]
        return max(self.speed(chances[:width], guess_seconds) for width in range(self.limit + 1))


class DraftChooser:
    """Chooses the drafts of one answer, and records which guesses proved right."""

    def __init__(self) -> None:
        self._unjudged: list[Sequence[Guess]] = []
        self._guessed_at = 0
        self._steps = _HEAD_START

    def judge(self, tokens: array[int]) -> None:
        """Score the last step's guesses. Those left out of the draft count too, so drafting can resume."""
        for guesses in self._unjudged:
            for guess, token in zip(guesses, tokens[self._guessed_at :], strict=False):
                guess.acceptance.record(right=guess.token == token)
                if guess.token != token:
                    break
        self._unjudged = []
        self._guessed_at = len(tokens)

    def choose(self, free: Sequence[Sequence[Guess]], proposal: Proposal | None, step: Step) -> array[int]:
        """`free` holds the guesses that cost nothing to make. Call `judge` first."""
        self._steps += 1
        self._unjudged = list(free)
        draft = self._fastest_draft(step)
        if proposal and proposal.reading_seconds * _PATIENCE <= self._steps * step.cost(()):
            promised = step.promised_speed(proposal.acceptance.rate, proposal.seconds)
            if promised > _LEAST_GAIN * step.speed(_chances(draft)):
                self._unjudged.append(_ask(proposal, step, promised))
                draft = self._fastest_draft(step)
            else:
                proposal.acceptance.forget(_FORGIVENESS)
        return array("i", [guess.token for guess in draft])

    def _fastest_draft(self, step: Step) -> Sequence[Guess]:
        fastest: Sequence[Guess] = ()
        top_speed = step.speed(())
        for guesses in self._unjudged:
            chances = [chance for chance in _chances(guesses[: step.limit]) if chance >= _LEAST_CHANCE]
            for width in range(1, len(chances) + 1):
                speed = step.speed(chances[:width])
                if speed > top_speed:
                    fastest = guesses[:width]
                    top_speed = speed
        return fastest


def _chances(guesses: Sequence[Guess]) -> list[float]:
    return list(accumulate((guess.acceptance.rate for guess in guesses), operator.mul))


def _ask(proposal: Proposal, step: Step, speed: float) -> list[Guess]:
    """Take guesses while the next is likely to bring more tokens than its time would bring at `speed`."""
    guesses: list[Guess] = []
    for guess in proposal.guesses:
        guesses.append(guess)
        chances = _chances(guesses)
        next_chance = chances[-1] * proposal.acceptance.rate
        next_seconds = proposal.seconds + step.cost([*chances, next_chance]) - step.cost(chances)
        if len(guesses) == step.limit or next_chance < speed * next_seconds:
            break
    return guesses
