"""An embedding model or a reranker in its process. It shares the CPU between operations."""

import base64
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from hearthd.errors import HearthError
from hearthd.protocol.messages import BatchTexts, Call, Embed, ModelInfo
from hearthd.runtime.call_queue import CallQueue
from hearthd.runtime.llama import embedder
from hearthd.runtime.llama.embedder import Embedder
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.loader import Link, LlamaLoader

_CHARACTERS_A_TOKEN = 32  # Far more than text ever has. What lies past this is never tokenized.


class PairBuilder:
    """Joins a query and a document in the way that a reranker was trained on."""

    def __init__(self, model: LlamaModel, vocab: Vocab, limit: int) -> None:
        self._vocab = vocab
        self._limit = limit
        self._offset = int(model.metadata("bert.second_segment_offset") or 0)  # See the importer.
        self._frame = vocab.opening, vocab.closing + embedder.separator(model), vocab.closing
        if template := model.metadata("tokenizer.chat_template.rerank"):
            before, _, rest = template.partition("{query}")
            between, _, after = rest.partition("{document}")
            opening, middle, closing = (
                vocab.tokenize(text, special=True) for text in (before, between, after)
            )
            self._frame = opening, middle, closing

    def pairs(self, query: str, documents: list[str], truncate: bool) -> "list[array[int]]":
        """Where a pair is too long, its longer text is cut, as sentence-transformers does."""
        opening, middle, closing = self._frame
        budget = self._limit - sum(map(len, self._frame))
        query_tokens = self._vocab.tokenize(query, special=False)
        pairs = []
        for index, document in enumerate(documents):
            document_tokens = self._vocab.tokenize(document, special=False)
            if len(query_tokens) + len(document_tokens) > budget and not truncate:
                message = f"The query and document {index} are over {self._limit} tokens. Shorten them."
                raise HearthError(message, code="context_length_exceeded", param="documents")
            first = query_tokens[: max(budget - len(document_tokens), budget // 2)]
            second = [token + self._offset for token in document_tokens[: budget - len(first)] + closing]
            pairs.append(array("i", opening + first + middle + second))
        return pairs


class EmbeddingModel:
    def __init__(self, model: LlamaModel, link: Link, info: ModelInfo) -> None:
        self.info = info
        ranks = info.file.kind == "rerank"
        self._embedder = Embedder(model, info.plan.context, info.plan.threads, ranks=ranks)
        self._pairs = PairBuilder(model, self._embedder.vocab, info.plan.context) if ranks else None
        self._cpu = link.cpu
        self._stats = link.stats
        self._calls = CallQueue(self._embed, link.send)

    def receive(self, message: Any) -> Callable[[], object] | None:
        match message:
            case Call(_, BatchTexts() as texts):
                return lambda: list(self._embedder.batches(self._inputs(texts)))
            case Call(call_id, Embed() as embed):
                self._calls.put(call_id, embed, urgent=not embed.background)
            case _:
                self._calls.receive(message)
        return None

    def serve(self) -> None:
        self._calls.serve()

    def _embed(self, embed: Embed, give_up: Callable[[], bool]) -> list[bytes] | None:
        """Embed a batch, pausing between operations so that a long input cannot keep the CPU."""

        def between_operations() -> bool:
            self._stats.record_progress()
            self._cpu.take()
            return give_up()

        with self._cpu:
            rows = self._embedder.embed(embed.batch, between_operations)
        if rows is None:
            return None
        rows = rows[:, : embed.dimensions]
        if not self._pairs:
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
        if embed.base64:
            return [b'"%b"' % base64.b64encode(row.astype("<f4").tobytes()) for row in rows]
        # orjson prints a float32 in half the digits that a Python float would take.
        return [orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY) for row in rows]

    def _inputs(self, asked: BatchTexts) -> "list[array[int]]":
        if not self._pairs:
            return self._tokenize(asked.texts, asked.truncate)
        longest = self._embedder.limit * _CHARACTERS_A_TOKEN
        return self._pairs.pairs(
            (asked.query or "")[:longest], [text[:longest] for text in asked.texts], asked.truncate
        )

    def _tokenize(self, texts: Sequence[str], truncate: bool) -> "list[array[int]]":
        vocab = self._embedder.vocab
        limit = self._embedder.limit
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

    def parallel(self, model: LlamaModel) -> int:
        return 1

    def context_params(self, model: LlamaModel, context: int) -> Any:
        return embedder.context_params(context, self.placement.threads, ranks=self.file.kind == "rerank")

    def describe(self, model: LlamaModel) -> ModelInfo:
        return replace(self.common_info(), dimensions=embedder.dimensions(model))

    def start(self, model: LlamaModel, link: Link) -> EmbeddingModel:
        return EmbeddingModel(model, link, self.describe(model))
