"""An answer as a row of blocks, one open at a time: the form of Anthropic's API and of Responses."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Literal

from hearthd.protocol.updates import CallStart, Piece, Reasoning, Text
from hearthd.serving.generation import Delta, Generation, Waiting


@dataclass
class ContentBlock:
    index: int
    kind: Literal["text", "reasoning", "call"]
    call_id: str = ""
    name: str = ""
    text: str = ""  # For a call, its arguments.
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"


@dataclass(frozen=True, slots=True)
class Change:
    what: Literal["open", "grow", "close"]
    block: ContentBlock
    text: str = ""


async def changes(generation: Generation, blocks: list[ContentBlock]) -> AsyncIterator[Waiting | Change]:
    """Fills `blocks` as it goes. Reading it to the end gives the answer that is not streamed."""
    async for update in generation.updates():
        if isinstance(update, Waiting):
            yield update
        elif isinstance(update, Delta):
            for piece in update.pieces:
                for change in _add(blocks, piece):
                    yield change
        elif blocks:
            blocks[-1].status = "incomplete" if update.finish == "length" else "completed"
            yield Change("close", blocks[-1])


def _add(blocks: list[ContentBlock], piece: Piece) -> Iterator[Change]:
    match piece:
        case CallStart():
            yield from _open(blocks, ContentBlock(len(blocks), "call", piece.id, piece.name))
            return
        case Text() if not blocks or blocks[-1].kind != "text":
            yield from _open(blocks, ContentBlock(len(blocks), "text"))
        case Reasoning() if not blocks or blocks[-1].kind != "reasoning":
            yield from _open(blocks, ContentBlock(len(blocks), "reasoning"))
    blocks[-1].text += piece.text
    yield Change("grow", blocks[-1], piece.text)


def _open(blocks: list[ContentBlock], block: ContentBlock) -> Iterator[Change]:
    if blocks:
        blocks[-1].status = "completed"
        yield Change("close", blocks[-1])
    blocks.append(block)
    yield Change("open", block)
