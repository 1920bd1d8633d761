"""Parses Retry-After values (RFC 9110, section 10.2.3)."""

import re
import time
from datetime import UTC, datetime
from email.utils import parsedate_tz

# Longer numbers are clamped: a float cannot represent them exactly, and no client waits that long.
_MAX_DIGITS = 30
_MAX_DATE_LENGTH = 100
_TWO_DIGIT_YEAR = re.compile(r"\d-[a-z]{3}-\d\d ", re.IGNORECASE)
_LENIENT_SECONDS = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(?:s|secs?|seconds?)?", re.ASCII)


def parse_retry_after(value: object, now: datetime | float | None = None) -> float | None:
    """Return the seconds to wait, or None if `value` is invalid. Never raises.

    A date is measured from `now`: a datetime or epoch seconds, by default the local clock. A date
    in the past gives 0.
    """
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if not isinstance(value, str):
        return None
    text = value.strip(" \t")
    if text.isascii() and text.isdigit():
        digits = text.lstrip("0") or "0"
        return int(digits) if len(digits) <= _MAX_DIGITS else 10**_MAX_DIGITS
    if now is None:
        now = time.time()
    elif isinstance(now, datetime):
        now = now.timestamp()
    retry_at = parse_http_date(text, now)
    return None if retry_at is None else max(0.0, retry_at - now)


def parse_lenient_seconds(value: object) -> float | None:
    """Parse a value that is invalid but unambiguous, such as `45.25`, `120s` or `5, 5`."""
    if not isinstance(value, str):
        return None
    distinct_values = {part.strip() for part in value.split(",")}
    if len(distinct_values) != 1:
        return None
    match = _LENIENT_SECONDS.fullmatch(distinct_values.pop())
    return float(match[1]) if match else None


def parse_http_date(text: str, now: float) -> float | None:
    """Return epoch seconds for an HTTP date in any of its three formats, or None if invalid.

    `now` determines the century of a two-digit year.
    """
    if not text.isascii() or len(text) >= _MAX_DATE_LENGTH:
        return None
    try:
        fields = parsedate_tz(text)
        if fields is None:
            return None
        year, month, day, hour, minute, second, *_, utc_offset = fields
        if not 0 <= second <= 60:
            return None
        if _TWO_DIGIT_YEAR.search(text):
            year = _resolve_century(year, (month, day, hour, minute, second), now)
        # The seconds are added afterwards, because datetime rejects the leap second 60.
        minute_start = datetime(year, month, day, hour, minute, tzinfo=UTC).timestamp()
        return minute_start + second - (utc_offset or 0)
    except ValueError, OverflowError, IndexError:
        return None


def _resolve_century(year: int, month_to_second: tuple[int, ...], now: float) -> int:
    """Return the latest year with these last two digits that is at most 50 years ahead (5.6.7)."""
    today = time.gmtime(now)
    max_year = today.tm_year + 50
    year = max_year - (max_year - year) % 100
    latest = (max_year, today.tm_mon, today.tm_mday, today.tm_hour, today.tm_min, today.tm_sec)
    return year - 100 if (year, *month_to_second) > latest else year
