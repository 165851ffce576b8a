"""The one request type that every dialect translates into."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hearthd.engine.sampling import Sampling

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


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True)
class Ask:
    """A conversation (`messages`) or, when `prompt` is not None, raw text or token ids to continue."""

    messages: tuple[Message, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    memory: str = ""  # Goes before a raw prompt and is kept when that is trimmed.
    suffix: str = ""  # Text after a raw prompt: the model fills in the middle.
    trim: bool = False  # Drop the oldest turns, or a raw prompt's start, instead of refusing an overflow.
    max_context: int | None = None  # A client's own, smaller, context length.

    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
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
    template_kwargs: dict[str, Any] = field(default_factory=dict)
