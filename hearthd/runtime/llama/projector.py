"""A vision model's projector, through llama.cpp's mtmd. It turns pictures into tiles of embeddings."""

import ctypes
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.runtime.engine.tiles import Embeddings, Tile, cell_ids
from hearthd.runtime.llama import footprint, native
from hearthd.runtime.llama.devices import GPU, Device
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.picture_reader import Picture

log = logging.getLogger(__name__)

_MEMORY_USAGE = "_Z21mtmd_get_memory_usagePKc19mtmd_context_params"  # It has no C form.
# Operations between two chances to pause.
_CPU_STRIDE = 6
_GPU_STRIDE = 256

_TRIAL_SIZE = 1024, 768


@dataclass(frozen=True)
class ProjectorConfig:
    path: Path
    identity: str  # Changes whenever the projector's embeddings could change.
    tokens: int  # The budget for one picture.
    threads: int
    device: Device | None = None
    size: int = 0  # Bytes of memory. 0 until the projector is measured.
    least_tokens: int = -1  # Small pictures are scaled up to this. -1 leaves it to the projector.


def _params(config: ProjectorConfig) -> Any:
    mtmd.mtmd_log_set(native.log_callback(), ctypes.c_void_p())
    params = mtmd.mtmd_context_params_default()
    params.use_gpu = config.device is not None
    params.device = config.device.pointer if config.device else None
    params.n_threads = config.threads
    params.image_max_tokens = config.tokens
    params.image_min_tokens = config.least_tokens
    params.print_timings = False
    return params


