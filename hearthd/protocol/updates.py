"""What a model reports while it answers. No piece of an answer has empty text."""

from dataclasses import dataclass, field
from typing import Literal

from hearthd.errors import HearthError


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


@dataclass
class StreamedCall:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Choice:
    """An answer so far. It is also the update that says the answer has ended."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[StreamedCall] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None
    reasoning_tokens: int = 0

    def add(self, piece: Piece) -> None:
        match piece:
            case Text():
                self.text += piece.text
            case Reasoning():
                self.reasoning += piece.text
            case CallStart():
                self.calls.append(StreamedCall(piece.id, piece.name))
            case CallArguments():
                self.calls[piece.index].arguments += piece.text


@dataclass(frozen=True, slots=True)
class Queued:
    position: int  # 1 is next.


@dataclass(frozen=True, slots=True)
class PrefillProgress:
    done: int
    total: int


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's bytes may be part of a character."""

    token: bytes
    logprob: float
    alternatives: tuple["Logprob", ...] = ()
    ends_turn: bool = False


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of the prompt, those that were reused.
    prefill_tokens: int = 0  # Of the prompt, those that were computed: fewer after a cancel.
    completion_tokens: int = 0
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    answer_seconds: float = 0.0


FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, slots=True)
class Finished:
    """Every job's last event."""

    reason: FinishReason
    usage: Usage
    error: HearthError | None = None
    stop_string: str | None = None
    called: bool = False  # Whether the answer holds a tool call.
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Update:
    """A part of a call's outcome that comes before its Result. Any kind of model may send these."""

    call: int


@dataclass(frozen=True, slots=True)
class ChoiceUpdate(Update):
    """`event` is None for a token whose logprob was not asked for."""

    index: int
    event: Queued | PrefillProgress | Logprob | Finished | None
    pieces: list[Piece]
    usage: Usage  # So far. It is charged even if the process dies before the end.
