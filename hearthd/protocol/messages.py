"""The conversation between the web process and a model's process.

The web process sends Load and gets Planned. When there is memory it sends Proceed, and gets Loading until it
gets a ModelInfo. A HearthError may come in place of either answer. Then each Call gets one Result, and
may first get any number of Updates. Several messages may travel together, as a list.
"""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from hearthd.errors import HearthError
from hearthd.protocol.plans import Memory, MemoryLimits, Plan
from hearthd.protocol.requests import GenerationRequest
from settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class ModelFile:
    name: str
    path: Path  # The first shard.
    size: int  # Of all shards.
    fingerprint: str  # Changes whenever the weights could have.
    kind: str = "chat"  # A name in models/kinds.py.
    projector: Path | None = None  # A projector that was found beside the weights.
    head: Path | None = None  # A draft head that was found beside the weights.
    weights_id: str = ""  # An embedding model's. Unlike the fingerprint, it survives a move or a copy.


@dataclass(frozen=True)
class ProcessSpec:
    """All that decides what a model's process is. Names that agree on it share one."""

    file: ModelFile
    settings: Settings
    least_context: int = 0  # What another name for these weights asked for, if `settings.ctx` is None.
    key: str = ""  # It stays the same across restarts, and names the folder of the prompt cache.
    # How long the process stays. These can change without a new process.
    keep_loaded: bool = field(default=False, compare=False)
    idle_seconds: float = field(default=math.inf, compare=False)
    essential: bool = field(default=False, compare=False)  # After a failure, it is started again unasked.
    auxiliary: bool = field(default=False, compare=False)  # Other models leave memory for it, if they can.

    @property
    def planning_order(self) -> tuple[bool, bool]:
        """A sort key that puts first the models that others are planned around."""
        return not self.keep_loaded, not self.auxiliary

    @property
    def projector(self) -> Path | None:
        if not self.settings.picture_tokens:
            return None
        return self.settings.projector or self.file.projector

    @property
    def may_offload(self) -> bool:
        named = {name.lower() for name in self.settings.device}
        cpu_only = bool(named) and named <= {"none", "cpu"}
        return self.settings.gpu_layers != 0 and not cpu_only

    def same_process(self, other: ProcessSpec) -> bool:
        """The file is left out: the alias that names it may change, and its contents are watched."""
        return replace(other, file=self.file) == self and other.projector == self.projector


@dataclass(frozen=True)
class Load:
    spec: ProcessSpec
    limits: MemoryLimits
    earlier_plan: Plan | None  # Kept if it still fits, because clients have been told its context.
    cache_folder: Path
    stats_descriptor: int
    cpu_descriptor: int  # The file of the CPU lock.


@dataclass(frozen=True)
class Inspect:
    """In place of Load: send the ModelInfo and exit, without allocating the model."""

    spec: ProcessSpec
    limits: MemoryLimits


@dataclass(frozen=True)
class Planned:
    plan: Plan
    device_limits: Memory  # Only a model's process can ask a GPU how much it has.


@dataclass(frozen=True)
class CacheBudget:
    """A model's share of the prompt cache, in bytes. It is sent again whenever it changes."""

    ram: int
    disk: int


@dataclass(frozen=True)
class Proceed:
    cache: CacheBudget


@dataclass(frozen=True)
class Loading:
    stage: str
    fraction: float | None = None
    size: int = 0  # The bytes that the stage has to get through, if it counts them.


@dataclass(frozen=True)
class ModelInfo:
    file: ModelFile
    metadata: dict[str, Any]  # Without the tokenizer's.
    quantization: str
    plan: Plan
    kernels: str = ""
    dimensions: int = 0  # Of an embedding model's vectors.
    template: str = ""
    thinks: bool = False  # Its template has tags for reasoning.
    has_thinking_switch: bool = False
    always_thinks: bool = False
    sees: bool = False
    projector_problem: str = ""  # Why it cannot see, if it has a projector.
    fills_in: bool = False  # Whether it has fill-in-the-middle tokens.


@dataclass(frozen=True)
class Aborting:
    """The reason that llama.cpp gave just before it aborted the process."""

    cause: str


class Operation(Generic[T]):
    """Work whose result is a T."""

    # Such a call may queue for long, so it is overdue only if the model makes no progress.
    runs_model: ClassVar[bool] = False


@dataclass(frozen=True)
class Prepared:
    prompt_tokens: int
    dropped_messages: int
    dropped_tokens: int
    max_tokens: int = 0  # Of each answer, within the context and the server's cap.


@dataclass(frozen=True)
class Prepare(Operation[Prepared]):
    """Validate, render and tokenize a request. The child keeps the prompt until Start or Cancel."""

    request: GenerationRequest
    scope: str


@dataclass(frozen=True)
class Start(Operation[bool]):
    """Run the request that was prepared under this call's id, and stream a ChoiceUpdate for each event.

    The result says whether any choice ran to its end.
    """

    runs_model = True
    person_id: str  # People get equal shares.
    background: bool
    at_once: int  # How many of its choices may run together.


@dataclass(frozen=True)
class CountTokens(Operation[int]):
    request: GenerationRequest
    scope: str


@dataclass(frozen=True)
class Render(Operation[str]):
    """The prompt as text."""

    request: GenerationRequest
    scope: str


@dataclass(frozen=True)
class Forget(Operation[None]):
    """Drop all that is cached in a scope. A person's scope includes the scopes of their chats."""

    runs_model = True
    scope: str


@dataclass(frozen=True)
class Tokenize(Operation[list[int]]):
    text: str
    special: bool  # Read control tokens in the text.
    framed: bool  # Add the model's BOS and EOS.


@dataclass(frozen=True)
class Detokenize(Operation[str]):
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class BatchTexts(Operation[list[list["array[int]"]]]):
    """Tokenize texts for embedding, and group them into batches."""

    texts: list[str]
    truncate: bool
    query: str | None = None  # For a reranker: each text is paired with it.


@dataclass(frozen=True)
class Embed(Operation[list[bytes]]):
    """Each result is a unit vector, or a reranker's score.

    Results come already encoded as JSON, so that the web process needs no numpy.
    """

    runs_model = True
    batch: list[array[int]]
    dimensions: int | None
    base64: bool
    background: bool


@dataclass(frozen=True)
class Call:
    id: int
    operation: Operation[Any]


@dataclass(frozen=True)
class Result:
    call: int
    value: Any | HearthError


@dataclass(frozen=True)
class Cancel:
    """Harmless if the call has ended."""

    call: int


@dataclass(frozen=True)
class EndReasoning:
    """Close the call's thought, so that its answer begins. Harmless if there is none."""

    call: int


@dataclass(frozen=True)
class MakeWay:
    """Another model wants the CPU, so cut a long step short."""


@dataclass(frozen=True)
class Stop:
    """End every job, save the prompt cache and exit."""
