"""The real backend: one llama.cpp context. `engine/backend.py` says what each method must do."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp

from hearthd.errors import HearthError
from hearthd.protocol.requests import Sampling
from hearthd.runtime.engine.backend import BatchInput, Logits
from hearthd.runtime.engine.costs import StepCosts
from hearthd.runtime.engine.drafters import WIDEST
from hearthd.runtime.llama import native
from hearthd.runtime.llama.context import ABORTED, Context
from hearthd.runtime.llama.drafters import DraftModel
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.sampler import SamplerChain, Samplers
from hearthd.runtime.llama.tensors import PerLayerEmbeddings
from hearthd.runtime.llama.vocab import Vocab

_WHOLE = 0
_END_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_STOCK_ATTENTION_TILE = 64
_GRACE_SECONDS = 0.25  # For an interrupted step that should be nearly done.
_TIMED_TEXT = "Every morning she walked down to the harbour, and counted its boats."
_STATE_HEADER = 8  # Bytes: a magic number and the sequence.
# llama.cpp aborts if part of a sequence of these architectures is copied, so checkpoints hold all state.
_UNDIVIDED = ("deepseek4", "deepseek41", "glm5-next", "qwen4exp", "kimi-k31")

_share = native.keeping_gil(llama_cpp.llama_memory_seq_cp)


@dataclass(frozen=True)
class ContextConfig:
    context: int
    parallel: int
    batch: int
    threads: int
    kv_type: str = "f16"
    own_attention: bool = False  # Whether hearthd's kernel computes attention.


class Runner:
    def __init__(
        self,
        model: LlamaModel,
        config: ContextConfig,
        *,
        on_cpu: bool,
        allocated: Callable[[], object] = lambda: None,
    ) -> None:
        """`allocated` is called before the model first runs, and may block until the CPU is quiet."""
        self.vocab = Vocab(model)
        self.end_tokens = self.vocab.end_tokens
        self.sequences = config.parallel
        self._scratch = config.parallel  # One more sequence, empty between calls.
        self.context = Context(model, context_params(config))
        self._pointer = self.context.pointer
        self._memory = self.context.memory
        if not self._memory or llama_cpp.llama_model_has_encoder(model.pointer):
            self.context.close()
            raise HearthError(
                f"{model.path.name} is not a chat model. If it makes embeddings, use --embedding-model."
            )
        self.cells: int = llama_cpp.llama_n_ctx(self._pointer)
        self.batch: int = llama_cpp.llama_n_ubatch(self._pointer)
        # The sliding layers get a window for each sequence, but never more cells than the context.
        window: int = llama_cpp.llama_model_n_swa(model.pointer)
        self.window = window if window * config.parallel + self.batch > self.cells else 0
        grids = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)
        self.mrope: bool = llama_cpp.llama_model_rope_type(model.pointer) in grids
        self._undivided = model.metadata("general.architecture") in _UNDIVIDED
        self._checkpoint_flags = _WHOLE if self._undivided else _END_ONLY
        if self._undivided:
            self.window = self.cells
        self._samplers = Samplers(model, self.vocab, config.context)

        # llama.cpp asks a callback after each of a step's thousand operations whether to stop. A Python
        # callback would take the GIL each time, so C's strlen answers instead: true when the flag is not "".
        self._flag = ctypes.create_string_buffer(2)
        self._never = ctypes.create_string_buffer(2)
        self._strlen = ctypes.cast(ctypes.CDLL(None).strlen, llama_cpp.ggml_abort_callback)
        self._watching: object = None
        self._causal = True
        self._interrupt_until = math.inf

        self.drafter: DraftModel | None = None
        self._before_draft: tuple[int, int] | None = None  # The sequence and length that the scratch holds.

        allocated()
        self._no_checkpoint = self.save_checkpoint(self._scratch)
        self._per_layer_embeddings = PerLayerEmbeddings(self.context.model)
        self._probe(self.cells // 2 if self._undivided else window)
        self.can_interrupt = on_cpu and self.can_rewind
        self.can_draft = self.can_rewind or not self._undivided
        self.on_cpu = on_cpu
        self.copies_weights = self.idle_cells_cost = False
        self.costs = StepCosts.measure(self._seconds_for)
        self.narrowest_slice = 1 if config.own_attention else _STOCK_ATTENTION_TILE

    def _probe(self, window: int) -> None:
        """Learn the model's kind from how it behaves, which also warms it up."""
        self.run([BatchInput(0, 0, [0], 1)], 0.0)
        first = self._size(0, self._checkpoint_flags)
        self.run([BatchInput(0, 1, [0], 1)], 0.0)
        per_token = self._size(0, self._checkpoint_flags) - first
        self.needs_checkpoints = first > len(self._no_checkpoint)
        # If a full state ends with the checkpoint's body, that part can be left out of saved spans.
        self._separable = self._save(0, _WHOLE).endswith(self.save_checkpoint(0)[_STATE_HEADER:])
        self.checkpoint_bytes = first + per_token * min(window, self.cells)
        self.can_rewind: bool = self.context.remove(0, 1)
        self.cut(0, 0)

    def _seconds_for(self, rows: int) -> float:
        # Equal tokens would share a MoE's experts, and nonsense would lengthen the shortlist.
        tokens = self.vocab.tokenize(_TIMED_TEXT, special=False, framed=True)[:rows]
        started = time.perf_counter()
        self.run([BatchInput(0, 0, tokens, rows, exact=Sampling().top_k)], 0.0)
        seconds = time.perf_counter() - started
        self.cut(0, 0)
        return seconds

    def run(self, inputs: Sequence[BatchInput], interruptible_for: float) -> list[list[Logits]] | None:
        rows = self.context.fill(inputs)
        if inputs[0].drafted and not self.can_rewind:
            # This copies nothing: the step reads the shared state, and writes a new one.
            _share(self._memory, inputs[0].sequence, self._scratch, -1, -1)
            self._before_draft = inputs[0].sequence, inputs[0].position
        flag = self._flag if interruptible_for else self._never
        if flag is not self._watching:
            llama_cpp.llama_set_abort_callback(
                self._pointer, self._strlen, ctypes.cast(flag, ctypes.c_void_p)
            )
            self._watching = flag
        causal = not inputs[0].picture or inputs[0].picture.causal
        if causal != self._causal:
            llama_cpp.llama_set_causal_attn(self._pointer, causal)
            self._causal = causal
        self._interrupt_until = time.monotonic() + interruptible_for
        try:
            status = self.context.process(
                llama_cpp.LLAMA_PROCESS_TYPE_DECODE, tolerate=ABORTED, exact=_exact_for_all(inputs)
            )
        finally:
            self._interrupt_until = math.inf
        self._per_layer_embeddings.were_read(sum(len(batch_input.tokens) for batch_input in inputs))
        if status == ABORTED:
            return None
        if self.drafter:
            self.drafter.ran(inputs)
        return [[self.context.logits(row) for row in input_rows] for input_rows in rows]

    def prepare_a_piece(self) -> bool:
        shortlists = (self.context.model.shortlist, self.drafter.shortlist if self.drafter else None)
        return any(shortlist.make_a_piece() for shortlist in shortlists if shortlist)

    def interrupt(self) -> None:
        until = self._interrupt_until

        def abort_if_still_running() -> None:
            if self._interrupt_until == until:
                self._flag.value = b"!"

        if time.monotonic() < until:
            self._flag.value = b"!"
        elif self._watching is self._flag:  # The step's length was an estimate, which can be a second short.
            threading.Timer(_GRACE_SECONDS, abort_if_still_running).start()

    def forget_interrupt(self) -> None:
        self._flag.value = b""

    def sampler(self, options: Sampling, prompt: Sequence[int]) -> SamplerChain:
        return self._samplers.new(options, prompt)

    def copy(self, source: int, target: int, length: int) -> None:
        if self._undivided and length <= llama_cpp.llama_memory_seq_pos_max(self._memory, source):
            self.cut(target, 0)  # The checkpoint that follows a partial copy holds everything.
            return
        _share(self._memory, source, self._scratch, 0, -1 if self._undivided else length)
        checkpoint = self.save_checkpoint(self._scratch) if self.needs_checkpoints else None
        self.cut(target, 0)
        self._move_scratch(target)
        # llama.cpp never recycles a sliding window's cells while two sequences share them, and the window's
        # own small pool would fill. Loading the checkpoint gives the target cells of its own.
        if checkpoint and not self.load_checkpoint(target, checkpoint):
            raise RuntimeError("llama.cpp refused a checkpoint that it had just saved")

    def cut(self, sequence: int, length: int) -> None:
        if self.drafter and not length:
            self.drafter.forget(sequence)
        if before := self._before_draft:
            self._before_draft = None
            if before == (sequence, length):
                self.context.remove(sequence, 0)
                self._move_scratch(sequence)
            self.cut(self._scratch, 0)
        if self._undivided and length > llama_cpp.llama_memory_seq_pos_max(self._memory, sequence):
            return
        if not self.context.remove(sequence, length):
            raise RuntimeError(f"llama.cpp could not cut a sequence to {length} tokens")

    def save_span(self, sequence: int, start: int, end: int) -> bytearray:
        if self._undivided:
            return bytearray(1)
        _share(self._memory, sequence, self._scratch, start, end)
        if self.needs_checkpoints:
            # A recurrent state comes along whatever the range, and may be many times the span's size.
            # Loading an empty checkpoint drops it before anything is read.
            self.load_checkpoint(self._scratch, self._no_checkpoint)
        state = self._save(self._scratch, _WHOLE)
        if self.needs_checkpoints and self._separable:  # That leaves a window's cells, so they are cut off.
            body = self._size(self._scratch, _END_ONLY) - _STATE_HEADER
            state[len(state) - body :] = self._no_checkpoint[_STATE_HEADER:]
        self.cut(self._scratch, 0)
        return state

    def load_span(self, sequence: int, data: bytearray) -> bool:
        if self._undivided:
            return True
        # Loading replaces a sequence, so the span is loaded beside it and then joined on.
        if loaded := self._load(self._scratch, data, _WHOLE):
            self._move_scratch(sequence)
        self.cut(self._scratch, 0)
        return loaded

    def save_checkpoint(self, sequence: int) -> bytearray:
        return self._save(sequence, self._checkpoint_flags)

    def load_checkpoint(self, sequence: int, data: bytearray) -> bool:
        return self._load(sequence, data, self._checkpoint_flags)

    def close(self) -> None:
        self._samplers.close()
        if self.drafter:
            self.drafter.close()
        self.context.close()

    def _move_scratch(self, target: int) -> None:
        _share(self._memory, self._scratch, target, -1, -1)
        self.cut(self._scratch, 0)

    def _size(self, sequence: int, flags: int) -> int:
        size: int = llama_cpp.llama_state_seq_get_size_ext(self._pointer, sequence, flags)
        return size

    def _save(self, sequence: int, flags: int) -> bytearray:
        size = self._size(sequence, flags)
        state = bytearray(size)
        written = llama_cpp.llama_state_seq_get_data_ext(self._pointer, _bytes(state), size, sequence, flags)
        if written != size:
            raise RuntimeError("llama.cpp could not save a sequence")
        return state

    def _load(self, sequence: int, state: bytearray, flags: int) -> bool:
        size = len(state)
        read: int = llama_cpp.llama_state_seq_set_data_ext(
            self._pointer, _bytes(state), size, sequence, flags
        )
        return read > 0


def _exact_for_all(inputs: Sequence[BatchInput]) -> int:
    wanted = [batch_input.exact for batch_input in inputs if batch_input.outputs]
    return max(wanted, default=0) if all(wanted) else 0


def _bytes(state: bytearray) -> Any:
    # Not an array type: ctypes would keep one for every size that it has seen.
    return ctypes.byref(ctypes.c_uint8.from_buffer(state))


def context_params(config: ContextConfig) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = config.context
    # One physical batch per step, so that a failed or interrupted step is undone whole.
    params.n_batch = params.n_ubatch = config.batch
    params.n_seq_max = config.parallel + 1
    params.n_outputs_max = config.parallel + WIDEST
    params.n_threads = params.n_threads_batch = config.threads
    params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{config.kv_type.upper()}")
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO  # On wherever the device has it.
    params.kv_unified = True
    params.swa_full = False
    return params
