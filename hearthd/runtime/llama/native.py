"""Loads llama.cpp and owns the memory of its models and contexts."""

import contextlib
import ctypes
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime.engine.backend import BatchInput, PictureRows

log = logging.getLogger("hearthd.llama")

VERSION: str = llama_cpp.__version__

Vector = NDArray[np.float32]

ABORTED = 2  # A status of `Context.process`.
_LOG_WARNING, _LOG_ERROR = 3, 4  # ggml_log_level
_MOST_WARNINGS = 20
_OMP_PAUSE_SOFT = 1
# Warnings that sound models cause, or that hearthd gives in its own words.
# The first three are what it says when a cancel cuts a step short.
_ROUTINE = re.compile(
    r"failed with error 1$|compute status: 1$|removing memory module entries|"
    r"n_ctx_train|control-looking|special_eo|full-size SWA|rounding|non-consecutive|default pooling"
)


def keeping_gil(function: Any) -> Any:
    """The same C function, called without releasing the GIL.

    Taking the GIL back from a busy thread costs milliseconds, which would dwarf a call that takes
    nanoseconds and is made for every token.
    """
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address is not None
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes)(address)


class _Log(logging.Handler):
    """Logs llama.cpp's warnings, once each, and the rest at debug level. It keeps the last errors for ours.

    llama.cpp keeps its callbacks for the life of the process. This is attached to the logger to live as long.
    """

    def __init__(self) -> None:
        super().__init__()
        self.errors: deque[str] = deque(maxlen=3)
        self.callback = llama_cpp.llama_log_callback(self._write)
        self.abort_callback: object = None
        self.quiet = self.attends_by_sequence = False
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Records go on to the root logger's handlers."""

    def _write(self, level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace").strip()
        if level == _LOG_ERROR:
            self.errors.append(line)
        self.attends_by_sequence |= line.endswith("over K/V rows enabled")
        if self.quiet:
            return
        warns = level in (_LOG_WARNING, _LOG_ERROR) and not _ROUTINE.search(line)
        if warns and line not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(line)
            log.warning("llama.cpp: %s", line)
        elif len(line) > 1:
            log.debug("%s", line)


def start() -> deque[str]:
    """Start the library if need be. Returns its latest error lines, which it keeps up to date."""
    return _capture().errors


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For trials, whose log would come again in the real load, or would not apply to it."""
    capture = _capture()
    capture.quiet = True
    try:
        yield
    finally:
        capture.quiet = False


def log_callback() -> Any:
    return _capture().callback


def _capture() -> _Log:
    for handler in log.handlers:
        if isinstance(handler, _Log):
            return handler
    capture = _Log()
    log.addHandler(capture)
    llama_cpp.llama_log_set(capture.callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return capture


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A ggml function. The Python package has no bindings for these, but libllama links to them."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def on_abort(report: Callable[[str], None]) -> None:
    """`report` gets the cause when llama.cpp is about to end the process."""

    def aborting(message: bytes) -> None:
        cause = message.decode(errors="replace").strip()
        report("a worker was lost. Start it again" if "Remote RPC server" in cause else cause)

    capture = _capture()
    capture.abort_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(aborting)
    ggml("ggml_set_abort_callback", ctypes.c_void_p, ctypes.c_void_p)(capture.abort_callback)


def end_idle_threads() -> None:
    """OpenMP's threads spin for up to 20 ms after a step, on cores that another model may need.

    The next step starts new ones. A build without OpenMP keeps no threads between steps.
    """
    if pause := getattr(llama_cpp.llama_cpp._lib, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def library_version() -> str:
    return f"{VERSION} {llama_cpp.llama_version().decode()}"


def build_features() -> list[str]:
    """The instruction sets and options that llama.cpp was compiled with."""
    return re.findall(r"(\w+) = 1\b", llama_cpp.llama_print_system_info().decode())


class OutputShortlist(Protocol):
    """What steps need of shortlist.py, which builds on this module."""

    def exact_for(self, best: int, outputs: int) -> contextlib.AbstractContextManager[None]: ...

    def make_a_piece(self) -> bool: ...


class Model:
    """A loaded GGUF file. `progress` gets the fraction that is done."""

    def __init__(self, path: Path, params: Any, progress: Callable[[float], None] = lambda _: None) -> None:
        errors = start()
        errors.clear()

        def go_on(done: float, _: object) -> bool:
            progress(done)
            return True

        callback = llama_cpp.llama_progress_callback(go_on)
        params.progress_callback = callback
        pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            cause = errors[0] if errors else "no reason was given"
            raise HearthError(f"llama.cpp could not load {path}: {cause}", status=500, code="bad_model")
        self.path = path
        self.pointer: Any = pointer
        self.adapter: tuple[Any, float] | None = None  # llama.cpp frees it with the model.
        self.shortlist: OutputShortlist | None = None

    @property
    def is_recurrent(self) -> bool:
        """In some of its layers."""
        return bool(
            llama_cpp.llama_model_is_recurrent(self.pointer) or llama_cpp.llama_model_is_hybrid(self.pointer)
        )

    @property
    def has_state_per_sequence(self) -> bool:
        """Such a model pays memory for each sequence, used or not."""
        return self.is_recurrent or bool(llama_cpp.llama_model_n_swa(self.pointer))

    def load_adapter(self, path: Path, scale: float) -> None:
        """Contexts that are made after this apply it."""
        errors = start()
        errors.clear()
        if not (adapter := llama_cpp.llama_adapter_lora_init(self.pointer, os.fsencode(path))):
            cause = "; ".join(errors)
            raise HearthError(f"Cannot use the adapter {path}: {cause}. It must be made for this model.")
        self.adapter = adapter, scale

    def tensor(self, name: str) -> int | None:
        """Its address. llama_model::get_tensor has no C form."""
        get_tensor = ggml(
            "_ZNK11llama_model10get_tensorEPKc", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p
        )
        address: int | None = get_tensor(self.pointer, name.encode())
        return address

    def tensor_bytes(self, name: str) -> int:
        """0 if it has no such tensor."""
        tensor = self.tensor(name)
        return int(ggml("ggml_nbytes", ctypes.c_size_t, ctypes.c_void_p)(tensor)) if tensor else 0

    def metadata(self, key: str) -> str | None:
        size = llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def close(self) -> None:
        if self.pointer:
            llama_cpp.llama_model_free(self.pointer)
            self.pointer = None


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

    def __init__(self, model: Model, params: Any, *, adapted: bool = True) -> None:
        self.model = model
        self._errors = start()
        self._errors.clear()
        _capture().attends_by_sequence = False
        self.pointer: Any = llama_cpp.llama_init_from_model(model.pointer, params)
        # Whether attention skips other sequences' cells. Only the log tells.
        self.attends_by_sequence = _capture().attends_by_sequence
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
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(model.adapter[0])
            llama_cpp.llama_set_adapters_lora(
                self.pointer, adapters, 1, (ctypes.c_float * 1)(model.adapter[1])
            )

    def fill(self, inputs: Sequence[BatchInput], states: Sequence[Vector] = ()) -> list[range]:
        """Returns, for each input, the rows that will have output. A head needs a state for each row."""
        batch, position = self._batch, llama_cpp.llama_pos()
        pointer = ctypes.byref(position)
        outputs = []
        _clear(batch)
        for batch_input in inputs:
            row = -1
            if batch_input.picture:
                self._add_embeddings(batch_input.sequence, batch_input.picture)
            for offset, token in enumerate(() if batch_input.picture else batch_input.tokens):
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
        """From now on, for rows with output or for all."""
        llama_cpp.llama_set_embeddings_nextn(self.pointer, True, not every_row)

    def state(self, row: int) -> Vector:
        """The hidden state that a head takes."""
        return _floats(_get_state(self.pointer, row), self.state_size).copy()

    def remove(self, sequence: int, position: int) -> bool:
        """From that position on. False if a recurrent state cannot go back."""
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
