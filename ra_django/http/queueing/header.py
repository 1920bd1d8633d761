"""The queue time in a proxy's X-Request-Start header.

The header's age also includes the proxy's clock offset and the time of a slow upload. So the
offset is measured whenever the worker is idle, and no wait is believed to reach back beyond that.
"""

import re
import time
from collections import deque
from dataclasses import dataclass
from math import inf

from django.http import HttpRequest

NGINX_DIRECTIVE = 'proxy_set_header X-Request-Start "t=${msec}";'

# Epoch seconds with an optional fraction, or whole milliseconds, microseconds or nanoseconds.
_REQUEST_START = re.compile(
    r"\s*(?:t=)?(?P<seconds>[0-9]{10})(?P<subseconds>[0-9]{3}|[0-9]{6}|[0-9]{9})?"
    r"(?:\.(?P<decimals>[0-9]{1,9}))?\s*(?:,|$)"
)
_OFFSET_SAMPLE_COUNT = 4
# Shedding everything drains a queue. If it has gone on this long, and the age has changed by less
# than the given share of that time, then the age is a clock offset.
_FUTILE_SHEDDING_SECONDS = 0.1
_MAX_FUTILE_AGE_CHANGE = 0.1


@dataclass(frozen=True, slots=True)
class RequestStart:
    age: float  # by our clock minus the proxy's
    resolution: float  # the true age is less by up to this, which is 1 for whole seconds


def parse_request_start(request: HttpRequest) -> RequestStart | None:
    match = _REQUEST_START.match(request.META.get("HTTP_X_REQUEST_START", ""))
    if not match:
        return None
    fraction = match["subseconds"] or match["decimals"] or ""
    age = time.time() - float(f"{match['seconds']}.{fraction}")
    return RequestStart(age, resolution=10 ** -len(fraction))


@dataclass(frozen=True, slots=True)
class _SheddingStart:
    started_at: float
    age: float


class HeaderQueueTime:
    def __init__(self) -> None:
        self._clock_offsets: deque[float] = deque(maxlen=_OFFSET_SAMPLE_COUNT)
        # A queue serves in order, so no later request can have joined it before this time.
        self._last_arrival_at: float | None = None
        self._shedding_start: _SheddingStart | None = None

    @property
    def has_measured_offset(self) -> bool:
        return bool(self._clock_offsets)

    def record_view_start(self) -> None:
        self._shedding_start = None

    def estimate_queue_time(
        self, header: RequestStart, started_at: float, *, was_idle: bool, has_body: bool
    ) -> float:
        """`header.age` is as of `started_at`."""
        offsets = self._clock_offsets
        if self._is_shedding_futile(header.age, started_at):
            offsets.clear()
            offsets.append(header.age)
        elif (was_idle and not has_body) or header.age < min(offsets, default=-inf):
            offsets.append(header.age)
        queue_time = header.age - header.resolution - max(min(offsets, default=0), 0)
        # A worker's first request may have waited for the site to load, which is not load.
        if was_idle or self._last_arrival_at is None:
            self._last_arrival_at = started_at
        queue_time = max(min(queue_time, started_at - self._last_arrival_at), 0)
        self._last_arrival_at = started_at - queue_time
        return queue_time

    def _is_shedding_futile(self, age: float, started_at: float) -> bool:
        start = self._shedding_start
        if start and started_at - start.started_at < _FUTILE_SHEDDING_SECONDS:
            return False
        self._shedding_start = _SheddingStart(started_at, age)
        if start is None:
            return False
        return abs(age - start.age) < _MAX_FUTILE_AGE_CHANGE * _FUTILE_SHEDDING_SECONDS
