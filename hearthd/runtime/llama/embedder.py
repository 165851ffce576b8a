"""Runs an embedding model, or a reranker, whose vector is its one score."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama.context import ABORTED, Context
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.vocab import Vocab

LONGEST_INPUT = 8192
_BATCH_TOKENS = 512
_BATCH_INPUTS = 32

Tokens = Sequence[int]


def context_params(limit: int, threads: int, *, ranks: bool) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = max(limit, _BATCH_TOKENS)
    params.n_seq_max = _BATCH_INPUTS
    params.n_threads = params.n_threads_batch = threads
    if ranks:
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    params.embeddings = params.kv_unified = True
    return params


def dimensions(model: LlamaModel) -> int:
    count: int = llama_cpp.llama_model_n_embd_out(model.pointer)
    return count


def separator(model: LlamaModel) -> list[int]:
    """The tokens between a query's closing token and the document. XLM-RoBERTa wants a second separator."""
    vocab = llama_cpp.llama_model_get_vocab(model.pointer)
    adds_both = llama_cpp.llama_vocab_get_add_eos(vocab) and llama_cpp.llama_vocab_get_add_sep(vocab)
    if adds_both and model.metadata("tokenizer.ggml.model") != "bert":
        return [llama_cpp.llama_vocab_sep(vocab)]
    return []


class Embedder:
    def __init__(self, model: LlamaModel, limit: int, threads: int, *, ranks: bool = False) -> None:
        self.vocab = Vocab(model)
        self.limit = limit
        self.dimensions = 1 if ranks else dimensions(model)
        self._context = Context(model, context_params(limit, threads, ranks=ranks))
        pooling = llama_cpp.llama_pooling_type(self._context.pointer)
        if pooling == llama_cpp.LLAMA_POOLING_TYPE_NONE:
            raise HearthError(
                f"{model.path.name} is not an embedding model: it does not say how to "
                "pool its output. Try sentence-transformers/all-MiniLM-L6-v2."
            )

    @staticmethod
    def batches(inputs: Sequence[Tokens]) -> Iterator[list[Tokens]]:
        batch: list[Tokens] = []
        for tokens in inputs:
            if batch and (len(batch) == _BATCH_INPUTS or sum(map(len, batch)) + len(tokens) > _BATCH_TOKENS):
                yield batch
                batch = []
            batch.append(tokens)
        if batch:
            yield batch

    def embed(self, batch: Sequence[Tokens], should_abort: Callable[[], bool]) -> NDArray[np.float32] | None:
        """One row, not yet normalised, for each input of 1 to `limit` tokens. None if aborted.

        On a CPU, `should_abort` is called after each operation, and the model waits for it.
        """
        pointer = self._context.pointer
        if memory := llama_cpp.llama_get_memory(pointer):
            llama_cpp.llama_memory_clear(memory, False)
        self._context.fill(
            [BatchInput(number, 0, tokens, len(tokens)) for number, tokens in enumerate(batch)]
        )
        callback = llama_cpp.ggml_abort_callback(lambda _: should_abort())
        llama_cpp.llama_set_abort_callback(pointer, callback, ctypes.c_void_p())
        if self._context.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE, tolerate=ABORTED):
            return None
        vectors = np.empty((len(batch), self.dimensions), np.float32)
        for number, vector in enumerate(vectors):
            ctypes.memmove(
                vector.ctypes.data, llama_cpp.llama_get_embeddings_seq(pointer, number), vector.nbytes
            )
        return vectors
