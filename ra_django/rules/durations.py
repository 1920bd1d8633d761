"""Parsing, formatting and describing lengths of time, in whole seconds."""

import re
from math import ceil

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ra_django.rules.normalization import normalize_text, strip_quotes

MINUTE = 60
HOUR = 3600
DAY = 86400
MAX_DURATION = 366 * DAY
# The period that denotes a calendar month. It is longer than any month, so that no entry expires
# before the month's counter is replaced.
CALENDAR_MONTH = 32 * DAY + 1
MAX_PENALTY_STEPS = 8

_SECONDS_BY_UNIT = {
    unit: seconds
    for seconds, units in {
        1: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w week weeks",
    }.items()
    for unit in units.split()
}
_AMOUNT_AND_UNIT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([a-z]+) ?", re.ASCII)
# Some tools write a month as M. A number of them above 12 can only be minutes.
_AMBIGUOUS_UNIT = re.compile(r"(?:/ *|(?<![\w.])(?:[1-9]|1[0-2]) *)M\b")


def reject_ambiguous_unit(text: str) -> None:
    """Call it when a rule is saved. A stored M is read as minutes."""
    if _AMBIGUOUS_UNIT.search(text):
        raise ValidationError(
            _("“M” could be a minute or a month. Write m for a minute, or /month or 30d.")
        )


def normalize_case_and_spaces(text: str) -> str:
    return " ".join(strip_quotes(normalize_text(text)).lower().split())


def parse_time_unit(unit: str) -> int:
    """Return the number of seconds in a unit such as `m` or `hours`."""
    if unit not in _SECONDS_BY_UNIT:
        raise ValidationError(
            _("“%(unit)s” is not a unit here. Use s, m, h or d. For a month, write 30d or /month."),
            params={"unit": unit},
        )
    return _SECONDS_BY_UNIT[unit]


def parse_duration(text: str) -> int:
    """Return the seconds in `30m`, `1h30m` or `1.5 hours`. A bare number is ambiguous."""
    normalized = normalize_case_and_spaces(text)
    terms = _AMOUNT_AND_UNIT.findall(normalized)
    seconds = sum(float(amount) * parse_time_unit(unit) for amount, unit in terms)
    unparsed_text = _AMOUNT_AND_UNIT.sub("", normalized)
    if unparsed_text or not 1 <= seconds <= MAX_DURATION:
        raise ValidationError(
            _("“%(text)s” is not a duration from 1s to 366d. Write it like 90s, 30m or 1h30m."),
            params={"text": text},
        )
    return round(seconds)


def parse_penalty(text: str) -> tuple[int, ...]:
    """Return the seconds of each step in a `penalty` field, such as `15m, 1h, 1d`."""
    normalized = strip_quotes(normalize_text(text)).lower()
    parts = re.split(r"[,;\n]|\bthen\b|(?<=[a-z]) +(?=\d)", normalized)
    steps = tuple(parse_duration(part.strip()) for part in parts if part.strip())
    if len(steps) > MAX_PENALTY_STEPS or list(steps) != sorted(steps):
        raise ValidationError(
            _("Give up to %(most)d durations, shortest first, such as 15m, 1h, 1d."),
            params={"most": MAX_PENALTY_STEPS},
        )
    return steps


def normalize_penalty(text: str) -> str:
    reject_ambiguous_unit(text)
    return ", ".join(map(format_duration, parse_penalty(text)))


def convert_to_largest_unit(seconds: int) -> tuple[int, str]:
    """Return the amount and the largest unit that divides `seconds`: 7200 gives (2, "h")."""
    unit = next(unit for unit in "dhms" if seconds % _SECONDS_BY_UNIT[unit] == 0)
    return seconds // _SECONDS_BY_UNIT[unit], unit


def format_duration(seconds: int) -> str:
    amount, unit = convert_to_largest_unit(seconds)
    return f"{amount}{unit}"


def describe_duration(seconds: int) -> str:
    """Return translated text, such as "2 hours"."""
    if seconds == CALENDAR_MONTH:
        return _("1 calendar month")
    amount, unit = convert_to_largest_unit(seconds)
    templates = {
        "s": ngettext("%d second", "%d seconds", amount),
        "m": ngettext("%d minute", "%d minutes", amount),
        "h": ngettext("%d hour", "%d hours", amount),
        "d": ngettext("%d day", "%d days", amount),
    }
    return templates[unit] % amount


def describe_approximate_duration(seconds: float) -> str:
    """Like `describe_duration`, rounded up to the largest unit that fits at least twice."""
    unit_seconds = next((unit for unit in (DAY, HOUR, MINUTE) if seconds >= 2 * unit), 1)
    return describe_duration(max(1, ceil(seconds / unit_seconds)) * unit_seconds)