def measure(config: ProjectorConfig) -> tuple[ProjectorConfig, int]:
    """A form of `config` that llama.cpp takes, and the size of its weights and buffer, not yet allocated."""
    errors = native.start()
    # llama.cpp refuses a budget under the projector's own minimum (70 for Gemma 4), and has no call that
    # tells the minimum. Half the budget leaves room for a picture's sides to be rounded up.
    for candidate in (config, replace(config, least_tokens=max(1, config.tokens // 2))):
        errors.clear()
        if size := _memory_of(candidate):
            return candidate, size
    raise HearthError(
        f"llama.cpp cannot load the projector {config.path}: {_last_error()}. Name another with --projector."
    )


def check(model: LlamaModel, config: ProjectorConfig) -> None:
    """Raise if the projector is for another model. llama.cpp can tell only after loading all of it."""
    trial = Projector(model, replace(config, device=None), batch=sys.maxsize)
    with native.quietly():
        trial.try_out()


def _last_error() -> str:
    errors = native.start()
    line = errors[-1].splitlines()[0] if errors else "no reason was given"
    return line.rpartition("error: ")[2].rstrip(".")


def _memory_of(config: ProjectorConfig) -> int:
    usage = ctypes.CFUNCTYPE(footprint.CppMap, ctypes.c_char_p, mtmd.mtmd_context_params)(
        (_MEMORY_USAGE, mtmd._libmtmd)
    )
    with native.quietly():
        return sum(size for _, size in footprint.entries(usage(os.fsencode(config.path), _params(config)), 2))


class Projector:
    """The first picture loads the projector. Any thread may call `segments`, but only one may encode."""

    def __init__(self, model: LlamaModel, config: ProjectorConfig, batch: int) -> None:
        self._model = model
        self._config = config
        self._batch = batch
        self._width = llama_cpp.llama_model_n_embd_inp(model.pointer)
        self._lock = threading.Lock()
        self._context: Any = None
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._at_operation)
        self._operations = itertools.count(1)
        self._go_on: Callable[[], bool] = lambda: True
        self._stopped: BaseException | bool = False
        self._preprocessed: tuple[Picture, Any] | None = None  # For that picture's next tile.

    def segments(self, picture: Picture) -> list[list[int] | Tile]:
        """The tiles, and the tokens that the model expects around them. Nothing is encoded yet."""
        chunks = self._tokenize(picture, None)
        try:
            count = mtmd.mtmd_input_chunks_size(chunks)
            return [
                self._segment(picture, mtmd.mtmd_input_chunks_get(chunks, number), number)
                for number in range(count)
            ]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)

    def try_out(self) -> None:
        """Load the projector, split a picture that has no pixels, and free the projector again."""
        try:
            self.segments(Picture(b"", *_TRIAL_SIZE, rgb=bytes))
        finally:
            mtmd.mtmd_free(self._context)
            self._context = None

    def _loaded(self) -> Any:
        with self._lock:
            if not self._context:
                native.start().clear()
                # Another program may have taken the room since the plan, and llama.cpp would then abort.
                device = self._config.device
                if device and device.kind == GPU and device.free_memory < self._config.size:
                    log.warning("%s has no room left for the projector, so pictures use the CPU", device.name)
                    self._config = replace(self._config, device=None)
                params = _params(self._config)
                params.cb_eval = self._callback
                self._context = mtmd.mtmd_init_from_file(
                    os.fsencode(self._config.path), self._model.pointer, params
                )
                if not self._context:
                    raise self._mismatch(_last_error())
            return self._context

    def _mismatch(self, cause: str) -> HearthError:
        return HearthError(
            f"The projector {self._config.path.name} cannot be used with this model: {cause}. "
            "Name the right one with --projector.",
            status=500,
            code="model_error",
        )

    def _tokenize(self, picture: Picture, rgb: bytes | None) -> Any:
        """Without pixels the chunks have only their shapes, which is quick."""
        context = self._loaded()
        pixels = ctypes.cast(rgb, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
        bitmap = mtmd.mtmd_bitmap_init(picture.width, picture.height, pixels)
        part = ctypes.pointer(mtmd.mtmd_input_part(None, bitmap))
        chunks = mtmd.mtmd_input_chunks_init()
        failed = mtmd.mtmd_tokenize_from_parts(context, chunks, ctypes.pointer(part), 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            mtmd.mtmd_input_chunks_free(chunks)
            size = f"{picture.width} by {picture.height} pixels"
            raise HearthError(
                f"This model cannot take a picture of {size}. Crop it.", code="invalid_attachment"
            )
        return chunks

    def _segment(self, picture: Picture, chunk: Any, number: int) -> list[int] | Tile:
        cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(ctypes.c_size_t()))[:cells]
            if any(token < 0 for token in tokens):
                raise self._mismatch("the model lacks its tokens for pictures")
            return list(tokens)
        whole = mtmd.mtmd_decode_use_non_causal(self._context, chunk)
        if whole and cells > self._batch:  # llama.cpp would abort.
            raise HearthError(
                f"This model reads a picture's {cells} tokens in one step.",
                owner_fix="Raise --batch to that.",
            )
        # Positions are linear in the first cell's position, so two samples give them for any start.
        at_0 = self._positions(chunk, cells, 0)
        at_1 = self._positions(chunk, cells, 1)
        seed = b"%b %b %d" % (self._config.identity.encode(), picture.digest, number)
        ids = cell_ids(seed, cells, mtmd.mtmd_input_chunk_get_n_pos(chunk))
        return Tile(
            ids, whole, partial(self._encode, picture, number), lambda first: at_0 + first * (at_1 - at_0)
        )

    def _positions(self, chunk: Any, cells: int, first: int) -> NDArray[np.int32]:
        if not mtmd.mtmd_decode_use_mrope(self._context):
            return np.arange(first, first + cells, dtype=np.int32).repeat(4).reshape(cells, 4)
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        positions = (mtmd.mtmd_image_tokens_get_decoder_pos(image, first, cell) for cell in range(cells))
        return np.array(
            [(position.t, position.y, position.x, position.z) for position in positions], np.int32
        )

    def _encode(self, picture: Picture, number: int, go_on: Callable[[], bool]) -> Embeddings | None:
        chunk = mtmd.mtmd_input_chunks_get(self._preprocess(picture, go_on), number)
        self._go_on = go_on
        self._stopped = False
        try:
            failed = mtmd.mtmd_encode_chunk(self._context, chunk)
        finally:
            self._go_on = lambda: True
        stopped = self._stopped
        self._stopped = False
        if isinstance(stopped, BaseException):
            raise stopped
        if stopped:
            return None
        if failed:
            raise HearthError("llama.cpp could not encode a picture.", status=500, code="model_error")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy()

    def _preprocess(self, picture: Picture, go_on: Callable[[], bool]) -> Any:
        """Resizing takes long enough to hold answers up, so it has a thread."""
        if not self._preprocessed or self._preprocessed[0] is not picture:
            if self._preprocessed:
                mtmd.mtmd_input_chunks_free(self._preprocessed[1])
                self._preprocessed = None
            with ThreadPoolExecutor(1) as thread:
                work = thread.submit(lambda: self._tokenize(picture, picture.rgb()))
                while not wait([work], 0.005).done:
                    go_on()
            self._preprocessed = picture, work.result()
        return self._preprocessed[1]

    def _at_operation(self, _tensor: object, asking: bool, _data: object) -> bool:
        """llama.cpp asks before each operation whether to call again after it. False then ends the graph."""
        if asking:
            return next(self._operations) % (_GPU_STRIDE if self._config.device else _CPU_STRIDE) == 0
        try:
            self._stopped = self._stopped or not self._go_on()
        except BaseException as error:  # An exception cannot pass through C, so `_encode` raises it.
            self._stopped = error
        return not self._stopped
