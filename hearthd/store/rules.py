"""What the owner may lay down for a person or a key. The commands and the owner's view both set these."""

import re
import time
from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from settings import Many, Size, seconds_in, unless

NOTHING = "none"  # As a person's only model or span of hours, it allows none. An empty list allows all.
_SPAN = re.compile(r"(\d{1,2})(?:[:.](\d\d))? ?[-–] ?(\d{1,2})(?:[:.](\d\d))?")


def _hours(text: str) -> str:
    if text.lower() == NOTHING:
        return NOTHING
    span = _SPAN.fullmatch(text)
    if not span:
        raise ValueError(f"{text[:40]!r} is not like 07:00-20:30")
    start_hour, start_minute, end_hour, end_minute = (int(part or 0) for part in span.groups())
    start = f"{start_hour:02}:{start_minute:02}"
    end = f"{end_hour:02}:{end_minute:02}"
    if max(start, end) > "24:00" or max(start_minute, end_minute) > 59 or start == end:
        raise ValueError(f"{text!r} needs two different times of day, like 07:00-20:30")
    return f"{start}-{end}"


def _expiry(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    seconds = seconds_in(value)
    if isinstance(seconds, float):
        return time.time() + seconds
    try:
        return datetime.fromisoformat(value).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{value[:40]!r} is not like 30d, 2030-01-31 or 'never'") from None


Count = Annotated[Annotated[int, Field(ge=1, lt=10**18)] | None, unless("none", "")]


class Limits(BaseModel):
    """A key has these, and so has a person, for all their keys together."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    requests_per_minute: Count = Field(None, description="requests in any minute, or 'none'")
    tokens_per_day: Count = Field(None, description="prompt and answer together, or 'none'")
    max_parallel: Count = Field(None, description="answers at once, or 'none'")


class KeyRules(Limits):
    expires: Annotated[
        Annotated[float, Field(ge=0, le=25e10), BeforeValidator(_expiry)] | None, unless("never", "none", "")
    ] = Field(None, description="a span (12h, 30d), a date (2030-01-31) or 'never'")
    background: bool = Field(False, description="yield to people who are waiting")
    admin: bool = Field(False, description="may use the owner's view, and add and remove models")


class PersonRules(Limits):
    models: Annotated[Many[str], unless("all", then=())] = Field(
        (), description="the only models they may use, with commas, or 'all' or 'none'"
    )
    hours: Annotated[Many[Annotated[str, AfterValidator(_hours)]], unless("all", then=())] = Field(
        (), description="when they may use them, like 07:00-20:30, with commas, or 'all' or 'none'"
    )
    system_prompt: Annotated[str, unless("none", then="")] = Field(
        "", max_length=20_000, description="begins their every chat, or 'none'"
    )
    storage: Annotated[Size | None, unless("none", "")] = Field(
        1 << 30, description="room for their chats and files, like 200M; 'none' is no limit (default: 1G)"
    )
    web_search: bool = Field(True, description="may search the web, if the server has --search-url")

    def within_hours(self, now: datetime) -> bool:
        if not self.hours:
            return True
        clock = f"{now:%H:%M}"
        return any(_is_within(clock, span) for span in self.hours if span != NOTHING)


def _is_within(clock: str, span: str) -> bool:
    start, end = span.split("-")
    if start < end:
        return start <= clock < end
    return clock >= start or clock < end  # The span runs past midnight.
