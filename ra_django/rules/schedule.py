"""When a maintenance window is active. All timestamps are in seconds since the epoch."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from enum import Enum, auto
from functools import cache
from itertools import count
from math import inf
from zoneinfo import ZoneInfo, available_timezones

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.normalization import normalize_text, split_list_entries, strip_quotes
from ra_django.rules.schema import WindowRow

WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# A refusal looks up both the present and the retry time, so a few results are cached.
_CACHED_LOOKUP_COUNT = 4


@dataclass(frozen=True, slots=True, order=True)
class Interval:
    start: float  # -inf if it has no scheduled start
    end: float  # inf if it has no end


NEVER = Interval(start=inf, end=inf)


class Adjustment(Enum):
    """An operator's change to the current occurrence of a recurring window."""

    EXTENDED = auto()
    ENDED_EARLY = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Recurrence:
    start_time: time
    end_time: time
    weekdays: tuple[int, ...]  # 0 is Monday; empty means every day
    time_zone: ZoneInfo

    def iter_occurrences_from_previous_day(self, timestamp: float) -> Iterator[Interval]:
        """Yield every occurrence, without end, from the day before `timestamp`."""
        zone = self.time_zone
        first_date = datetime.fromtimestamp(timestamp, zone).date() - timedelta(days=1)
        first_start = datetime.combine(first_date, self.start_time)
        duration = (datetime.combine(first_date, self.end_time) - first_start) % timedelta(days=1)
        for day_offset in count():
            local_start = first_start + timedelta(days=day_offset)
            if self.weekdays and local_start.weekday() not in self.weekdays:
                continue
            # When DST ends, fold=0 selects the first of the repeated hours, so it runs once.
            start = local_start.replace(tzinfo=zone).timestamp()
            if datetime.fromtimestamp(start, zone).replace(tzinfo=None) == local_start:
                yield Interval(start, (local_start + duration).replace(tzinfo=zone).timestamp())
            else:
                # DST skipped the start time: 02:30 becomes 03:30, with the same duration.
                yield Interval(start, start + duration.total_seconds())


class Schedule:
    def __init__(self, row: WindowRow, default_time_zone: str) -> None:
        if errors := get_schedule_errors(row):
            raise ValidationError(list(errors.values()))
        self.start = -inf if row.starts_at is None else row.starts_at
        self.estimated_end = inf if row.ends_at is None else row.ends_at
        self.end = inf if row.hold else self.estimated_end
        self.recurrence = _parse_recurrence(row, default_time_zone)
        self.time_zone = self.recurrence.time_zone if self.recurrence else _find_display_zone(row)
        self._bounds = Interval(self.start, self.end)
        # From when an operator ended or extended an occurrence, to its new end.
        self._adjusted = Interval(row.adjusted_at or -inf, row.adjusted_end or -inf)
        self._cached_lookups: list[tuple[float, Interval]] = []

    def iter_intervals(self, timestamp: float) -> Iterator[Interval]:
        """Yield the active intervals that end after `timestamp`, in order."""
        if self.recurrence is None:
            if timestamp < self.end:
                yield self._bounds
            return
        if timestamp < self._adjusted.end:
            yield self._adjusted
        earliest = max(timestamp, self.start)
        for occurrence in self.recurrence.iter_occurrences_from_previous_day(earliest):
            if occurrence.start >= self.end or timestamp >= self.end:
                return
            if occurrence.start > self._adjusted.start and occurrence.end > earliest:
                yield Interval(max(occurrence.start, self.start), min(occurrence.end, self.end))

    def get_next_interval(self, timestamp: float) -> Interval:
        """Return the interval that contains `timestamp`, else the following one, else NEVER."""
        if self.recurrence is None:
            return self._bounds if timestamp < self.end else NEVER
        for looked_up_at, interval in self._cached_lookups:
            if looked_up_at <= timestamp < interval.end:
                return interval
        interval = next(self.iter_intervals(timestamp), NEVER)
        lookups = [*self._cached_lookups, (timestamp, interval)]
        self._cached_lookups = lookups[-_CACHED_LOOKUP_COUNT:]
        return interval

    def get_expected_end(self, timestamp: float, now: float) -> float:
        """Return when the interval that contains `timestamp` is expected to end, as of `now`.

        The result is `timestamp` if no interval contains it, and `inf` if the end is unknown,
        which includes a held window that is past its estimate.
        """
        interval = self.get_next_interval(timestamp)
        if interval.start > timestamp:
            return timestamp
        if interval.end == inf and self.estimated_end > now:
            return max(self.estimated_end, timestamp)
        return interval.end

    def get_adjustment(self, now: float) -> Adjustment | None:
        """Return the operator's change that is in effect at `now`."""
        if self.recurrence is None:
            return None
        if now < self._adjusted.end:
            return Adjustment.EXTENDED
        occurrences = self.recurrence.iter_occurrences_from_previous_day(now)
        unadjusted = next(occurrence for occurrence in occurrences if occurrence.end > now)
        return Adjustment.ENDED_EARLY if unadjusted.start <= self._adjusted.start else None


