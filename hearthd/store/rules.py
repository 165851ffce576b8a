"""What the owner may lay down for a person or a key. The commands and the owner's view both set these."""

import re
import time
from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from settings import Many, Size, seconds_in, unless

NOTHING = "none"  # As a person's only model or span of hours, it allows none. An empty list allows all.
_TIME = re.compile(r"(?P<hour>\d{1,2})(?:[:.h](?P<minute>\d\d)?)? ?(?:(?P<half>[ap])\.?m\.?)?")
_BETWEEN = re.compile(r" ?[-–] ?| to ")
_DAY = 24 * 60


def _hours(text: str) -> str:
    """A span of hours as it is stored, like 07:00-20:30."""
    text = text.lower()
    if text == NOTHING:
        return NOTHING
    times = [_TIME.fullmatch(part) for part in _BETWEEN.split(text)]
    start, end = times if len(times) == 2 else (None, None)
    if not start or not end:
        raise ValueError(f"{text[:40]!r} is not like 07:00-20:30 or 7am-8pm")
    if not any(map(_is_of_24_hours, (start, end))) and not (start["half"] and end["half"]):
        raise ValueError(f"{text!r} could be morning or afternoon. Write it like 4pm-7pm or 16:00-19:00")
    minutes = [_minutes(start), _minutes(end)]
    if max(minutes) > _DAY or minutes[0] == minutes[1]:
        raise ValueError(f"{text!r} needs two different times of day, like 07:00-20:30")
    return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in minutes)


def _is_of_24_hours(time_of_day: re.Match[str]) -> bool:
    """Whether it is plainly on the 24-hour clock, as 16, 04 and 11:00 are taken to be."""
    hour = time_of_day["hour"]
    has_four_digits = len(hour) == 2 and time_of_day["minute"]
    return not time_of_day["half"] and bool(int(hour) > 12 or hour.startswith("0") or has_four_digits)


def _minutes(time_of_day: re.Match[str]) -> int:
    hour = int(time_of_day["hour"])
    minute = int(time_of_day["minute"] or 0)
    half = time_of_day["half"]
    if minute > 59 or (half and not 1 <= hour <= 12):
        raise ValueError(f"{time_of_day[0]!r} is no time of day. Write it like 07:00-20:30")
    if half:
        hour = hour % 12 + (12 if half == "p" else 0)
    return 60 * hour + minute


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
