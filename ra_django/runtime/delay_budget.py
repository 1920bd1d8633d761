"""Bounds the time that a worker spends delaying requests that are early for their retry slot."""

from collections.abc import Callable
from math import inf

from ra_django.stores.sliding_window import MAX_DELAY_SECONDS

# A worker sleeps for at most this fraction of its time, averaged over BURST_SECONDS.
MAX_SLEEP_FRACTION = 1 / 20
BURST_SECONDS = 10
# The latest that a delay may end, in seconds after the request arrived.
MAX_TOTAL_DELAY = MAX_DELAY_SECONDS * 1.25
# A sleep may end slightly early by the store's clock.
CLOCK_MARGIN_SECONDS = 0.001


class DelayBudget:
    """A token bucket of sleep time."""

    def __init__(
        self, clock: Callable[[], float], max_total_delay: float = MAX_TOTAL_DELAY
    ) -> None:
        self._clock = clock
        self._max_total_delay = max_total_delay
        self._refilled_at = -inf

    def reserve_delay(self, delay_seconds: float, request_started_at: float) -> float | None:
        """Return the time to sleep, or None if it exceeds the maximum or the worker's budget."""
        now = self._clock()
        delay_seconds += CLOCK_MARGIN_SECONDS
        refilled_at = max(self._refilled_at, now) + delay_seconds / MAX_SLEEP_FRACTION
        total_delay = now + delay_seconds - request_started_at
        if total_delay > self._max_total_delay or refilled_at > now + BURST_SECONDS:
            return None
        self._refilled_at = refilled_at
        return delay_seconds
