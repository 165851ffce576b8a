"""Spares a step most of the output matrix, where its sampler can use only the best few tokens.

kernels/shortlist.h does the arithmetic. This module decides which models get a shortlist, keeps the coarse
copy, and audits the results.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np

from hearthd import machine
from hearthd.models.files import digest, stamp
from hearthd.runtime.llama.kernels import coarse_copy
from hearthd.runtime.llama.kernels.plugin import Kernels
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.tensors import Matrix

log = logging.getLogger(__name__)

_MOST_EXACT = 512  # To make more logits exact, the kernel would have to score too many rows.
_MOST_OUTPUTS = 8  # MOST_TOKENS in shortlist.h.
_AUDIT_EVERY = 256  # Steps.
_MOST_SCORED = 0.4  # A share of the rows, summed over a step's outputs. Past it, the whole matrix is quicker.
_SHARE_MEMORY = 8  # Steps.
_FORGETTING = 0.995
_LEAST_ROWS = 32768
_LARGEST_COPY = 0.6  # A share of the matrix's size.
_LEAST_SAVING = 0.02  # A share of the weights that a step reads.
_RESHAPES_LOGITS = ("chameleon", "moshi")  # These change the logits' order after the output product.
_UNUSED_SECONDS = 30 * 86400  # After this long, another model's copy is deleted.


def matrix_worth_copying(model: LlamaModel) -> Matrix | None:
    """The output matrix, if a shortlist can serve it and would pay. A dry load will do."""
    architecture = model.metadata("general.architecture")
    pointer = model.tensor("output.weight") or model.tensor("token_embd.weight")
    if not pointer or model.tensor("output.bias") or architecture in _RESHAPES_LOGITS:
        return None
    matrix = Matrix(pointer)
    if not matrix.is_quantized or matrix.rows < _LEAST_ROWS or matrix.rows % 16 or matrix.columns % 64:
        return None
    if matrix.rows != llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model.pointer)):
        return None  # Rows that are no token could take the places of the best.
    whole = matrix.rows * matrix.row_bytes
    copy = coarse_copy.approximate_bytes(matrix)
    experts = int(model.metadata(f"{architecture}.expert_count") or 1)
    used_experts = int(model.metadata(f"{architecture}.expert_used_count") or 1)
    read = llama_cpp.llama_model_size(model.pointer) * max(1, used_experts) / max(1, experts)
    pays = copy <= _LARGEST_COPY * whole and whole - copy >= _LEAST_SAVING * read
    return matrix if pays else None


def planned_bytes(model: LlamaModel) -> int:
    matrix = matrix_worth_copying(model)
    return coarse_copy.approximate_bytes(matrix) if matrix else 0


def give_shortlist(model: LlamaModel, kernels: Kernels) -> None:
    """Give the model a shortlist, if that would pay and no audit has found a miss on this model."""
    matrix = matrix_worth_copying(model)
    if not matrix or matrix.type not in kernels.formats:
        return
    first_rows = matrix.read(range(16)).tobytes()
    name = digest(coarse_copy.VERSION, kernels.instruction_set, stamp([model.path]), first_rows)
    path = machine.cache_home() / "shortlists" / name
    if _miss_marker(path).exists():
        log.info(
            "%s has no shortlist, since one has missed a token. See %s", model.path.name, _miss_marker(path)
        )
    else:
        model.shortlist = Shortlist(model.path.name, matrix, kernels, path)


def _miss_marker(path: Path) -> Path:
    return path.with_suffix(".missed")


class Shortlist:
    """For the engine thread only. Until its copy is made, and after a miss, steps use the whole matrix."""

    def __init__(self, name: str, matrix: Matrix, kernels: Kernels, path: Path) -> None:
        self._name = name
        self._path = path
        self._copy = coarse_copy.CoarseCopy(matrix, kernels)
        self._rows = matrix.rows
        self._steps = 0
        self._scored_share = 0.0  # The running mean of the share of rows scored for each output.
        self.view = self._copy.view
        self.in_use = self._copy.load(path)
        self._making = iter(()) if self.in_use else self._make()
        kernels.attach(matrix.pointer, self.view)
        with contextlib.suppress(OSError):
            if self.in_use:
                path.touch()

    def make_a_piece(self) -> bool:
        """Returns False when there is nothing left to do."""
        return next(self._making, False)

    @contextlib.contextmanager
    def exact_for(self, best: int, outputs: int) -> Iterator[None]:
        """In a step that runs inside this, each output's `best` highest logits are exact. 0 makes all so."""
        pays = outputs * self._scored_share <= _MOST_SCORED
        if not pays:
            self._scored_share *= _FORGETTING  # So that the shortlist is tried again before long.
        if not (self.in_use and pays and 0 < outputs <= _MOST_OUTPUTS and 0 < best <= _MOST_EXACT):
            yield
            return
        self._steps += 1
        audit = self._steps % _AUDIT_EVERY == 0
        scored_before = self.view.scored
        self.view.exact = best
        self.view.audit = audit
        try:
            yield
        finally:
            self.view.exact = 0
        if self.view.missed:
            self._give_up(best)
        elif not audit:
            share = (self.view.scored - scored_before) / outputs / self._rows
            self._scored_share += (share - self._scored_share) / _SHARE_MEMORY

    def _make(self) -> Iterator[bool]:
        try:
            for _ in self._copy.make():
                yield True
        except (MemoryError, np.linalg.LinAlgError) as error:
            log.warning(
                "%s goes on without a shortlist, which would only make it faster: %r", self._name, error
            )
            return
        self.in_use = True
        try:
            self._copy.save(self._path)
            for other in self._path.parent.iterdir():
                if other != _miss_marker(other) and other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    other.unlink()
        except OSError as error:
            log.warning("The shortlist of %s will be made again at each load: %s", self._name, error)
        log.info("%s has its shortlist", self._name)

    def _give_up(self, best: int) -> None:
        self.in_use = False
        marker = _miss_marker(self._path)
        log.warning(
            "An audit found that the shortlist of %s would have missed one of the %d likeliest tokens. The "
            "model now uses its whole output matrix, which is slower. Delete %s to try again.",
            self._name,
            best,
            marker,
        )
        with contextlib.suppress(OSError):
            marker.touch()
            self._path.unlink()
