"""Turns a step's logits into a job's next tokens."""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hearthd.protocol.updates import FinishReason
from hearthd.runtime.engine.backend import Logits, Sampler
from hearthd.runtime.engine.drafts import Drafter, Step
from hearthd.runtime.engine.guessers import Chat, Guesser, Lookup
from hearthd.runtime.engine.job import Job, SampledToken

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_MOST_FORCED = 32  # Tokens in one step, so that a long literal cannot fill the batch.


class Decoder:
    """It is kept across preemption, so that the sampler's state and seed carry on."""

    def __init__(self, job: Job, sampler: Sampler) -> None:
        self._job = job
        self.sampler = sampler
        self._drafter = Drafter()
        self._lookup = Lookup()
        self.ended: FinishReason | None = None

    def draft(self, chat: Chat, step: Step, guesser: Guesser | None) -> array[int]:
        job = self._job
        limit = max(0, min(step.limit, job.max_tokens - job.usage.completion_tokens - 1))
        likely = job.guide.likely()
        if likely or not (limit and job.usage.completion_tokens):
            return array("i", (likely or ())[:limit])
        guessers = [self._lookup, guesser] if guesser else [self._lookup]
        chat = replace(chat, extracting=likely is not None)
        return self._drafter.propose(guessers, chat, replace(step, limit=limit))

    def advance(self, rows: Sequence[Logits], draft: array[int]) -> int:
        """Sample for as long as the draft proves right. Returns how many of its tokens stand."""
        job = self._job
        start = len(job.tokens)
        job.first_token_at = job.first_token_at or time.monotonic()
        if not job.usage.completion_tokens:
            self._force()  # If sampled, a grammar's fixed opening could be tokenized unlike its draft.
        while True:
            new = job.tokens[start:]
            if self.ended or new != draft[: len(new)]:
                # The newest token never counts as accepted: it is the next step's input.
                pairs = zip(new[:-1], draft, strict=False)
                return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(new) - 1, len(draft)))
            self._sample(rows[len(new)])
            self._force()

    def _sample(self, logits: Logits) -> None:
        token = self._choose(logits)
        wanted = self._job.logprobs
        self._take(SampledToken(token) if wanted is None else _with_logprobs(token, logits, wanted))

    def _choose(self, logits: Logits) -> int:
        guide = self._job.guide
        invited = guide.invited()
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
