"""How each family of models marks its reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from hearthd.protocol.requests import Effort


@dataclass(frozen=True)
class ReasoningTags:
    opener: str
    closer: str
    gap: str = ""  # What templates put between the closer and the answer.
    anywhere: bool = False  # The tags are never quoted, so they count in the middle of an answer too.


HARMONY = ReasoningTags("<|channel|>analysis<|message|>", "<|end|>")

BLOCKS = (
    HARMONY,
    ReasoningTags("<|channel>thought", "<channel|>", anywhere=True),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<mm:think>", "</mm:think>"),
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningTags("<think>", "</think>", gap="\n\n"),
)

EFFORTS: tuple[str, ...] = tuple(effort for effort in get_args(Effort) if effort != "none")
# Stands in for `reasoning_effort` where the template does not read it. Higher efforts have no budget.
EFFORT_BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096}


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    for tags in BLOCKS:
        if tags.opener in template or (tags is not HARMONY and tags.closer in template):
            return tags
    return None


def nearest_effort(wanted: str, accepted: Sequence[str]) -> str:
    """The higher level wins a tie. An unknown word may be one that the template knows, so it is kept."""
    if wanted not in EFFORTS:
        return wanted
    rank = EFFORTS.index
    return min(accepted, key=lambda level: (abs(rank(level) - rank(wanted)), -rank(level)), default=wanted)
