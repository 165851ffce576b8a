"""Turns a step's logits into a job's next tokens."""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hearthd.protocol.updates import FinishReason
from hearthd.runtime.engine.backend import Logits, Sampler
from hearthd.runtime.engine.drafters import Chat, Drafter, Lookup
from hearthd.runtime.engine.drafts import DraftChooser, Step
from hearthd.runtime.engine.job import Job, SampledToken
from hearthd.runtime.engine.predictions import Predictions

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_MOST_FORCED = 32  # Tokens in one step, so that a long literal cannot fill the batch.


class Decoder:
    """Samples one job's tokens. It outlives preemption, so that the sampler's state and seed carry on."""

    def __init__(self, job: Job, sampler: Sampler, predictions: Predictions | None = None) -> None:
        self._job = job
        self.sampler = sampler
        self._chooser = DraftChooser()
        self._lookup = Lookup()
        self._predictions = predictions
        self._has_estimates = False  # Whether some of the coming step's logits may be estimates.
        self.ended: FinishReason | None = None

    def exact_logits(self) -> int:
        """How many of the coming step's highest logits must be exact. 0 means all."""
        job = self._job
        needed = self.sampler.needed if job.logprobs is None and job.guide.is_free() else 0
        self._has_estimates = needed > 0
        return needed

    def draft(self, chat: Chat, step: Step, drafter: Drafter | None) -> array[int]:
        job = self._job
        limit = max(0, min(step.limit, job.max_tokens - job.usage.completion_tokens - 1))
        self._chooser.judge(chat.tokens)
        likely = job.guide.likely()
        if likely or not limit or not job.usage.completion_tokens:
            return array("i", (likely or ())[:limit])
        free_guesses = [self._lookup.guesses(chat.tokens, in_a_schema=likely is not None)]
        if self._predictions:
            free_guesses.append(self._predictions.guesses(chat.tokens))
        proposal = drafter.propose(chat) if drafter else None
        return self._chooser.choose(free_guesses, proposal, replace(step, limit=limit))

    def advance(self, rows: Sequence[Logits], draft: array[int]) -> int:
        """Sample for as long as the draft proves right. Returns how many draft tokens were accepted."""
        job = self._job
        start = len(job.tokens)
        job.first_token_at = job.first_token_at or time.monotonic()
        if not job.usage.completion_tokens:
            self._force()  # If sampled, a grammar's fixed opening could be tokenized unlike its draft.
        while True:
            new = job.tokens[start:]
            # A mask that appears in mid-step may allow only tokens whose logits are estimates.
            needs_true_logits = bool(new) and self._has_estimates and not job.guide.is_free()
            if self.ended or needs_true_logits or new != draft[: len(new)]:
                # The newest token never counts as accepted: it is the next step's input.
                for index, (token, guess) in enumerate(zip(new[:-1], draft, strict=False)):
                    if token != guess:
                        return index
                return min(len(new) - 1, len(draft))
            self._sample(rows[len(new)])
            self._force()

    def _sample(self, logits: Logits) -> None:
        token = self._choose(logits)
        if self._predictions and self._job.guide.is_free():
            self._predictions.learn(self._job.tokens, int(logits.argmax()))
        wanted = self._job.logprobs
        self._take(SampledToken(token) if wanted is None else _with_logprobs(token, logits, wanted))

    def _choose(self, logits: Logits) -> int:
        guide = self._job.guide
        invited = guide.invited()  # Tokens that the mask leaves out, but that stand if sampled without it.
        if invited is not None:
            free_choice = self.sampler.sample(logits, None)
            if invited[free_choice]:
                return free_choice
        return self.sampler.sample(logits, guide.allowed())

    def _force(self) -> None:
        # A forced token has no logits of its own to report.
        if not self.ended and self._job.logprobs is None:
            for token in self._job.guide.forced()[:_MOST_FORCED]:
                if not self.ended:
                    self._take(SampledToken(token))

    def _take(self, token: SampledToken) -> None:
        job = self._job
        self.sampler.accept(token.id)
        job.tokens.append(token.id)
        job.usage.completion_tokens += 1
        if job.guide.take(token.id):
            self.ended = "stop"
        elif job.usage.completion_tokens >= job.max_tokens:
            self.ended = "length"
        job.emit(token)


def _with_logprobs(token: int, logits: Logits, alternatives: int) -> SampledToken:
    """The model's own probabilities, before any sampling option."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    count = min(alternatives, len(logprobs))
    top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top.sort(key=lambda other: -logprobs[other])
    return SampledToken(
        token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in top)
    )
