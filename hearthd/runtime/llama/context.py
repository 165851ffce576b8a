"""A llama.cpp context, and the batch that feeds it."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime.engine.backend import BatchInput, PictureRows
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.native import captured_log, keeping_gil, start

Vector = NDArray[np.float32]

ABORTED = 2  # A status of `Context.process`.

_clear = keeping_gil(llama_cpp.llama_batch_ext_clear)
_add_token = keeping_gil(llama_cpp.llama_batch_ext_add_token)
_set_position = keeping_gil(llama_cpp.llama_batch_ext_set_pos)
_set_output = keeping_gil(llama_cpp.llama_batch_ext_set_output_logits)
_get_logits = keeping_gil(llama_cpp.llama_get_logits_ith)
_get_state = keeping_gil(llama_cpp.llama_get_embeddings_nextn_ith)
_remove = keeping_gil(llama_cpp.llama_memory_seq_rm)


def _floats(pointer: Any, count: int) -> Vector:
    array = (ctypes.c_float * count).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(array), np.float32)


def _embedding(vector: Vector) -> Any:
    return llama_cpp.llama_embd(vector.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(vector))


class Context:
    """A llama.cpp context and the batch that feeds it."""

    def __init__(self, model: LlamaModel, params: Any, *, adapted: bool = True) -> None:
        self.model = model
        self._errors = start()
        self._errors.clear()
        log = captured_log()
        log.attends_by_sequence = False
        self.pointer: Any = llama_cpp.llama_init_from_model(model.pointer, params)
        # Whether attention skips other sequences' cells. Only the log tells.
        self.attends_by_sequence = log.attends_by_sequence
        if not self.pointer:
            raise HearthError(
                f"llama.cpp could not set up a context of {params.n_ctx} tokens: {'; '.join(self._errors)}. "
                "If memory is short, lower --ctx, --parallel or --gpu-layers.",
                status=500,
            )
        self._batch: Any = llama_cpp.llama_batch_ext_init(self.pointer)
        self._outputs = 0
        self.memory: Any = llama_cpp.llama_get_memory(self.pointer)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model.pointer))
        self.state_size: int = llama_cpp.llama_model_n_embd_out(model.pointer)
        if model.adapter and adapted:
            adapter, scale = model.adapter
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
            scales = (ctypes.c_float * 1)(scale)
            llama_cpp.llama_set_adapters_lora(self.pointer, adapters, 1, scales)

    def fill(self, inputs: Sequence[BatchInput], states: Sequence[Vector] = ()) -> list[range]:
        """Returns, for each input, the rows that will have output. A head needs a state for each row."""
        batch = self._batch
        position = llama_cpp.llama_pos()
        pointer = ctypes.byref(position)
        outputs = []
        _clear(batch)
        for batch_input in inputs:
            row = -1
            if batch_input.picture:
                self._add_embeddings(batch_input.sequence, batch_input.picture)
            else:
                for offset, token in enumerate(batch_input.tokens):
                    row = _add_token(batch, batch_input.sequence, token)
                    if row < 0:
                        raise HearthError(
                            f"llama.cpp refused a token (error {row}).", status=500, code="model_error"
                        )
                    position.value = batch_input.position + offset
                    _set_position(batch, row, pointer)
            outputs.append(range(row + 1 - batch_input.outputs, row + 1))
            for row in outputs[-1]:
                _set_output(batch, row, True)
        self._outputs = sum(map(len, outputs))
        for row, state in enumerate(states):
            llama_cpp.llama_batch_ext_set_embd_state(batch, row, _embedding(state))
        return outputs

    def logits(self, row: int) -> Vector:
        """Valid until the next run."""
        return _floats(_get_logits(self.pointer, row), self.vocab_size)

    def give_states(self, *, every_row: bool) -> None:
        """Make later runs keep hidden states: for every row, or only for the rows with output."""
        llama_cpp.llama_set_embeddings_nextn(self.pointer, True, not every_row)

    def state(self, row: int) -> Vector:
        """The hidden state that a head takes."""
        return _floats(_get_state(self.pointer, row), self.state_size).copy()

    def remove(self, sequence: int, position: int) -> bool:
        """Remove a sequence's cells from `position` on. Returns False if a recurrent state cannot go back."""
        return bool(_remove(self.memory, sequence, position, -1))

    def _add_embeddings(self, sequence: int, rows: PictureRows) -> None:
        for vector, position in zip(rows.embeddings, rows.positions, strict=True):
            row = llama_cpp.llama_batch_ext_add_embd(self._batch, sequence, _embedding(vector))
            if row < 0:
                raise HearthError(
                    f"llama.cpp refused a picture (error {row}).", status=500, code="model_error"
                )
            _set_position(self._batch, row, position.ctypes.data_as(ctypes.POINTER(llama_cpp.llama_pos)))

    def process(self, kind: int, *, tolerate: int = 0, exact: int = 0) -> int:
        """With `exact`, only that many of each row's highest logits need be right."""
        self._errors.clear()
        shortlist = self.model.shortlist
        with shortlist.exact_for(exact, self._outputs) if shortlist else contextlib.nullcontext():
            status: int = llama_cpp.llama_process(self.pointer, kind, self._batch)
        if status not in (0, tolerate):
            cause = "; ".join(self._errors) or f"error {status}"
            raise HearthError(f"llama.cpp could not run the model: {cause}", status=500, code="model_error")
        llama_cpp.llama_synchronize(self.pointer)  # A GPU works on after the call, which would spoil timings.
        return status

    def close(self) -> None:
        if self.pointer:
            llama_cpp.llama_batch_ext_free(self._batch)
            llama_cpp.llama_free(self.pointer)
            self.pointer = None
