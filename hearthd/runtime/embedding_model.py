"""An embedding model or a reranker in its process. It shares the CPU between operations."""

import base64
import queue
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from hearthd.errors import HearthError
from hearthd.protocol.messages import BatchTexts, Call, Cancel, Embed, ModelInfo, Result, Stop
from hearthd.runtime.llama import embedder, native
from hearthd.runtime.llama.embedder import Embedder
from hearthd.runtime.loader import Link, LlamaLoader
from hearthd.runtime.prompt.pairs import PairBuilder

_CHARACTERS_A_TOKEN = 32  # Far more than text ever has. What lies past this is never tokenized.
_STOP, _FOREGROUND, _BACKGROUND = range(3)


class EmbeddingModel:
    def __init__(self, model: native.Model, link: Link, info: ModelInfo) -> None:
        self.info = info
        ranks = info.file.kind == "rerank"
        self._embedder = Embedder(model, info.plan.context, info.plan.threads, ranks=ranks)
        self._pairs = PairBuilder(model, self._embedder.vocab, info.plan.context) if ranks else None
        self._cpu, self._stats, self._send = link.cpu, link.stats, link.send
        self._queue: queue.PriorityQueue[tuple[int, int, Embed | None]] = queue.PriorityQueue()
        self._wanted: set[int] = set()  # The calls in the queue that have not been cancelled.

    def receive(self, message: Any) -> Callable[[], object] | None:
        match message:
            case Call(_, BatchTexts() as texts):
                return lambda: list(self._embedder.batches(self._inputs(texts)))
            case Call(call_id, Embed() as embed):
                self._wanted.add(call_id)
                self._queue.put((_BACKGROUND if embed.background else _FOREGROUND, call_id, embed))
            case Cancel(call_id):
                self._wanted.discard(call_id)
            case Stop():
                self._queue.put((_STOP, 0, None))
        return None

    def serve(self) -> None:
        while True:
            priority, call_id, embed = work = self._queue.get()
            if embed is None:
                return
            result: list[bytes] | HearthError | None
            try:
                result = self._embed(embed, call_id, priority) if call_id in self._wanted else None
            except HearthError as error:
                result = error
            if result is None and call_id in self._wanted:
                self._queue.put(work)
            else:
                self._wanted.discard(call_id)
                self._send(Result(call_id, result))

    def _embed(self, embed: Embed, call_id: int, priority: int) -> list[bytes] | None:
        """None if it was cancelled, or more urgent work came. One long input can pause between operations."""

        def between_operations() -> bool:
            self._stats.record_progress()
            self._cpu.take()
            with self._queue.mutex:
                overtaken = bool(self._queue.queue) and self._queue.queue[0][0] < priority
            return overtaken or call_id not in self._wanted

        with self._cpu:
            rows = self._embedder.embed(embed.batch, between_operations)
        if rows is None:
            return None
        rows = rows[:, : embed.dimensions]
        if not self._pairs:
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
        if embed.base64:
            return [b'"%b"' % base64.b64encode(row.astype("<f4").tobytes()) for row in rows]
        # Half the digits that Python's floats would print.
        return [orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY) for row in rows]

    def _inputs(self, asked: BatchTexts) -> "list[array[int]]":
        if not self._pairs:
            return self._tokenize(asked.texts, asked.truncate)
        longest = self._embedder.limit * _CHARACTERS_A_TOKEN
        return self._pairs.pairs(
            (asked.query or "")[:longest], [text[:longest] for text in asked.texts], asked.truncate
        )

    def _tokenize(self, texts: Sequence[str], truncate: bool) -> "list[array[int]]":
        vocab, limit = self._embedder.vocab, self._embedder.limit
        longest = limit * _CHARACTERS_A_TOKEN
        inputs = []
        for index, text in enumerate(texts):
            tokens = vocab.tokenize(text[:longest], special=False, framed=True)
            if not tokens:
                raise HearthError(f"Input {index} is empty. Send some text.", param="input")
            if not truncate and (len(tokens) > limit or len(text) > longest):
                size = f"{len(text)} characters" if len(text) > longest else f"{len(tokens)} tokens"
                raise HearthError(
                    f"This model's maximum context length is {limit} tokens. However, input {index} has "
                    f'{size}. Split it, or send "truncate": true to embed only its start.',
                    code="context_length_exceeded",
                    param="input",
                )
            kept = tokens if len(tokens) <= limit else tokens[: limit - len(vocab.closing)] + vocab.closing
            inputs.append(array("i", kept))  # Far smaller than a list, while it waits its turn.
        return inputs


class EmbeddingLoader(LlamaLoader[EmbeddingModel]):
    longest_default = embedder.LONGEST_INPUT
    can_stretch = False

    def parallel(self, model: native.Model) -> int:
        return 1

    def context_params(self, model: native.Model, context: int) -> Any:
        return embedder.context_params(context, self.placement.threads, ranks=self.file.kind == "rerank")

    def describe(self, model: native.Model) -> ModelInfo:
        return replace(self.common_info(), dimensions=embedder.dimensions(model))

    def start(self, model: native.Model, link: Link) -> EmbeddingModel:
        return EmbeddingModel(model, link, self.describe(model))
