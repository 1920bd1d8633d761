"""Timestamp helpers."""

import time
from datetime import UTC, datetime

from django.conf import settings

# At least a day inside the range of a datetime, so that they are valid in every time zone.
_MIN_TIMESTAMP = -62135424000
_MAX_TIMESTAMP = 253402128000


def to_datetime(timestamp: float) -> datetime:
    """Convert epoch seconds, clamped to a valid range. The result is aware only with USE_TZ."""
    timestamp = min(max(timestamp, _MIN_TIMESTAMP), _MAX_TIMESTAMP)
    return datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None)


def microseconds_now() -> int:
    """Return the time in epoch microseconds. A released migration imports this name."""
    return int(time.time() * 1e6)
