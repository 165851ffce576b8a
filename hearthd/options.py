"""The settings that the model's side needs, as plain values. `settings.py` describes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """None means "whatever suits the model and the machine"."""

    model: str | None
    embedding_model: str | None
    state_dir: Path
    chat_template_file: Path | None
    ctx: int | None
    parallel: int | None
    threads: int | None
    batch: int
    gpu_layers: int | None
    device: Sequence[str]
    tensor_split: Sequence[float]
    rpc: Sequence[str]
    mmap: bool
    mlock: bool
    kv_type: str
    kernels: bool
    queue: int
    max_tokens: int | None
    overflow: str
    drafts: bool
    cache_ram: int | None
    cache_disk: int | None
    idle_unload: float | None

    @property
    def prompt_cache_dir(self) -> Path:
        return self.state_dir / "prompt-cache"
