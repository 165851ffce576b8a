"""The one request type that every dialect translates into. Ranges are checked here, as they go on to C."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hearthd.protocol.attachments import PLACEHOLDER, Attachment

Probability = Annotated[float, Field(ge=0, le=1)]
# -1 means the whole context.
Window = Annotated[int, Field(ge=-1, lt=2**31)]

Stage = Literal["top_n_sigma", "top_k", "top_a", "tfs", "typ_p", "top_p", "min_p", "xtc", "temperature"]
Penalty = Literal["penalties", "dry"]  # These always come before the stages.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# A bias this low bans a token. It is finite so that a grammar can still force the token.
BAN = -1e9


class Sampling(BaseModel):
    """Options that a request leaves unset take the model file's recommendation, then these defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: float = Field(0.8, ge=0, le=100)
    top_k: int = Field(40, ge=-1, lt=2**31)  # 0 and -1 turn it off.
    top_p: Probability = 0.95
    min_p: Probability = 0.05
    typical_p: Probability = 1.0
    top_a: float = Field(0.0, ge=0, le=100)
    tfs: Probability = 1.0
    top_n_sigma: float = Field(0.0, le=100)  # 0 and below turn it off, as for adaptive_target.
    adaptive_target: float = Field(0.0, le=1)
    adaptive_decay: float = Field(0.9, ge=0, le=0.99)
    dynatemp_range: float = Field(0.0, le=100)
    dynatemp_exponent: float = Field(1.0, ge=0, le=100)
    smoothing_factor: float = Field(0.0, le=100)
    smoothing_curve: float = Field(1.0, ge=0, le=100)
    repeat_penalty: float = Field(1.0, ge=0.01, le=100)
    repeat_last_n: Window = 64
    presence_penalty: float = Field(0.0, ge=-100, le=100)
    frequency_penalty: float = Field(0.0, ge=-100, le=100)
    dry_multiplier: float = Field(0.0, ge=0, le=100)
    dry_base: float = Field(1.75, ge=0, le=100)
    dry_allowed_length: int = Field(2, ge=0, lt=2**31)
    dry_penalty_last_n: Window = -1
    dry_sequence_breakers: tuple[Annotated[str, Field(min_length=1, max_length=40)], ...] = Field(
        ("\n", ":", '"', "*"), max_length=64
    )
    xtc_probability: Probability = 0.0
    xtc_threshold: Probability = 0.1
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: float = Field(5.0, ge=0, le=100)
    mirostat_eta: Probability = 0.1
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)  # None and -1 pick one at random.
    logit_bias: dict[int, Annotated[float, Field(ge=BAN, le=-BAN)]] = Field(default_factory=dict)
    ignore_eos: bool = False  # Bans every token that ends a turn.
    stages: tuple[Stage, ...] = ()  # Their order. Those that are left out follow, in the usual one.
    skipped_stages: tuple[Stage | Penalty, ...] = ()
    min_keep: int = Field(1, ge=0, lt=2**31)  # The fewest tokens that typ_p, top_p, min_p and xtc leave.


Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str  # May be empty: Ollama's clients match results to calls by order.
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    attachments: tuple[Attachment, ...] = ()  # One for each PLACEHOLDER in the content.


def message_of(role: Role, parts: Sequence[str | Attachment], **fields: Any) -> Message:
    """Parts go on lines of their own, but a picture needs no line break."""
    text = ""
    needs_break = False
    for part in parts:
        is_picture = isinstance(part, Attachment) and part.is_picture
        if needs_break and not is_picture:
            text += "\n"
        text += part if isinstance(part, str) else PLACEHOLDER
        needs_break = not is_picture
    attachments = tuple(part for part in parts if isinstance(part, Attachment))
    return Message(role, text, attachments=attachments, **fields)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True)
class GenerationRequest:
    """A conversation (`messages`) or, when `prompt` is not None, raw text or token ids to continue."""

    messages: tuple[Message, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    memory: str = ""  # Goes before a raw prompt and is kept when that is trimmed.
    suffix: str = ""  # Text after a raw prompt: the model fills in the middle.
    files: tuple[tuple[str, str], ...] | None = None  # Other files' names and texts, to fill in with.
    attachments: tuple[Attachment, ...] = ()  # A raw prompt's: one for each PLACEHOLDER in `memory`.
    trim: bool = False  # Drop the oldest turns, or a raw prompt's start, instead of refusing an overflow.
    max_context: int | None = None  # A client's own, smaller, context length.
    read_ahead: bool = False  # The last message is still being typed: cache the prompt so far, and stop.

    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # With 0 the prompt is read, and nothing is written.
    n: int = 1
    stop: tuple[str, ...] = ()
    banned: tuple[str, ...] = ()  # Strings that the answer may not contain.
    logprobs: int | None = None  # How many alternatives to report with each token.

    schema: dict[str, Any] | None = None  # JSON mode is {"type": "object"}.
    grammar: str | None = None  # GBNF

    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # The one tool that must be called.
    parallel_tool_calls: bool = True

    thinking: bool | None = None  # None leaves it to the template.
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    default_effort: Effort | None = None  # The model's own option, for a request that names no effort.
    template_time: datetime | None = None  # The local time that the template sees. None means the present.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
