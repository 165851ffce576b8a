"""The engine's counters. The engine thread writes them; anyone may read."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    waiting: int = 0
    running: int = 0
    pool_tokens: int = 0  # Cells that running jobs hold.
    ram_cache_bytes: int = 0
    disk_cache_bytes: int = 0
    prompt_tokens: int = 0  # Computed, not reused.
    completion_tokens: int = 0
    reused_tokens: dict[str, int] = field(default_factory=lambda: {"pool": 0, "ram": 0, "disk": 0})
    pauses: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    step_seconds: float = 0.0
    model_seconds: float = 0.0  # The part of the steps spent evaluating the model.
