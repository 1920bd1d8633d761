"""Which maintenance windows apply to a client, and which one matters most at a given time."""

from collections.abc import Iterable
from dataclasses import dataclass
from hmac import compare_digest
from math import inf

from ra_django.rules.compiled import MaintenanceRule
from ra_django.rules.durations import HOUR
from ra_django.rules.identity import ClientIdentity


@dataclass(frozen=True, slots=True)
class Occurrence:
    """One interval in which a window is active."""

    window: MaintenanceRule
    start: float  # -inf if it has no scheduled start
    expected_end: float  # inf if it is unknown


def is_exempt(window: MaintenanceRule, identity: ClientIdentity) -> bool:
    """Return whether the bypass cookie or the conditions let `identity` through `window`."""
    if token := window.bypass_token:
        cookie = identity.cookies.get(window.bypass_cookie_name, "")
        if compare_digest(cookie.encode(errors="replace"), token.encode()):
            return True
    return window.has_conditions and bool(
        window.conditions.find_exemption(identity, apply_if_unknown=True)
    )


def filter_possibly_applicable(
    windows: Iterable[MaintenanceRule], identity: ClientIdentity
) -> list[MaintenanceRule]:
    """Drop the windows from which a condition that needs no query exempts `identity`."""
    return [
        window
        for window in windows
        if not window.conditions.find_exemption(identity, allow_queries=False)
    ]


def find_occurrence(window: MaintenanceRule, now: float) -> Occurrence | None:
    """Return the active occurrence of `window`, or else its next one."""
    return _create_occurrence(window, window.schedule.get_next_interval(now).start, now)


def find_current_occurrence(windows: Iterable[MaintenanceRule], now: float) -> Occurrence | None:
    """Return the active occurrence that ends last, preferring one that is not read-only."""
    occurrences = (find_occurrence(window, now) for window in windows if window.is_active(now))
    return min(
        filter(None, occurrences),
        key=lambda occurrence: (occurrence.window.read_only, -occurrence.expected_end),
        default=None,
    )


def find_upcoming_occurrence(windows: Iterable[MaintenanceRule], now: float) -> Occurrence | None:
    """Return the first occurrence that starts after `now`."""
    occurrences = []
    for window in windows:
        starts = (interval.start for interval in window.schedule.iter_intervals(now))
        next_start = next((start for start in starts if start > now), inf)
        occurrences.append(_create_occurrence(window, next_start, now))
    return min(
        filter(None, occurrences),
        key=lambda occurrence: (occurrence.start, occurrence.window.read_only),
        default=None,
    )


def find_occurrence_to_announce(
    windows: Iterable[MaintenanceRule], now: float, *, until: float
) -> Occurrence | None:
    """Return the most important occurrence that starts by `until`, or is active and read-only."""
    occurrences = [
        occurrence
        for occurrence in (find_occurrence(window, now) for window in windows)
        if occurrence and occurrence.start <= until
        if occurrence.start > now or occurrence.window.read_only
    ]
    return min(
        occurrences,
        key=lambda occurrence: (
            not occurrence.window.covers_all_paths,
            max(occurrence.start, now + HOUR),  # all starts within the hour rank equally
            occurrence.window.read_only,
            occurrence.start,
            occurrence.expected_end,
        ),
        default=None,
    )


def _create_occurrence(window: MaintenanceRule, start: float, now: float) -> Occurrence | None:
    if start == inf:
        return None
    expected_end = window.schedule.get_expected_end(max(start, now), now)
    return Occurrence(window, start=start, expected_end=expected_end)
