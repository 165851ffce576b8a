"""Chooses an answer's draft: whose guesses, and how many.

A guess is only a hint of what to compute early. Every token is still sampled from the model's own
logits, and a guess is kept only if it equals the sample, so the output's distribution is unchanged.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hearthd.runtime.engine.guessers import Chat, Guesser, History, Offer, Prior
from hearthd.runtime.engine.tokens import common_prefix

_WORTHWHILE = 1.05  # A draft that only breaks even is not worth the risk.
_LOOKAHEAD = 3
_MOST_TRUST = 1.28
_BACKOFF = 4  # A guesser that costs time and has stopped paying is tried this much less often after a miss.
# A guesser reads the chat once the answer has taken this many times as long, so a short one loses little.
_PATIENCE = 4
_HEAD_START = 8  # Steps.
# Even a trial means reading the chat. A guesser that would not pay at twice its usual odds sits answers out.
_HOPE = 2
_RETRIAL_EVERY = 8  # Answers.
_FAIR_TRIAL = 4  # Guesses. An answer too short to judge as many leaves the retrial to the next one.
_HISTORY_KEPT = 0.99


@dataclass(frozen=True)
class Step:
    """The step that a draft would join."""

    limit: int
    sequences: int
    rows: int
    seconds: Callable[[int], float]  # For a number of rows.
    replay_seconds: float = 0.0  # For each row, if a wrong guess undoes the whole step.

    def cost(self, reach: Sequence[float]) -> float:
        """`reach` holds, for each guess, the chance that it and all before it are right."""
        replayed = self.rows + sum(reach) - (self.rows + len(reach)) * reach[-1] if reach else 0
        return self.seconds(self.rows + len(reach)) + replayed * self.replay_seconds

    def best_rate(self, odds: float, guess_seconds: float) -> float:
        """Tokens a second for all the sequences together, at the best fixed width. 0 if none pays."""
        reach = [odds**width for width in range(1, self.limit + 1)]
        rates = (
            (self.sequences + sum(reach[:width])) / (self.cost(reach[:width]) + width * guess_seconds)
            for width in range(1, self.limit + 1)
        )
        best = max(rates, default=0.0)
        return best if best * self.cost(()) > self.sequences + _WORTHWHILE - 1 else 0.0


class _Record:
    """How one kind of guess has done in this answer."""

    def __init__(self, prior: Prior, history: History) -> None:
        self._history = history
        self.hope = _HOPE * history.right / history.tried
        self.is_doubted = self.hope < prior.odds and history.answers_since_trial < _RETRIAL_EVERY
        self._judged = 0
        self._kept = prior.kept
        self._tried = prior.weight
        self._wrong, self._doubt = prior.weight * (1 - prior.odds), prior.weight * prior.doubt
        self._start, self._tokens, self._doubts = 0, array("i"), list[float]()
        self.rest = _BACKOFF  # Tokens between trials.
        self.next_trial = 0

    @property
    def odds(self) -> float:
        return 1 - self._wrong / self._tried

    def odds_at(self, doubt: float) -> float:
        """A guesser that is sure and wrong is believed only as far as its record allows."""
        return max(0.0, min(_MOST_TRUST * self.odds, 1 - doubt * self._wrong / max(self._doubt, 1e-6)))

    def guessed(self, start: int, token: int, doubt: float) -> None:
        self._start = start
        self._tokens.append(token)
        self._doubts.append(doubt)

    def learn(self, tokens: array[int]) -> None:
        """A guess is judged even if it was not drafted, so that drafting can start again."""
        if self._tokens and (came := len(tokens) - self._start):
            right = common_prefix(self._tokens, tokens[self._start :])
            wrong = right < min(len(self._tokens), came)
            judged = right + wrong
            self._wrong = self._kept * self._wrong + wrong
            self._tried = self._kept * self._tried + judged
            self._doubt = self._kept * self._doubt + sum(self._doubts[:judged])
            self._history.right = _HISTORY_KEPT * self._history.right + right
            self._history.tried = _HISTORY_KEPT * self._history.tried + judged
            self._judged += judged
            if self._judged >= _FAIR_TRIAL:
                self._history.answers_since_trial = 0
            if right:
                self.rest, self.next_trial = _BACKOFF, 0
        self._tokens, self._doubts = array("i"), []


class Drafter:
    def __init__(self) -> None:
        self._records: dict[Prior, _Record] = {}
        self._steps = _HEAD_START

    def propose(self, guessers: Sequence[Guesser], chat: Chat, step: Step) -> array[int]:
        for record in self._records.values():
            record.learn(chat.tokens)
        self._steps += 1
        offers = [(offer, self._record_of(offer)) for guesser in guessers if (offer := guesser.offer(chat))]
        offers = [(offer, record) for offer, record in offers if self._is_worth_asking(offer, record, step)]
        rates = [step.best_rate(record.odds, offer.seconds) for offer, record in offers]
        draft, start, best = array("i"), len(chat.tokens), max(rates, default=0.0)
        for (offer, record), rate in zip(offers, rates, strict=True):
            if rate and rate == best:
                draft = _draft(offer, record, start, step, rate)
            elif not offer.seconds:
                for token, doubt in offer.guesses:
                    record.guessed(start, token, doubt)
            elif not best and start >= record.next_trial and step.best_rate(offer.prior.odds, offer.seconds):
                if guess := next(offer.guesses, None):
                    record.guessed(start, *guess)
                record.next_trial, record.rest = start + record.rest, record.rest * _BACKOFF
        return draft

    def _record_of(self, offer: Offer) -> _Record:
        if offer.prior not in self._records:
            history = offer.history or History()
            history.answers_since_trial += 1
            self._records[offer.prior] = _Record(offer.prior, history)
        return self._records[offer.prior]

    def _is_worth_asking(self, offer: Offer, record: _Record, step: Step) -> bool:
        if offer.reading_seconds * _PATIENCE > self._steps * step.cost(()):
            return False
        return not record.is_doubted or bool(step.best_rate(record.hope, offer.seconds))


def _draft(offer: Offer, record: _Record, start: int, step: Step, rate: float) -> array[int]:
    """Time is worth `rate` tokens a second. It guesses on while that promises more than it costs."""

    def profit(reach: list[float], more: int = 0) -> float:
        reach = reach + [reach[-1] * record.odds ** (ahead + 1) for ahead in range(more)]
        return sum(reach) - rate * (step.cost(reach) + more * offer.seconds)

    tokens, reach, profits = array("i"), list[float](), [profit([])]
    for token, doubt in offer.guesses:
        record.guessed(start, token, doubt)
        tokens.append(token)
        reach.append((reach[-1] if reach else 1.0) * record.odds_at(doubt))
        profits.append(profit(reach))
        ahead = range(1, 1 + min(_LOOKAHEAD, step.limit - len(reach)))
        if not ahead or (offer.seconds and all(profit(reach, more) <= max(profits) for more in ahead)):
            break
    return tokens[: profits.index(max(profits))]
