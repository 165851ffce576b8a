"""A model's weights, as llama.cpp has loaded them."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import llama_cpp

from hearthd.errors import HearthError
from hearthd.runtime.llama.native import ggml, start


class OutputShortlist(Protocol):
    """What steps need of shortlist.py, which builds on this module."""

    def exact_for(self, best: int, outputs: int) -> contextlib.AbstractContextManager[None]: ...

    def make_a_piece(self) -> bool: ...


class LlamaModel:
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
        """Whether any of the model's layers is recurrent."""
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
        adapter = llama_cpp.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            cause = "; ".join(errors)
            raise HearthError(f"Cannot use the adapter {path}: {cause}. It must be made for this model.")
        self.adapter = adapter, scale

    def tensor(self, name: str) -> int | None:
        """The tensor's address, if the model has it. llama_model::get_tensor has no C form."""
        get_tensor = ggml(
            "_ZNK11llama_model10get_tensorEPKc", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p
        )
        address: int | None = get_tensor(self.pointer, name.encode())
        return address

    def tensor_bytes(self, name: str) -> int:
        """The tensor's size, or 0 if the model has no such tensor."""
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
