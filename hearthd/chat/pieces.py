"""What an answer's tokens mean, piece by piece. No piece has empty text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the latest call's arguments. Joined, they are a JSON object, whatever the model's syntax."""

    index: int
    text: str


Piece = Text | Reasoning | CallStart | CallArguments
