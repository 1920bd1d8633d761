"""Computes a Retry-After at which no maintenance window refuses the retry."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf
from random import SystemRandom

from ra_django.engine.limit_requests import MIN_WAIT_SECONDS
from ra_django.engine.maintenance import is_exempt
from ra_django.rules.compiled import MaintenanceRule
from ra_django.rules.durations import DAY
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.options import Options
from ra_django.rules.ruleset import MatchedRules

# Recurring windows may adjoin for ever, so the search for their end stops this far ahead.
_MAX_LOOKAHEAD = 31 * DAY
# A window's jitter is at most the wait divided by this.
_MAX_JITTER_DIVISOR = 10
# Keeps a floating-point error from rounding a wait up by a whole second.
_ROUNDING_TOLERANCE = 1e-6

_random = SystemRandom()


@dataclass(slots=True)
class RetryAfter:
    seconds: int
    timestamp: float  # the same time, in seconds since the epoch


@dataclass(slots=True)
class _Downtime:
    """A run of windows that adjoin or overlap."""

    known_end: float
    max_jitter: int = 0  # of the window that ends last
    has_unknown_end: bool = False  # one of the windows has no known end


def compute_retry_after(
    rules: MatchedRules,
    identity: ClientIdentity,
    now: float,
    *,
    min_seconds: float,
    uses_http_date: bool,
) -> RetryAfter:
    """Return a wait of at least `min_seconds`, after which no window refuses `identity`."""
    if rules.retry_windows:
        retry_at = compute_retry_at(
            [window for window in rules.retry_windows if not is_exempt(window, identity)],
            now,
            rules.options,
            min_seconds=min_seconds,
            jitter_fraction=identity.address.jitter_fraction,
            uses_http_date=uses_http_date,
        )
    else:
        retry_at = _compute_rounded_retry_at(now, min_seconds, uses_http_date)
    return RetryAfter(ceil(retry_at - now - _ROUNDING_TOLERANCE) or 1, retry_at)


def compute_retry_at(
    windows: Sequence[MaintenanceRule],
    now: float,
    options: Options,
    *,
    min_seconds: float = 0,
    jitter_fraction: float = 0,
    uses_http_date: bool = False,
) -> float:
    """Return the first time outside `windows` that is at least `min_seconds` after `now`.

    `jitter_fraction`, in [0, 1), selects the client's offset within the window's spread. The
    wait for a window is capped at `options.max_retry_after`.
    """
    max_wait = options.max_retry_after
    earliest = now + min_seconds
    while True:
        downtime = _find_downtime(windows, earliest, now, search_until=now + max_wait)
        wait = downtime.known_end - now
        if downtime.has_unknown_end:
            wait = max(wait, options.default_retry_after)
        wait = max(min(wait, max_wait), min_seconds, MIN_WAIT_SECONDS)
        retry_at = _compute_rounded_retry_at(now, wait, uses_http_date)
        if downtime.has_unknown_end:
            return retry_at
        max_jitter = int(min(downtime.max_jitter, wait / _MAX_JITTER_DIVISOR))
        jitter = int(jitter_fraction * (max_jitter + 1))
        if downtime.known_end > now + max_wait:
            return retry_at + jitter if min_seconds < max_wait else retry_at
        # Neither the jitter nor the rounding may move the retry into the next window.
        for candidate in (retry_at + jitter, retry_at):
            if all(
                window.schedule.get_expected_end(candidate, now) <= candidate for window in windows
            ):
                return candidate
        earliest = retry_at


def find_downtime_end(
    windows: Sequence[MaintenanceRule], now: float, *, later_than: float
) -> float | None:
    """Return when the active `windows` end, if that is known and after `later_than`."""
    search_until = now + _MAX_LOOKAHEAD
    downtime = _find_downtime(windows, now, now, search_until=search_until)
    if downtime.has_unknown_end or not later_than < downtime.known_end <= search_until:
        return None
    return downtime.known_end


def add_jitter(seconds: float) -> float:
    """Return a random wait from `seconds` to `3 * seconds + 4`, so that retries are spread out."""
    return max(_random.uniform(seconds, 3 * seconds + 4), MIN_WAIT_SECONDS)


def _compute_rounded_retry_at(now: float, wait: float, uses_http_date: bool) -> float:
    """An HTTP date is a whole second. The other form is a whole number of seconds from `now`."""
    return ceil(now + wait) if uses_http_date else now + ceil(wait)


def _find_downtime(
    windows: Sequence[MaintenanceRule], start: float, now: float, *, search_until: float
) -> _Downtime:
    """Follow adjoining windows from `start`. If none is active then, `known_end` is `start`."""
    downtime = _Downtime(start)
    while True:
        previous_end = downtime.known_end
        for window in windows:
            end = window.schedule.get_expected_end(previous_end, now)
            if end == inf:
                downtime.has_unknown_end = True
            elif end > downtime.known_end:
                downtime.known_end = end
                downtime.max_jitter = window.max_jitter
        if downtime.known_end == previous_end or downtime.known_end > search_until:
            return downtime