def _parse_recurrence(row: WindowRow, default_time_zone: str) -> Recurrence | None:
    if not (row.repeat_from and row.repeat_until):
        return None
    has_time_zone = bool(row.time_zone.strip())
    return Recurrence(
        start_time=time.fromisoformat(row.repeat_from),
        end_time=time.fromisoformat(row.repeat_until),
        time_zone=parse_time_zone(row.time_zone) if has_time_zone else ZoneInfo(default_time_zone),
        weekdays=parse_weekdays(row.weekdays),
    )


def _find_display_zone(row: WindowRow) -> ZoneInfo | None:
    """A non-recurring window only displays times in its zone, so an invalid one is ignored."""
    with suppress(ValidationError):
        return parse_time_zone(row.time_zone) if row.time_zone else None
    return None


def parse_weekdays(text: str) -> tuple[int, ...]:
    """Return the sorted weekday numbers, where 0 is Monday. Any unambiguous prefix is a name."""
    weekdays = set()
    for word in re.findall(r"[^\s,;]+", " ".join(split_list_entries(text)).lower()):
        matches = [number for number, name in enumerate(WEEKDAY_NAMES) if name.startswith(word)]
        if len(matches) != 1:
            raise ValidationError(
                _("“%(text)s” is not a weekday. Write them like mon, wed, fri."),
                params={"text": word},
            )
        weekdays.update(matches)
    return tuple(sorted(weekdays))


@cache
def _get_zone_names_by_lowercase() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones())}


def parse_time_zone(text: str) -> ZoneInfo:
    lowercase_name = "_".join(strip_quotes(normalize_text(text)).split()).lower()
    name = _get_zone_names_by_lowercase().get(lowercase_name)
    if name is None:
        raise ValidationError(
            _("“%(text)s” is not a time zone. Write it like Europe/Berlin or UTC."),
            params={"text": text.strip()},
        )
    return ZoneInfo(name)


def get_schedule_errors(row: WindowRow) -> dict[str, str]:
    """Return an error message, by field name, for each inconsistency among the time fields."""
    errors = {}
    if row.starts_at is not None and row.ends_at is not None and row.ends_at <= row.starts_at:
        errors["ends_at"] = _("The end must be after the start. Leave it empty for no end.")
    if row.repeat_from or row.repeat_until or row.weekdays.strip():
        if not (row.repeat_from and row.repeat_until):
            missing_field = "repeat_until" if row.repeat_from else "repeat_from"
            errors[missing_field] = _(
                "A repeating window needs both times, such as 03:00 and 03:30."
            )
        elif row.repeat_from == row.repeat_until:
            errors["repeat_until"] = _("The two times must differ, such as 03:00 and 03:30.")
        if row.hold:
            errors["hold"] = _("A held window never ends by itself, so it cannot repeat.")
    return errors
