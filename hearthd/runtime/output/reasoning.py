"""How each family of models sets its reasoning apart."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    opener: str
    closer: str
    gap: str = ""  # What templates put between the closer and the answer.
    anywhere: bool = False  # The tags are never quoted, so they count in the middle of an answer too.


HARMONY = Block("<|channel|>analysis<|message|>", "<|end|>")

BLOCKS = (
    HARMONY,
    Block("<|channel>thought", "<channel|>", anywhere=True),
    Block("[THINK]", "[/THINK]"),
    Block("<seed:think>", "</seed:think>"),
    Block("<mm:think>", "</mm:think>"),
    Block("<|START_THINKING|>", "<|END_THINKING|>"),
    Block("<think>", "</think>", gap="\n\n"),
)

# Stands in for `reasoning_effort` where the template does not read it. Higher efforts have no budget.
EFFORT_BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096}


def block_of(template: str) -> Block | None:
    for block in BLOCKS:
        if block.opener in template or (block is not HARMONY and block.closer in template):
            return block
    return None
