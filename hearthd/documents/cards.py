"""Contacts (vCard) and calendars (iCalendar) in words. For the decoder's process.

They are read line by line, so that a line that breaks the standard costs only itself.
"""

import io
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from vobject.base import getLogicalLines, textLineToContentLine

from hearthd.documents.common import HEADING_CHARACTERS, Extras, one_line
from hearthd.protocol.attachments import Page

_ENTRIES = {
    "VCARD": "Contact",
    "VEVENT": "Event",
    "VTODO": "Task",
    "VJOURNAL": "Note",
    "VFREEBUSY": "Free and busy times",
}
_LABELS = {
    "ADR": "Address",
    "BDAY": "Birthday",
    "DTEND": "Ends",
    "DTSTART": "Starts",
    "EXDATE": "Except on",
    "FN": "Name",
    "N": "Full name",
    "ORG": "Organization",
    "RDATE": "Also on",
    "RECURRENCE-ID": "In place of the one on",
    "RRULE": "Repeats",
    "TEL": "Phone",
    "TRIGGER": "Reminder",
    "X-ABLABEL": "Label of the above",
    "X-WR-CALNAME": "Calendar",
}
_BOOKKEEPING = re.compile(
    "VERSION|PRODID|UID|REV|DTSTAMP|CREATED|LAST-MODIFIED|SEQUENCE|CALSCALE|TRANSP|CLASS|ACTION|X-ABUID"
    "|X-(MICROSOFT|MS|MOZ|APPLE|LIC)-.*"
)
_UNITS = {"W": "week", "D": "day", "H": "hour", "M": "minute", "S": "second"}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_RULE_WORDS = {
    "FREQ": "",
    "WKST": "with weeks from",
    "INTERVAL": "at intervals of",
    "COUNT": "times in all:",
    "BYDAY": "on",
    "BYMONTH": "in month",
    "BYMONTHDAY": "on day",
}
_MOMENT = re.compile(r"(?<!\d)(\d{8})(?:T(\d\d)(\d\d)\d\d(Z?))?(?!\d)")
_TIMED = re.compile("DT.*|.*DATE|DUE|COMPLETED|RECURRENCE-ID|BDAY|ANNIVERSARY|FREEBUSY|TRIGGER|DURATION")


def pages_of(text: str, extras: Extras) -> Iterator[Page]:
    """A page for each entry, so that no passage mixes two people or two events."""
    lines: list[str] = []
    heading = ""
    in_time_zone = False
    for line in _content_lines(text, extras):
        component = str(line.value).strip().upper() if line.name in ("BEGIN", "END") else ""
        if component == "VTIMEZONE":
            in_time_zone = line.name == "BEGIN"
        elif component in _ENTRIES and line.name == "BEGIN":
            yield from _page(lines, heading)
            lines = [_ENTRIES[component]]
            heading = ""
        elif component or in_time_zone or _BOOKKEEPING.fullmatch(line.name):
            continue
        elif _is_binary(line):
            extras.unread["picture" if line.name in ("PHOTO", "LOGO") else "embedded file"] += 1
        elif value := _value(line, extras):
            lines.append(f"{_label(line)}: {value}")
            if line.name == "FN" or (line.name in ("SUMMARY", "N") and not heading):
                heading = one_line(value)[:HEADING_CHARACTERS]
    yield from _page(lines, heading)


def _page(lines: list[str], heading: str) -> Iterator[Page]:
    if lines:
        yield Page("\n".join(lines) + "\n\n", heading=heading)


def _content_lines(text: str, extras: Extras) -> Iterator[Any]:
    for logical, _ in getLogicalLines(io.StringIO(text.lstrip("\ufeff"), newline=None), allowQP=True):
        try:
            yield textLineToContentLine(logical)
        except Exception:
            extras.unread["damaged line"] += 1


def _parameters(line: Any, *names: str) -> list[str]:
    """vCard 2.1 writes a parameter's value without its name."""
    return [*line.singletonparams, *(value for name in names for value in line.params.get(name, []))]


def _is_binary(line: Any) -> bool:
    encodings = {value.upper() for value in _parameters(line, "ENCODING")}
    return bool(encodings & {"B", "BASE64"}) or line.value.startswith("data:")


def _label(line: Any) -> str:
    label: str = _LABELS.get(line.name) or line.name.removeprefix("X-").replace("-", " ").capitalize()
    kinds = [kind.lower() for kind in _parameters(line, "TYPE", "PARTSTAT")]
    telling = [kind for kind in kinds if kind not in ("internet", "voice", "pref")]
    return f"{label} ({', '.join(telling)})" if telling else label


def _value(line: Any, extras: Extras) -> str:
    if line.name == "RRULE":
        return ", ".join(_rule_part(part) for part in line.value.split(";") if part)
    if _TIMED.fullmatch(line.name):
        return _time(line)
    if line.name == "X-ALT-DESC":
        from hearthd.documents import html

        return html.to_markdown(_unescaped(line.value), extras)
    if line.name in ("N", "ADR", "ORG"):
        parts = [_unescaped(part) for part in re.split(r"(?<!\\);", line.value) if part.strip()]
        return ", ".join(parts)
    value = re.sub(r"(?i)^(mailto|tel):|_\$!<|>!\$_", "", _unescaped(line.value))
    return " ".join([*line.params.get("CN", []), value, *line.params.get("LABEL", [])]).strip()


def _unescaped(value: str) -> str:
    return re.sub(r"\\([nN,;:\\])", lambda escape: "\n" if escape[1] in "nN" else escape[1], value)


def _time(line: Any) -> str:
    value: str = line.value.strip()
    if re.match(r"[-+]?P", value):
        spans = [f"{count} {_UNITS[unit]}(s)" for count, unit in re.findall(r"(\d+)([WDHMS])", value)]
        return " ".join(spans) + (" before" if value.startswith("-") else "")
    # An event of whole days is stored as ending on the day after its last.
    days_late = 1 if line.name == "DTEND" and "T" not in value else 0
    moments = _MOMENT.sub(lambda moment: _moment(moment, days_late), value)
    return " ".join([moments, *line.params.get("TZID", [])])


def _moment(moment: re.Match[str], days_late: int = 0) -> str:
    date, hour, minute, is_utc = moment.groups()
    try:
        day = datetime.strptime(date, "%Y%m%d") - timedelta(days_late)
    except (ValueError, OverflowError):
        return moment[0]
    clock = f" {hour}:{minute}" if hour else ""
    return f"{day:%A} {day.day} {day:%B %Y}{clock}{' UTC' if is_utc else ''}"


def _rule_part(part: str) -> str:
    key, _, value = part.upper().partition("=")
    value = _MOMENT.sub(_moment, value) if key == "UNTIL" else value.lower()
    if key in ("BYDAY", "WKST"):
        for weekday in _WEEKDAYS:
            value = re.sub(rf"(?<![A-Za-z]){weekday[:2].lower()}\b", weekday, value)
        value = re.sub(r"-1(?=[A-Z])", "the last ", value)
        value = re.sub(r"\+?(-?\d+)([A-Z]\w+)", r"\2 number \1", value)
    return f"{_RULE_WORDS.get(key, key.lower())} {value}".strip()
