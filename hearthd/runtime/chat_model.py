"""A chat model in its process: turns the web process's calls into jobs, and their events into updates."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hearthd.errors import HearthError, for_the_user
from hearthd.protocol import messages
from hearthd.protocol.messages import Call, ModelInfo, Prepare, Prepared
from hearthd.protocol.requests import GenerationRequest, Message, ToolCall
from hearthd.protocol.scopes import prefix_of
from hearthd.protocol.updates import Choice, ChoiceUpdate, Finished, Logprob
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.engine import Engine
from hearthd.runtime.engine.job import Event, Job, SampledToken
from hearthd.runtime.engine.scheduler import Scheduler
from hearthd.runtime.llama.runner import Runner
from hearthd.runtime.loader import Link
from hearthd.runtime.output.guide import OutputGuide
from hearthd.runtime.preparer import PreparedRequest, RequestPreparer


@dataclass
class _Generation:
    request: GenerationRequest
    scope: str
    prepared: PreparedRequest | None = None
    unfinished: dict[int, Job] = field(default_factory=dict)  # By choice.
    guides: list[OutputGuide] = field(default_factory=list)
    succeeded: bool = False


class ChatModel:
    def __init__(
        self,
        runner: Runner,
        preparer: RequestPreparer,
        cache: PromptCache,
        link: Link,
        info: ModelInfo,
        *,
        drafts: bool,
    ) -> None:
        self.info = info
        self._vocab = runner.vocab
        self._preparer = preparer
        self._engine = Engine(
            lambda wake: Scheduler(runner, cache, link.stats, wake, self._flush, drafts=drafts), link.cpu
        )
        self._send = link.send
        self._generations: dict[int, _Generation] = {}
        self._unsent: list[ChoiceUpdate | messages.Result] = []  # For the engine thread only.

    def serve(self) -> None:
        self._engine.serve()

    def receive(self, message: Any) -> Callable[[], object] | None:
        match message:
            case Call(call_id, Prepare(request, scope)):
                generation = self._generations[call_id] = _Generation(request, scope)
                return lambda: self._prepare(generation)
            case Call(call_id, messages.Forget(scope)):
                self._preparer.reader.forget(prefix_of(scope))
                self._engine.forget(prefix_of(scope), lambda: self._send(messages.Result(call_id, None)))
            case Call(_, messages.CountTokens(request, scope)):
                return lambda: self._preparer.count(request, scope)
            case Call(_, messages.Render(request, scope)):
                return lambda: self._preparer.render(request, scope)
            case Call(_, messages.Tokenize(text, special, framed)):
                return lambda: self._vocab.tokenize(text, special=special, framed=framed)
            case Call(_, messages.Detokenize(tokens)):
                return lambda: self._vocab.detokenize(tokens)
            case Call(call_id, messages.Start() as start):
                self._start(call_id, start)
            case messages.Cancel(call_id):
                if cancelled := self._generations.pop(call_id, None):
                    for job in list(cancelled.unfinished.values()):
                        self._engine.cancel(job)
            case messages.EndReasoning(call_id):
                if thinking := self._generations.get(call_id):
                    for guide in thinking.guides:
                        guide.end_reasoning()
            case messages.CacheBudget():
                self._engine.resize_cache(message)
            case messages.MakeWay():
                self._engine.interrupt()
            case messages.Stop():
                self._engine.stop()
        return None

    def _prepare(self, generation: _Generation) -> Prepared:
        self._vocab.check(generation.request.sampling.logit_bias, "logit_bias")
        prepared = generation.prepared = self._preparer.prepare(generation.request, generation.scope)
        return Prepared(
            len(prepared.tokens), prepared.dropped_messages, prepared.dropped_tokens, prepared.max_tokens
        )

    def _start(self, call_id: int, start: messages.Start) -> None:
        generation = self._generations[call_id]
        jobs = [self._job(generation, call_id, start, index) for index in range(generation.request.n)]
        for earlier, job in zip(jobs, jobs[start.at_once :], strict=False):
            job.after = earlier
        generation.unfinished.update(enumerate(jobs))
        for job in jobs:
            self._engine.submit(job)

    def _job(self, generation: _Generation, call_id: int, start: messages.Start, index: int) -> Job:
        request = generation.request
        prepared = generation.prepared
        assert prepared, "Start follows the result of Prepare"
        guide = prepared.guide()
        answer = Choice(index)
        generation.guides.append(guide)

        def emit(event: Event) -> None:
            if isinstance(event, Finished):
                event = _closed(guide, event)
                generation.succeeded |= event.reason in ("stop", "length")
                del generation.unfinished[index]
            pieces = guide.drain()
            for piece in pieces:
                answer.add(piece)
            # Of several choices, there is no telling which one the conversation will go on from.
            if isinstance(event, Finished) and event.reason == "stop" and request.messages and request.n == 1:
                self._engine.spare_work.add(
                    job.scope, partial(self._history_job, request, job.scope, job.tokens, answer)
                )
            reported = self._logprob(event) if isinstance(event, SampledToken) else event
            if pieces or reported:
                self._unsent.append(ChoiceUpdate(call_id, index, reported, pieces, job.usage))
            if not generation.unfinished:
                self._generations.pop(call_id, None)
                self._unsent.append(messages.Result(call_id, generation.succeeded))

        sampling = request.sampling
        if index and sampling.seed is not None and sampling.seed != -1:
            sampling = sampling.model_copy(update={"seed": abs(sampling.seed) + index})
        job = Job(
            start.person_id,
            prepared.tokens,
            prepared.max_tokens,
            sampling,
            guide,
            emit,
            request.logprobs,
            start.background,
            prepared.tiles,
            generation.scope,
        )
        return job

    def _history_job(
        self, request: GenerationRequest, scope: str, written: Sequence[int], answer: Choice
    ) -> Job | None:
        """A job that prefills the chat as its next request will render it, if that differs from `written`.

        Most templates leave earlier reasoning out, so a follow-up would have to read the whole answer again.
        """
        # Clients send reasoning back within a tool loop, if they ever do.
        reasoning = answer.reasoning if answer.calls else ""
        calls = tuple(ToolCall(call.id, call.name, json.loads(call.arguments)) for call in answer.calls)
        try:
            history = self._preparer.history(
                request, Message("assistant", answer.text, reasoning, calls), scope
            )
        except HearthError:
            return None  # The follow-up will be told what is wrong.
        computed = list(written[:-1])  # An answer's last token is never fed to the model.
        if history.tokens[: len(computed)] == computed:
            return None
        return Job(
            scope,  # As the person too, so that nobody's share is charged for it.
            history.tokens,
            0,
            request.sampling,
            history.guide(),
            lambda _: None,
            background=True,
            tiles=history.tiles,
            spare=True,
        )

    def _flush(self) -> None:
        """All jobs' updates go in one message, so that the web process wakes once."""
        if self._unsent:
            self._send(self._unsent)
            self._unsent = []

    def _logprob(self, token: SampledToken) -> Logprob | None:
        if token.logprob is None:
            return None
        piece = self._vocab.piece
        others = tuple(Logprob(piece(other), logprob) for other, logprob in token.alternatives)
        return Logprob(piece(token.id), token.logprob, others, token.id in self._vocab.end_tokens)


def _closed(guide: OutputGuide, event: Finished) -> Finished:
    """Release the text that the guide held back, and add what it knows of the ending."""
    if event.error:
        return event
    try:
        guide.close()
    except Exception as error:  # The last event must go out whatever happens.
        return Finished("error", event.usage, for_the_user(error))
    return replace(
        event, stop_string=guide.stop_string, called=guide.called, reasoning_tokens=guide.reasoning_tokens
    )
