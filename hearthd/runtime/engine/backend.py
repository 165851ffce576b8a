"""What the scheduler needs from a model. `llama/runner.py` is the real one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hearthd.protocol.requests import Sampling
from hearthd.runtime.engine.costs import StepCosts
from hearthd.runtime.engine.drafters import Drafter

Logits = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class PictureRows:
    embeddings: NDArray[np.float32]
    positions: NDArray[np.int32]  # Four for each row.
    causal: bool


@dataclass(frozen=True, slots=True)
class BatchInput:
    """Tokens to append to a sequence. The last `outputs` of them yield logits."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int
    picture: PictureRows | None = None  # Fed in place of the tokens. Such an input is alone in its batch.
    drafted: int = 0  # How many of the tokens are guesses. A `cut` follows the run.
    # How many of each row's highest logits must be exact. The rest may be estimates. 0 means all.
    exact: int = 0


class Sampler(Protocol):
    @property
    def needed(self) -> int:
        """How many of the highest logits can matter in the coming step, if there is no mask. 0 means all."""

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None) -> int: ...

    def accept(self, token: int) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    """A pool of `cells` tokens, shared by `sequences` sequences.

    A sequence's state has two parts. Its *spans* hold something for each token and can be cut anywhere.
    Sliding-window and recurrent layers add a part that describes only the sequence's end: saved, that is
    a *checkpoint*, and a sequence can resume only at a checkpoint.

    Lengths and ranges here are in positions, which after an M-RoPE picture are fewer than the cells.
    """

    cells: int
    sequences: int
    # Each sequence needs cells of its own for this many of its latest tokens, even where it shares them.
    # 0 if there is no sliding window, or if the window's own pool has room for every sequence.
    window: int
    batch: int
    costs: StepCosts
    narrowest_slice: int  # Under this many rows, attention changes to a much slower kernel.
    on_cpu: bool
    copies_weights: bool  # Some weights are in RAM, and are copied to a GPU for each slice of a prompt.
    idle_cells_cost: bool  # Each token attends over the whole pool, as with ROCm and older NVIDIA cards.
    mrope: bool
    end_tokens: frozenset[int]
    needs_checkpoints: bool
    checkpoint_bytes: int  # The size of a checkpoint whose window is full.
    can_rewind: bool  # Whether `cut` can take back tokens of the latest run.
    # Without `can_rewind`, an input with a draft runs alone, and `cut` takes back all of the input or none.
    can_draft: bool
    can_interrupt: bool

    @property
    def drafter(self) -> Drafter | None:
        """A draft model or a head. It guesses only for an answer that is alone."""

    def run(self, inputs: Sequence[BatchInput], interruptible_for: float) -> list[list[Logits]] | None:
        """Rows of logits for each input, valid until the next run. None if interrupted, with nothing fed."""

    def prepare_a_piece(self) -> bool:
        """Do a moment's work that will make later steps faster. Returns False if there is none left."""

    def interrupt(self) -> None:
        """Ask an interruptible run to stop. The one method that other threads may call."""

    def forget_interrupt(self) -> None: ...

    def sampler(self, options: Sampling, prompt: Sequence[int]) -> Sampler: ...

    def copy(self, source: int, target: int, length: int) -> None:
        """Make `target` share the first tokens of `source`. A partial copy also needs a checkpoint."""

    def cut(self, sequence: int, length: int) -> None: ...

    def save_span(self, sequence: int, start: int, end: int) -> bytearray: ...

    def load_span(self, sequence: int, data: bytearray) -> bool: ...

    def save_checkpoint(self, sequence: int) -> bytearray: ...

    def load_checkpoint(self, sequence: int, data: bytearray) -> bool: ...

    def close(self) -> None: ...
