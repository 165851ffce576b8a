"""Sampling options. Their ranges are checked here, once, because the values go on to C."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]
# -1 means the whole context.
Window = Annotated[int, Field(ge=-1, lt=2**31)]

# A bias this low bans a token. It is finite so that a grammar can still force the token.
BAN = -1e9


class Sampling(BaseModel):
    """Options that a request leaves unset take the model file's recommendation, then these defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: float = Field(0.8, ge=0, le=100)
    top_k: int = Field(40, ge=-1, lt=2**31)  # 0 and -1 turn it off.
    top_p: Share = 0.95
    min_p: Share = 0.05
    typical_p: Share = 1.0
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
    xtc_probability: Share = 0.0
    xtc_threshold: Share = 0.1
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: float = Field(5.0, ge=0, le=100)
    mirostat_eta: Share = 0.1
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)  # None and -1 pick one at random.
    logit_bias: dict[int, Annotated[float, Field(ge=BAN, le=-BAN)]] = Field(default_factory=dict)
    ignore_eos: bool = False  # Bans every token that ends a turn.
